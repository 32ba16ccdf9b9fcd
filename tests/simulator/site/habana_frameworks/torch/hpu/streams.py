"""Streams are only ids and events only timestamps: every kernel finishes at once."""

import contextlib

import torch

__all__ = ["Event", "Stream", "current_stream", "default_stream", "set_stream", "stream"]


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, "hpu", priority=priority)


class Event(torch.Event):
    def __new__(cls, enable_timing=False):
        return super().__new__(cls, "hpu", enable_timing=enable_timing)


def current_stream(device=None):
    return torch._C._accelerator_getStream(0)


def default_stream(device=None):
    return torch.Stream(stream_id=0, device_index=0, device_type=current_stream().device_type)


def set_stream(stream):
    torch._C._accelerator_setStream(stream)


@contextlib.contextmanager
def stream(stream):
    before = current_stream()
    set_stream(before if stream is None else stream)
    try:
        yield
    finally:
        set_stream(before)
