"""The ranks that share one batch's positions, and what they send each other. Tensors travel by all-to-all.

Every rank of a group ends with the whole loss. So between `cut` and `gather` a gradient is `size` times this rank's
part of the true one, and the usual mean over all ranks gives each weight its true gradient, under any layout.
"""

from typing import TypeVar

import torch
import torch.distributed as dist
from torch.autograd.function import FunctionCtx

T = TypeVar("T")


class Group:
    def __init__(self, process_group: dist.ProcessGroup) -> None:
        self.process_group, self.size, self.rank = process_group, process_group.size(), process_group.rank()

    def share(self, length: int) -> int:
        """What each rank takes of so many positions or heads, filler included."""
        return -(-length // self.size)

    def all_to_all(self, parts: torch.Tensor) -> torch.Tensor:
        """Sends `parts[n]` to rank n, and returns what came from each rank in the same form."""
        return _AllToAll.apply(parts, self.process_group)

    def all_gather(self, own: torch.Tensor) -> torch.Tensor:
        """Every rank's tensor, stacked."""
        return self.all_to_all(own.expand(self.size, *own.shape))

    def all_gather_object(self, own: T) -> list[T]:
        """For small values on the host, which waits for them."""
        everyones = [own] * self.size
        dist.all_gather_object(everyones, own, group=self.process_group)
        return everyones

    def require_same(self, fingerprint: str) -> None:
        if len(set(self.all_gather_object(fingerprint))) > 1:
            raise ValueError(
                f"context_parallel_size={self.size} needs the same batch on all ranks of a group, and theirs differ. "
                "Give every rank the same data set, let the trainer build the data loader, and seed any generator "
                "that the data set or the collator makes for itself."
            )

    def cut(self, whole: torch.Tensor, dim: int = 1) -> torch.Tensor:
        """This rank's run of positions. Copies of the last position fill up the runs that would be short."""
        return _Cut.apply(whole, dim % whole.ndim, self)

    def gather(self, own: torch.Tensor, length: int, dim: int = 1) -> torch.Tensor:
        """The reverse of `cut`."""
        return self.all_gather(own).movedim(0, dim).flatten(dim, dim + 1).narrow(dim, 0, length).contiguous()


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, parts: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
        vars(ctx)["group"] = group
        sent = parts.contiguous()
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
        return received

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _AllToAll.apply(gradient, vars(ctx)["group"]), None


class _Cut(torch.autograd.Function):
    """Its backward pass gives every rank the true gradient of the whole tensor, which a script may look at."""

    @staticmethod
    def forward(ctx: FunctionCtx, whole: torch.Tensor, dim: int, group: Group) -> torch.Tensor:
        length = whole.shape[dim]
        vars(ctx)["way_back"] = group, length, dim
        columns = torch.arange(group.share(length), device=whole.device) + group.rank * group.share(length)
        return whole.index_select(dim, columns.clamp(max=length - 1))

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        group, length, dim = vars(ctx)["way_back"]
        return group.gather(gradient / group.size, length, dim), None, None
