"""A stack of real services, and the memory that it occupies under each contender."""
