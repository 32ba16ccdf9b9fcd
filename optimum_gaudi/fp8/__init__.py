"""FP8 training for any model."""
