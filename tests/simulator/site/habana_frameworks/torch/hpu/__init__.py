"""`torch.hpu`. Like the real module it has no `empty_cache`, and has the graph APIs in lazy mode only."""

import contextlib
import ctypes
import os

import torch
from hpusim import native
from hpusim.mode import is_lazy

from . import graphs, metrics, random  # noqa: F401
from .memory import *  # noqa: F403
from .random import *  # noqa: F403
from .streams import *  # noqa: F403

_recompute_sdp = True


def __getattr__(name):
    if name == "_initialized":  # without it, torch's checkpoint does not restore the card's random state
        return is_initialized()
    if name in graphs.__all__ and is_lazy():
        return getattr(graphs, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def init():
    """Takes a card, as the first allocation does. csrc/card.h has the rules."""
    if torch.compiler.is_dynamo_compiling():  # it cannot trace ctypes, and its inputs are on the card already
        return
    acquire = native.load().sim_acquire
    acquire.restype = ctypes.c_char_p
    if failure := acquire():
        raise RuntimeError(failure.decode())


_lazy_init = init


def is_initialized():
    return native.load().sim_module() >= 0


def is_available():
    return device_count() > 0


def is_bf16_supported():
    return True


def device_count():
    return int(os.environ.get("HPUSIM_CARDS", "8"))


def _card_name():
    return os.environ.get("HPUSIM_DEVICE_NAME", "GAUDI2")


def get_device_name(device=None):
    init()
    return _card_name()


def get_device_properties(device=None):
    return f"(name={get_device_name()}, simulated)"


def current_device():
    init()
    return 0


def set_device(device):
    """Names the card that the process will ask for, and takes none. Tensors are on hpu:0 either way.

    After `set_device` in hpu/__init__.py and the checks in hpu/_utils.py of Intel's bridge 1.24.
    """
    index = device if isinstance(device, int) else torch.device(device).index or 0
    listed = os.environ.get("HABANA_VISIBLE_MODULES")
    modules = (listed or "0,1,2,3,4,5,6,7").split(",")
    odd_on_gaudi3 = _card_name() == "GAUDI3" and len(modules) in (3, 5, 7)
    assert len(modules) <= 8 and not odd_on_gaudi3, "HABANA_VISIBLE_MODULES does not have valid value."
    if "HLS_MODULE_ID" in os.environ:
        assert os.environ["HLS_MODULE_ID"] in modules, f"HLS_MODULE_ID is not one of the modules {modules}"
    elif listed or device_count() >= 8:
        os.environ["HLS_MODULE_ID"] = modules[index]
    else:  # the bridge cannot know which ids this machine's cards have
        assert index == 0, "Without HABANA_VISIBLE_MODULES, the only supported device idx is 0."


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
