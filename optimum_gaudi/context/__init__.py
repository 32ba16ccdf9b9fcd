"""Context parallelism: several ranks share the positions of each row, and attention trades those for heads."""
