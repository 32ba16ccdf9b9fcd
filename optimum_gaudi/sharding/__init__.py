"""How the weights of a model are spread over ranks, and how they get there."""
