"""Learning and judging the decisions whose cost comes later."""
