"""Which part of a tensor this rank holds. FSDP's loading, saving and clipping are written in these terms."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any, cast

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


@cache
def host_group(world: object) -> dist.ProcessGroup:
    """For a second thread, which must stay out of the groups that training uses. All ranks ask for it together."""
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo"))


def assemble(
    own: dict[str, tuple[Piece, torch.Tensor]],
    group: dist.ProcessGroup,
    hold: Callable[[torch.Tensor], torch.Tensor] | None,
) -> dict[str, torch.Tensor]:
    """Whole tensors from every rank's pieces on the host. The ranks that give `hold` get them, and store them so."""
    everyones: list[Any] = [None] * ranks.world_size()
    dist.all_gather_object(everyones, ({name: piece for name, (piece, _) in own.items()}, hold is not None), group)
    keepers, wholes = [rank for rank, (_, keeps) in enumerate(everyones) if keeps], {}
    for name, (piece, values) in own.items():
        if hold:
            wholes[name] = hold(torch.empty(piece.shape, dtype=values.dtype))
        for source, keeper in product(range(len(everyones)), keepers):
            if not (theirs := everyones[source][0][name]).owner:
                continue
            if ranks.rank() == source and values.numel():
                piece.paste(wholes[name], values) if keeper == source else dist.send(values, keeper, group)
            elif ranks.rank() == keeper and (received := theirs.cut(wholes[name]).contiguous()).numel():
                dist.recv(received, source, group)  # mostly straight into its place
                theirs.paste(wholes[name], received)
    return wholes
