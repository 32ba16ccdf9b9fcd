"""Small facts about tensors and sizes that several parts need."""

import torch


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def compute_dtype(inputs: torch.Tensor) -> torch.dtype:
    """The dtype in which a matrix product of `inputs` would run here."""
    device = inputs.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inputs.dtype


def additive_mask(allowed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Finite, so that a row of padding that may attend to nothing does not become NaN."""
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, torch.finfo(dtype).min)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
