"""Bytes held by live hpu tensors."""

import torch
from hpusim.native import memory_limit

__all__ = [
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_stats",
    "reset_peak_memory_stats",
]


def mem_get_info(device=None):
    return memory_limit() - memory_allocated(), memory_limit()


def memory_stats(device=None):
    allocated = torch._C._accelerator_getDeviceStats(0)["allocated_bytes"]["all"]
    return {"Limit": memory_limit(), "InUse": allocated["current"], "MaxInUse": allocated["peak"]}


def memory_allocated(device=None):
    return memory_stats()["InUse"]


def max_memory_allocated(device=None):
    return memory_stats()["MaxInUse"]


def reset_peak_memory_stats(device=None):
    torch._C._accelerator_resetPeakStats(0)


def memory_reserved(device=None):
    """The bridge reserves the whole card."""
    return memory_stats()["Limit"]


max_memory_reserved = memory_cached = max_memory_cached = memory_reserved
