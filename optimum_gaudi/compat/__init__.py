"""Former module paths that users' pickles may name."""
