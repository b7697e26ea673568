"""`evrm bench`: real programs in real containers and guests, under each policy in turn."""
