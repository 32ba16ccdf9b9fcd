"""Small facts about tensors and sizes that several parts need."""

from collections.abc import Mapping

import torch
import xxhash


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def compute_dtype(inputs: torch.Tensor, dtype: torch.dtype | None = None) -> torch.dtype:
    """The dtype in which a matrix product of `inputs` would run here, or of a tensor of `dtype` on their device."""
    device = inputs.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else dtype or inputs.dtype


def additive_mask(allowed: torch.Tensor, dtype: torch.dtype, finite: bool = True) -> torch.Tensor:
    """In a row that may attend to nothing, a finite mask attends to everything. With an infinite one, SDPA gives 0."""
    hidden = torch.finfo(dtype).min if finite else -torch.inf
    return torch.full_like(allowed, hidden, dtype=dtype).masked_fill_(allowed, 0)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def fingerprint(batch: object) -> str:
    """Of a batch's texts, and of its tensors that can be read without waiting for a device."""
    if isinstance(batch, torch.Tensor) and batch.is_cpu and batch.layout == torch.strided and not batch.is_nested:
        values = torch.empty(batch.numel(), dtype=batch.dtype).copy_(batch.detach().flatten())  # whatever its strides
        return xxhash.xxh3_64_hexdigest(values.view(torch.uint8).numpy().data)
    if isinstance(batch, Mapping | list | tuple):
        batch = " ".join(map(fingerprint, batch.values() if isinstance(batch, Mapping) else batch))
    return xxhash.xxh3_64_hexdigest(batch.encode(errors="replace")) if isinstance(batch, str) else ""
