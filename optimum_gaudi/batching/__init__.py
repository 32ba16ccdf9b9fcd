"""The same loss for less work: no padding, no unneeded logits, few shapes."""
