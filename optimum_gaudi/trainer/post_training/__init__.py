"""What TRL's trainers need beyond the mixin. Nothing here imports TRL, so a hand-mixed class gets it too."""
