"""Deals an optimizer step's examples out anew, so that the ranks finish together, in the fewest passes."""
