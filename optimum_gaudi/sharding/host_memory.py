"""Host tensors that do not count against a rank's memory."""

import mmap

import torch


def untouched_zeros(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    """Zeros whose pages exist only once they are written to."""
    if shape.numel() == 0:
        return torch.zeros(shape, dtype=dtype)
    pages = mmap.mmap(-1, shape.numel() * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(pages, dtype=dtype).view(shape)
