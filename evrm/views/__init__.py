"""What clients show: top, report, explain and doctor."""
