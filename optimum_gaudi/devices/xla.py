"""TPUs and other XLA devices, all driven by one process through SPMD."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import nn

from .. import ranks
from ..fp8.layers import Fp8Layers
from ..messages import say
from .host import FUSED_ATTENTION, Device, Optimizer, outermost_pretrained, turn_off_hub_kernels


def _xla(module: str = "") -> Any:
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


class Xla(Device):
    compiles_per_shape = True
    spmd = True

    @property
    def count(self) -> int:
        return _xla("runtime").global_runtime_device_count()

    def check_arguments(self) -> None:
        refusals = {
            "fp8": "there is no FP8 engine for XLA. Use bf16=True",
            "fp16": "XLA trains in bf16. Use bf16=True",
            "deepspeed": "XLA shards by itself. Use fsdp=True",
            "torch_compile": "XLA compiles every step already. Drop it",
        }
        for option, cure in refusals.items():
            if getattr(self.args, option):
                raise ValueError(f"{option} cannot be used on XLA: {cure}.")
        super().check_arguments()

    def describe(self) -> str:
        return f"xla, {self.count} x {_xla('runtime').device_type()}"

    def admit(self, model: nn.Module) -> None:
        turn_off_hub_kernels(model)

    def install_kernels(self, model: nn.Module, fp8: Fp8Layers | None) -> list[str]:
        if self.args.attn_implementation not in (None, FUSED_ATTENTION):
            return super().install_kernels(model, fp8)
        # SDPA is no faster here, reads its mask back from the device, and fails under bf16 autocast.
        for inner in outermost_pretrained(model):
            inner.set_attn_implementation("eager")
        return ["eager attention"]

    def adapt_checkpointing(self, model: nn.Module) -> None:
        # XLA's version has the barrier without which the compiler would merge the recompute with the first pass.
        for module in model.modules():
            if "_gradient_checkpointing_func" in vars(module):
                module._gradient_checkpointing_func = _xla("utils.checkpoint").checkpoint
        if self.args.activation_checkpointing_kwargs and "offload" in self.args.activation_checkpointing_kwargs:
            say("Offloading checkpointed activations has no effect on XLA.")

    @contextmanager
    def keep_on_host(self, loader: Any) -> Iterator[None]:
        stock: Any = type(loader)
        if isinstance(loader, _xla("distributed.parallel_loader").MpDeviceLoader):
            loader.__class__ = _host_loader(stock)
        try:
            yield
        finally:
            if type(loader) is not stock:
                loader.__class__ = stock

    def random_state(self) -> list[torch.Tensor]:
        return [torch.get_rng_state()]  # probes, which need it, run on the host

    def adamw(self, stock: Optimizer, parameters: list[nn.Parameter], sharded: bool) -> Optimizer:
        return stock[0], stock[1] | {"fused": False}

    def mark_step(self) -> None:
        _xla().sync()

    def synchronize(self) -> None:
        _xla().sync(wait=True)

    def counters(self) -> dict[str, float]:
        compiled = _xla("debug.metrics").metric_data("CompileTime")
        return {"graph_compilations": compiled[0] if compiled else 0}

    # SPMD

    def mesh(self, **axes: int) -> Any:
        return _xla("distributed.spmd").Mesh(list(range(self.count)), tuple(axes.values()), tuple(axes))

    def mark_sharding(self, tensor: torch.Tensor, mesh: Any, axes: tuple[str | None, ...]) -> None:
        _xla("distributed.spmd").mark_sharding(tensor, mesh, axes)

    def free_after_backward(self, block: nn.Module) -> None:
        """Keeps the compiler from holding a block's gathered weights and gradients to the end of the step."""
        _xla("distributed.spmd.xla_sharding").apply_backward_optimization_barrier(block)


@cache
def _host_loader(stock: type) -> type:
    return type(stock.__name__, (stock,), {"__iter__": lambda self: iter(self.dataloader)})
