"""Stands in for Intel's Transformer Engine, as documented for release 1.18. It shares no code with the product."""

from . import distributed, fp8, recipe
from .attention import FusedAttention
from .fp8 import fp8_autocast
from .linear import Linear

__all__ = ["FusedAttention", "Linear", "distributed", "fp8", "fp8_autocast", "recipe"]
