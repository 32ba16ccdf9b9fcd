"""Stands in for Intel's PyTorch bridge. `hpex` must be imported explicitly, as on a card."""

import functools

import torch
from hpusim import native

native.load()

from . import _ops, core, hpu  # noqa: E402, F401

torch._register_device_module("hpu", hpu)

from .distributed import hccl  # noqa: E402, F401

_seed_host = torch.manual_seed
_host_activities = torch.autograd.profiler._supported_activities


@functools.wraps(_seed_host)
def _seed_host_and_card(seed):
    hpu.manual_seed(seed)
    return _seed_host(seed)


# The real bridge also patches torch for these two: stock torch neither seeds nor profiles an HPU.
torch.manual_seed = _seed_host_and_card
torch.autograd.profiler._supported_activities = lambda: _host_activities() | {torch.profiler.ProfilerActivity.HPU}
