"""torch.hpu for the simulated device."""

import contextlib, os
import torch
from . import random
from .random import *

_acc = torch._C


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, "hpu", priority=priority)


class Event(torch.Event):
    def __new__(cls, enable_timing=False):
        return super().__new__(cls, "hpu", enable_timing=enable_timing)


def init():
    pass


def _lazy_init():
    pass


def is_initialized():
    return True


def is_available():
    return True


def is_bf16_supported():
    return True


def device_count():
    return int(os.environ.get("HPUSIM_CARDS", 8))


def current_device():
    return 0


def set_device(device):
    pass  # picks a card on real hardware; tensors stay on hpu:0


def device(device):
    return contextlib.nullcontext()


def get_device_name(device=None):
    return os.environ.get("HPUSIM_DEVICE_NAME", "GAUDI2")


def synchronize():
    _acc._accelerator_synchronizeDevice(0)


def current_stream(device=None):
    return _acc._accelerator_getStream(0)


def default_stream(device=None):
    return torch.Stream(stream_id=0, device_index=0, device_type=current_stream().device_type)


def set_stream(stream):
    _acc._accelerator_setStream(stream)


@contextlib.contextmanager
def stream(stream):
    before = current_stream()
    set_stream(before if stream is None else stream)
    try:
        yield
    finally:
        set_stream(before)


def mem_get_info(device=None):
    return _acc._accelerator_getMemoryInfo(0)


def memory_stats(device=None):
    s = _acc._accelerator_getDeviceStats(0)["allocated_bytes"]["all"]
    return {"Limit": mem_get_info()[1], "InUse": s["current"], "MaxInUse": s["peak"]}


def memory_allocated(device=None):
    return memory_stats()["InUse"]


def max_memory_allocated(device=None):
    return memory_stats()["MaxInUse"]


def reset_peak_memory_stats(device=None):
    _acc._accelerator_resetPeakStats(0)


def memory_reserved(device=None):
    return memory_stats()["Limit"]


max_memory_reserved = memory_cached = max_memory_cached = memory_reserved
