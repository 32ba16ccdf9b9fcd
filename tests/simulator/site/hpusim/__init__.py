"""What a test uses to steer and watch the simulated HPU. Importing this does not import torch."""

from .compiler import compilations
from .events import Event, add_cpu_fallback, record
from .mode import lazy_mode
from .native import launches, set_memory_limit

__all__ = ["Event", "add_cpu_fallback", "compilations", "launches", "lazy_mode", "record", "set_memory_limit"]
