"""The trials of hccl and FSDP. Both ranks run them where there are two cards, and one rank does elsewhere."""

import atexit
import os
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor

from ..devices.hpu_checks import HPU, agree, expect
from . import bridge
from .compare import Prepare, small_model, train_like_the_cpu
from .engine_trials import train_on_the_engine

_NEVER = timedelta(days=2)  # The parent keeps the deadline.


def collectives() -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    values = torch.randn(size, 16)  # a row for each rank
    for name, call, expected in (
        ("all_reduce with SUM", partial(dist.all_reduce, op=dist.ReduceOp.SUM), values.sum(0)),
        ("all_reduce with MAX", partial(dist.all_reduce, op=dist.ReduceOp.MAX), values.amax(0)),
        ("broadcast", partial(dist.broadcast, src=0), values[0]),
    ):
        call(moved := values[rank].to(HPU))
        agree(name, moved, expected)
    everyones = torch.randn(size, size, 16).bfloat16()  # from each rank, to each rank
    dist.all_to_all_single(received := torch.empty_like(everyones[rank], device=HPU), everyones[rank].to(HPU))
    agree("all_to_all_single", received, everyones[:, rank])


def _fsdp2(model: nn.Sequential) -> nn.Module:
    mesh = init_device_mesh("hpu", (dist.get_world_size(),))
    for unit in (model[0], model):
        fully_shard(unit, mesh=mesh).set_force_sum_reduction_for_comms(True)  # hccl has no AVG
    return model


def _fsdp1(model: nn.Sequential) -> nn.Module:
    wrap = partial(FullyShardedDataParallel, device_id=torch.device("hpu", 0), use_orig_params=True)
    model[0] = wrap(model[0])
    return wrap(model)


def under_fsdp(train: Callable[..., nn.Module], wrap: Prepare) -> None:
    bridge.skip_unless_mode("eager")
    ranks = dist.get_world_size()
    trained = train(wrap, rank=dist.get_rank(), ranks=ranks)
    held = sum((each.to_local() if isinstance(each, DTensor) else each).numel() for each in trained.parameters())
    whole = sum(each.numel() for each in small_model().parameters())
    # FSDP1 pads, so its shares are not quite even.
    expect(held <= 1.1 * whole / ranks, f"the weights are not sharded: a rank holds {held} of {whole} values")


GROUP_TRIALS: dict[str, Callable[[], None]] = {
    "hccl": collectives,
    "fsdp2": partial(under_fsdp, train_like_the_cpu, _fsdp2),
    "fsdp1": partial(under_fsdp, train_like_the_cpu, _fsdp1),
    "te_fsdp2": partial(under_fsdp, train_on_the_engine, _fsdp2),
    "te_fsdp1": partial(under_fsdp, train_on_the_engine, _fsdp1),
}


class Group:
    """The ranks. They meet through a file, which opens no port."""

    def __init__(self, path: Path) -> None:
        self.rank, self.size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.store = dist.FileStore(str(path), self.size)
        self._meet("start")

    def trials(self) -> dict[str, Callable[[], None]]:
        return {name: partial(self._run, name) for name in GROUP_TRIALS}

    def _run(self, name: str) -> None:
        if not dist.is_initialized():
            bridge.module("distributed.hccl")  # Importing it registers the backend.
            dist.init_process_group("hccl", store=self.store, rank=self.rank, world_size=self.size)
            atexit.register(dist.destroy_process_group)
        GROUP_TRIALS[name]()
        self._meet(name)  # A trial has passed only when it has on both ranks.

    def _meet(self, name: str) -> None:
        self.store.set(f"{name}/{self.rank}", "here")
        self.store.wait([f"{name}/{rank}" for rank in range(self.size)], _NEVER)
