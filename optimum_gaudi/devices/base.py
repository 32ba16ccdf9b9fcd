"""What the trainer needs from a device. The defaults suit one with no special kernels, graphs or step marks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from typing import NamedTuple, TypeVar

import torch
from accelerate.data_loader import DataLoaderShard
from accelerate.utils import send_to_device
from torch import nn
from torch.optim import Optimizer

from .. import ranks
from ..fp8.emulation import Emulation
from ..fp8.engine import Engine
from ..fp8.layers import Fp8Layers
from ..fp8.recipe import E4M3_LIMITS, Recipe
from ..fp8.stored_products import StoredProducts, emulated_gemm
from ..internals.pretrained import disable_hub_kernels
from ..internals.tracing import compiling_seconds
from ..messages import warn_rank_zero
from ..overrides import override
from ..settings import DeviceSettings, HpuSettings
from ..settings.gaudi_config import GaudiConfig
from ..structure import first_names, named_tensors, outermost_pretrained, restore_ties
from ..tensors import additive_mask
from .cards import Card

FUSED_ATTENTION, UNFUSED_ATTENTION = "gaudi_fused_sdpa", "gaudi_sdpa"
OptimizerChoice = tuple[type[Optimizer], dict[str, object]]  # a class and its keyword arguments
Axes = tuple[str | None, ...]  # for each dimension of a tensor, the mesh axis along which it is sharded
T = TypeVar("T")


class Memory(NamedTuple):
    """In bytes."""

    in_use: int
    peak: int
    total: int


class Device(ABC):
    compiles_per_shape = False  # whether each new shape of batch costs a compilation
    compile_backend: str | None = None  # on a device for which `torch_compile` is on by default
    ddp_bucket_cap_mb: int | None = None  # None leaves it to torch
    runs_hub_kernels = False  # whether the `kernels` package knows this kind of device

    def __init__(self, torch_device: torch.device, settings: DeviceSettings) -> None:
        self.torch_device, self.settings = torch_device, settings
        self.config = GaudiConfig()  # the one in effect

    @abstractmethod
    def describe(self) -> str:
        """For the start-up summary."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until the device has done all that it was given."""

    @abstractmethod
    def memory(self) -> Memory: ...

    @property
    def count(self) -> int:
        """The devices of the whole job."""
        return ranks.world_size()

    @property
    def card(self) -> Card | None:
        """None unless its peak is known."""
        return None

    @property
    def has_own_memory(self) -> bool:
        """Whether `memory` counts the bytes in tensors, of which the device can run out."""
        return self.torch_device.type in ("cuda", "hpu")

    @property
    def compiles(self) -> bool:
        asked = self.settings.torch_compile
        return self.compile_backend is not None if asked is None else asked

    @property
    def takes_any_shape(self) -> bool:
        return not (self.compiles_per_shape or self.settings.torch_compile)

    def check(self) -> None:
        """Refuse, or report, the settings that this device cannot follow."""
        asked = [option.name for option in fields(HpuSettings) if getattr(self.settings, option.name)]
        if self.settings.attn_implementation == FUSED_ATTENTION:
            asked.append(f"attn_implementation={FUSED_ATTENTION}")
        if asked:
            warn_rank_zero(
                f"This run is on {self.torch_device}, so these HPU options have no effect: {', '.join(asked)}."
            )

    def configure(self, config: GaudiConfig) -> None:
        warn_rank_zero(
            f"This run is on {self.torch_device}, so the Gaudi config has no effect. It is saved with the model."
        )

    # The model

    def disable_hub_kernels(self, model: nn.Module) -> None:
        if not self.runs_hub_kernels:
            disable_hub_kernels(model)

    def place(self, model: nn.Module) -> None:
        """Move a whole model to the device."""
        self.disable_hub_kernels(model)
        ties = first_names(named_tensors(model))
        model.to(self.torch_device)
        restore_ties(model, ties)

    def fp8_engine(self, recipe: Recipe, minimize_memory: bool) -> Engine:
        return Emulation(recipe, self.torch_device)

    def stored_products(self, recipe: Recipe, in_fp8: bool) -> StoredProducts:
        """For weights that are stored in FP8. Without `in_fp8` they are widened. All ranks must call this."""
        return StoredProducts(E4M3_LIMITS[recipe.emulate], emulated_gemm if in_fp8 else None)

    def install_kernels(self, model: nn.Module, fp8: Fp8Layers | None) -> list[str]:
        """Choose the attention and other kernels. Returns what to say of them in the summary."""
        asked = self.settings.attn_implementation
        return [] if asked is None or asked == FUSED_ATTENTION else set_attention(model, asked)

    def share_kernels(self, model: nn.Module, in_fp8: bool) -> None:
        """Give a second model those of the trained one. `in_fp8` says that it has the same layers, and their scales."""
        Device.install_kernels(self, model, None)

    def kernels_that_ran(self) -> list[str]:
        """The device's own kernels that the model has used since this was last asked."""
        return []

    def adapt_checkpointing(self, model: nn.Module) -> None:
        """Swap in the device's own activation checkpointing, if it needs that."""

    def capture_training(self, model: nn.Module) -> None:
        """Have the device replay recorded training steps, if that was asked for."""

    def evaluating(self, model: nn.Module, no_replay_reason: str | None) -> AbstractContextManager[None]:
        """Spans an evaluation loop. The reason says why recorded steps cannot be replayed in this one."""
        return nullcontext()

    # A step

    def keep_on_host(self, loader: object) -> AbstractContextManager[None]:
        """Have a loader leave its batches on the host, where looking at them and reshaping them is free."""
        return override(loader, "device", None) if isinstance(loader, DataLoaderShard) else nullcontext()

    def to_device(self, batch: T) -> T:
        return send_to_device(batch, self.torch_device, self.settings.non_blocking_data_copy)

    def may_ignore_padding(self, batch: Mapping[str, torch.Tensor]) -> bool:
        """Whether this training batch, which is still on the host, may run `without_padding`."""
        return False

    def without_padding(self) -> AbstractContextManager[None]:
        """Spans calls of the model in which causal attention needs no mask, which saves a look at the device."""
        return nullcontext()

    def attention_mask(self, allowed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """A boolean mask in a form that SDPA need not convert in each layer."""
        return additive_mask(allowed, dtype, finite=False)

    def random_state(self) -> list[torch.Tensor]:
        own = [] if self.torch_device.type == "cpu" else [torch.get_device_module(self.torch_device).get_rng_state()]
        return [torch.get_rng_state(), *own]

    def set_random_state(self, state: list[torch.Tensor]) -> None:
        torch.set_rng_state(state[0])
        for own in state[1:]:
            torch.get_device_module(self.torch_device).set_rng_state(own)

    def adamw(self, stock: OptimizerChoice, plain_fp32: bool) -> OptimizerChoice:
        """The AdamW that suits this device. `plain_fp32` says that it will step fp32 tensors that are no DTensors."""
        return stock

    def clipper(self, parameters: list[nn.Parameter], max_norm: float) -> Callable[[], torch.Tensor] | None:
        """The device's own gradient clipping for whole parameters, if it has one."""
        return None

    def mark_step(self) -> None:
        """Launch the work that a lazy device has recorded."""

    def compiling_seconds(self) -> float:
        """A running total."""
        return compiling_seconds()

    def counters(self) -> dict[str, float]:
        """Running totals for the logs."""
        return {}


class SpmdDevice(Device):
    """Several devices that one process drives, with a compiler that shards tensors as they are marked."""

    @abstractmethod
    def mesh(self, **axes: int) -> object: ...

    @abstractmethod
    def mark_sharding(self, tensor: torch.Tensor, mesh: object, axes: Axes) -> None: ...

    @abstractmethod
    def free_after_backward(self, block: nn.Module) -> None:
        """Keep the compiler from holding a block's gathered weights and gradients to the end of the step."""


def set_attention(model: nn.Module, name: str) -> list[str]:
    for inner in outermost_pretrained(model):
        inner.set_attn_implementation(name)
    return [f"{name} attention"]
