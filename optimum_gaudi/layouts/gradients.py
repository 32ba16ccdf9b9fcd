"""Gradients that no sharding engine reduces, and those of weights that some ranks did not use."""

from collections.abc import Collection, Mapping

import torch
import torch.distributed as dist

from .. import ranks

_BUCKET = 1 << 26  # values in one collective


def sum_over_ranks(tensors: list[torch.Tensor], device: torch.device, group: dist.ProcessGroup | None = None) -> None:
    """In place, in few collectives."""
    buckets: dict[int, list[torch.Tensor]] = {}
    start = 0
    for tensor in filter(torch.numel, tensors):
        buckets.setdefault(start // _BUCKET, []).append(tensor)
        start += tensor.numel()
    for bucket in buckets.values():
        flat = torch.cat([tensor.flatten().float().to(device) for tensor in bucket])
        dist.all_reduce(flat, group=group)
        for tensor, total in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(total.view(tensor.shape))


def finish_step(
    weights: Mapping[str, torch.Tensor], reduced: Collection[str], used: Collection[str], device: torch.device
) -> None:
    """Average the gradients of the `weights` that the engine has not `reduced`. Of the others, this rank `used` some.

    A weight that no rank used is left with no gradient, as in one process, so the optimizer skips it.
    """
    here = [name in used if name in reduced else weight.grad is not None for name, weight in weights.items()]
    users = torch.ones(len(here), device=device) if all(here) else torch.tensor(here).float().to(device)
    whole = [weight for name, weight in weights.items() if name not in reduced]
    for weight in whole:
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
    sum_over_ranks([*(w.grad.div_(ranks.world_size()) for w in whole if w.grad is not None), users], device)
    if not all(here):  # only such a rank's host has to wait for the answer
        for weight, count in zip(weights.values(), users.tolist(), strict=True):
            if not count:
                weight.grad = None
