"""The engine's older import path."""

import sys

from intel_transformer_engine import FusedAttention, Linear, distributed, fp8, fp8_autocast, recipe

__all__ = ["FusedAttention", "Linear", "distributed", "fp8", "fp8_autocast", "recipe"]

sys.modules.update({f"{__name__}.distributed": distributed, f"{__name__}.fp8": fp8, f"{__name__}.recipe": recipe})
