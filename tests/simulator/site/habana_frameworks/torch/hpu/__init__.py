"""`torch.hpu`. Like the real module it has no `empty_cache`, and has the graph APIs in lazy mode only."""

import contextlib
import os

import torch
from hpusim.mode import is_lazy

from . import graphs, metrics, random  # noqa: F401
from .memory import *  # noqa: F403
from .random import *  # noqa: F403
from .streams import *  # noqa: F403

_recompute_sdp = True


def __getattr__(name):
    if name in graphs.__all__ and is_lazy():
        return getattr(graphs, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def init():
    """The simulated card needs no start-up."""


_lazy_init = init


def is_initialized():
    return True


def is_available():
    return device_count() > 0


def is_bf16_supported():
    return True


def device_count():
    return int(os.environ.get("HPUSIM_CARDS", "8"))


def get_device_name(device=None):
    return os.environ.get("HPUSIM_DEVICE_NAME", "GAUDI2")


def get_device_properties(device=None):
    return f"(name={get_device_name()}, simulated)"


def current_device():
    return 0


def set_device(device):
    """On a real machine this picks the card. Tensors are on hpu:0 either way."""


def device(device):
    return contextlib.nullcontext()


_dynamic_shapes = False


def enable_dynamic_shape():
    global _dynamic_shapes
    _dynamic_shapes = True


def disable_dynamic_shape():
    global _dynamic_shapes
    _dynamic_shapes = False


def get_dynamic_shape_status():
    return _dynamic_shapes


def synchronize():
    torch._C._accelerator_synchronizeDevice(0)


def enable_recompute_sdp(enabled):
    global _recompute_sdp
    _recompute_sdp = enabled


def recompute_sdp_enabled():
    return _recompute_sdp


@contextlib.contextmanager
def sdp_kernel(enable_recompute=True):
    before = recompute_sdp_enabled()
    enable_recompute_sdp(enable_recompute)
    try:
        yield
    finally:
        enable_recompute_sdp(before)
