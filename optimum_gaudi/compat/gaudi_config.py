"""A `training_args.bin` of version 0.1.0 names this path if the script put its Gaudi config on the arguments."""

from ..settings.gaudi_config import GaudiConfig

__all__ = ["GaudiConfig"]
