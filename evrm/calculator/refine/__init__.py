"""Action refinement: any proposal in, a safe allocation out."""
