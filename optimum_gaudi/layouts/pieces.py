"""Which part of a tensor this rank holds. FSDP's loading, saving and clipping are written in these terms."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from .. import ranks


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's values, sharing memory with `tensor`."""
    detached = tensor.detach()
    return detached.to_local() if isinstance(detached, DTensor) else detached


def chunk_span(length: int, parts: int, index: int) -> slice:
    """The split that `torch.chunk`, FSDP2 and DTensor use: the last parts may be short or empty."""
    size = -(-length // parts)
    return slice(min(index * size, length), min((index + 1) * size, length))


@dataclass(frozen=True)
class Piece:
    """A run of rows of a tensor of `shape`. Of the ranks that hold the same values, one is the owner."""

    shape: torch.Size
    span: slice
    owner: bool = True

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        return whole[self.span]

    def paste(self, whole: torch.Tensor, values: torch.Tensor) -> None:
        whole[self.span] = values

    def gather(self, values: torch.Tensor, device: torch.device) -> torch.Tensor:
        """The whole tensor, on every rank. A sum, since pieces may be uneven and every backend has it."""
        if ranks.world_size() == 1:
            return values
        whole = torch.zeros(self.shape, dtype=values.dtype, device=device)
        if self.owner and values.numel():
            self.paste(whole, values.to(device))
        dist.all_reduce(whole)
        return whole
