"""Names that scripts import from `optimum.habana.utils`."""

from transformers import set_seed  # it seeds the HPU too

__all__ = ["set_seed"]
