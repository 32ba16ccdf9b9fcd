"""TPUs and other XLA devices, all driven by one process through SPMD."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import nn

from .. import ranks
from ..fp8.layers import Fp8Layers
from ..internals.pretrained import replace_checkpointing
from ..messages import warn_rank_zero
from .base import Axes, Memory, OptimizerChoice, SpmdDevice, set_attention
from .host import process_memory


def _xla(module: str = "") -> ModuleType:
    return import_module(f"torch_xla.{module}".rstrip("."))


def start_spmd() -> None:
    """Before accelerate looks: it would take each device for a rank, and wait for processes that do not exist."""
    if ranks.launched_ranks() > 1 or _xla("runtime").process_count() > 1:
        raise RuntimeError(
            "On XLA one process drives all the devices of one host, and this job has several processes. "
            "Start the script with plain python, or set USE_TORCH_XLA=0 to train without XLA."
        )
    if not _xla("runtime").is_spmd():
        _xla("runtime").use_spmd()


class Xla(SpmdDevice):
    compiles_per_shape = True

    @property
    def count(self) -> int:
        return _xla("runtime").global_runtime_device_count()

    def check(self) -> None:
        refusals = {
            "fp8": "there is no FP8 engine for XLA. Use bf16=True",
            "fp16": "XLA trains in bf16. Use bf16=True",
            "deepspeed": "XLA shards by itself. Use fsdp=True",
            "torch_compile": "XLA compiles every step already. Drop it",
        }
        for option, cure in refusals.items():
            if getattr(self.settings, option):
                raise ValueError(f"{option} cannot be used on XLA: {cure}.")
        super().check()

    def describe(self) -> str:
        return f"xla, {self.count} x {_xla('runtime').device_type()}"

    def install_kernels(self, model: nn.Module, fp8: Fp8Layers | None) -> list[str]:
        # With torch_xla 2.9, SDPA is no faster, reads its mask back from the device, and fails under bf16 autocast.
        return super().install_kernels(model, fp8) or set_attention(model, "eager")

    def adapt_checkpointing(self, model: nn.Module) -> None:
        # XLA's version has the barrier without which the compiler would merge the recompute with the first pass.
        replace_checkpointing(model, lambda stock: _xla("utils.checkpoint").checkpoint)
        if "offload" in (self.settings.activation_checkpointing_kwargs or {}):
            warn_rank_zero("Offloading checkpointed activations has no effect on XLA.")

    @contextmanager
    def keep_on_host(self, loader: object) -> Iterator[None]:
        # torch_xla's loader moves each batch itself, and has no switch for that.
        stock: type = type(loader)
        if isinstance(loader, _xla("distributed.parallel_loader").MpDeviceLoader):
            loader.__class__ = _host_loader(stock)
        try:
            yield
        finally:
            if type(loader) is not stock:
                loader.__class__ = stock

    def random_state(self) -> list[torch.Tensor]:
        return [torch.get_rng_state()]  # probes, which need it, run on the host

    def adamw(self, stock: OptimizerChoice, plain_fp32: bool) -> OptimizerChoice:
        return stock[0], stock[1] | {"fused": False}

    def mark_step(self) -> None:
        _xla().sync()

    def synchronize(self) -> None:
        _xla().sync(wait=True)

    def memory(self) -> Memory:
        return process_memory()

    def counters(self) -> dict[str, float]:
        compiled = _xla("debug.metrics").metric_data("CompileTime")
        return {"graph_compilations": compiled[0] if compiled else 0}

    def mesh(self, **axes: int) -> object:
        return _xla("distributed.spmd").Mesh(list(range(self.count)), tuple(axes.values()), tuple(axes))

    def mark_sharding(self, tensor: torch.Tensor, mesh: object, axes: Axes) -> None:
        _xla("distributed.spmd").mark_sharding(tensor, mesh, axes)

    def free_after_backward(self, block: nn.Module) -> None:
        _xla("distributed.spmd.xla_sharding").apply_backward_optimization_barrier(block)


@cache
def _host_loader(stock: type) -> type:
    return type(stock.__name__, (stock,), {"__iter__": lambda self: iter(self.dataloader)})
