"""The record of syncs, transfers, collectives and vendor calls."""

import collections
import contextlib
import ctypes
import os
import sys
from typing import NamedTuple

from . import native

_SITE = os.path.dirname(os.path.dirname(__file__))
_recordings = {}
cpu_fallbacks = collections.Counter()


class Event(NamedTuple):
    kind: str  # sync, d2h_async, h2d, collective, bad_index or vendor
    op: str
    where: str
    details: dict


def _caller():
    frame = sys._getframe()
    while frame and (frame.f_code.co_filename.startswith(_SITE) or "/torch/_tensor" in frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:
        return "<autograd thread>"
    return f"{frame.f_code.co_filename.split('site-packages/')[-1]}:{frame.f_lineno} {frame.f_code.co_name}"


def _report(kind, op, details):
    for events in _recordings.values():
        events.append(Event(kind, op, _caller(), details))


def vendor_call(op, **details):
    _report("vendor", op, details)


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
def _native_event(kind, op):
    _report(kind.decode(), op.decode(), {})


@contextlib.contextmanager
def record():
    """Yields a list that gains an `Event` for everything that happens inside the block. Blocks may nest."""
    events = []
    _recordings[id(events)] = events
    native.load().sim_hook(_native_event)
    try:
        yield events
    finally:
        del _recordings[id(events)]
        if not _recordings:
            native.load().sim_hook(None)


def add_cpu_fallback(op):
    """Makes the `cpu_fallback` metric count one more call of `op`."""
    cpu_fallbacks[op] += 1
