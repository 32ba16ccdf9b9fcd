"""The CPU and any other plain torch device. Other devices override what differs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import psutil
import torch
from accelerate.data_loader import DataLoaderShard
from accelerate.utils import send_to_device
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import is_torch_hpu_available

from .. import ranks
from ..compat.gaudi_config import GaudiConfig
from ..fp8.emulation import Emulation
from ..fp8.engine import Engine
from ..fp8.layers import Fp8Layers
from ..fp8.recipe import Recipe
from ..messages import say
from ..overrides import environment, override
from ..structure import first_names, named_tensors, restore_ties

FUSED_ATTENTION = "gaudi_fused_sdpa"
Optimizer = tuple[Any, dict[str, Any]]  # a class and its keyword arguments
_HPU_OPTIONS = (
    "disable_tensor_cache_hpu_graphs",
    "flash_attention_causal_mask",
    "flash_attention_fast_softmax",
    "flash_attention_fp8",
    "flash_attention_recompute",
    "max_hpu_graphs",
    "minimize_memory",
    "pipelining_fwd_bwd",
    "use_hpu_graphs_for_inference",
    "use_hpu_graphs_for_training",
    "use_lazy_mode",
)


class Device:
    compiles_per_shape = False
    spmd = False  # whether one process drives all the devices

    def __init__(self, args: Any) -> None:
        self.args = args
        # accelerate numbers CPU ranks' devices, which FSDP takes for a mismatch.
        self.torch_device: torch.device = torch.device("cpu") if args.device.type == "cpu" else args.device

    @property
    def count(self) -> int:
        """The devices of the whole job."""
        return ranks.world_size()

    def check_arguments(self) -> None:
        """Refuse, or report, what this device cannot do."""
        asked = [name for name in _HPU_OPTIONS if getattr(self.args, name)]
        if self.args.attn_implementation == FUSED_ATTENTION:
            asked.append(f"attn_implementation={FUSED_ATTENTION}")
        if asked:
            say(f"This run is on {self.torch_device}, so these HPU options have no effect: {', '.join(asked)}.")

    def configure(self, config: GaudiConfig) -> None:
        say(f"This run is on {self.torch_device}, so the Gaudi config has no effect. It is saved with the model.")

    def describe(self) -> str:
        return f"{self.torch_device}" + ("" if is_torch_hpu_available() else " (no HPU found)")

    # The model

    def admit(self, model: nn.Module) -> None:
        """Make a model fit for this device, wherever its weights are."""

    def place(self, model: nn.Module) -> None:
        """Move a whole model to the device."""
        self.admit(model)
        ties = first_names(named_tensors(model))
        model.to(self.torch_device)
        restore_ties(model, ties)

    def fp8_engine(self, recipe: Recipe) -> Engine:
        return Emulation(recipe, self.torch_device)

    def install_kernels(self, model: nn.Module, fp8: Fp8Layers | None) -> list[str]:
        """Choose the attention and other kernels. Returns what to say of them in the summary."""
        if self.args.attn_implementation in (None, FUSED_ATTENTION):
            return []
        for inner in outermost_pretrained(model):
            inner.set_attn_implementation(self.args.attn_implementation)
        return [f"{self.args.attn_implementation} attention"]

    def adapt_checkpointing(self, model: nn.Module) -> None:
        """Swap in the device's own activation checkpointing, if it needs that."""

    def capture_training(self, model: nn.Module) -> None:
        """Have the device replay recorded training steps, if that was asked for."""

    def evaluating(self, model: nn.Module, sharded: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    # A step

    def keep_on_host(self, loader: Any) -> AbstractContextManager[Any]:
        """Have a loader leave its batches on the host, where looking at them and reshaping them is free."""
        return override(loader, "device", None) if isinstance(loader, DataLoaderShard) else nullcontext()

    def receive(self, batch: Any) -> Any:
        non_blocking = self.args.non_blocking_data_copy or self.args.accelerator_config.non_blocking
        return send_to_device(batch, self.torch_device, non_blocking)

    def training_on(self, batch: Any) -> AbstractContextManager[Any]:
        """Spans the forward and backward pass of a batch, which is still on the host."""
        return nullcontext()

    def random_state(self) -> list[torch.Tensor]:
        own = [] if self.torch_device.type == "cpu" else [torch.get_device_module(self.torch_device).get_rng_state()]
        return [torch.get_rng_state(), *own]

    def set_random_state(self, state: list[torch.Tensor]) -> None:
        torch.set_rng_state(state[0])
        for own in state[1:]:
            torch.get_device_module(self.torch_device).set_rng_state(own)

    def adamw(self, stock: Optimizer, parameters: list[nn.Parameter], sharded: bool) -> Optimizer:
        """The AdamW that suits this device."""
        return stock

    def clipper(self, parameters: list[nn.Parameter]) -> Callable[[], torch.Tensor] | None:
        """The device's own gradient clipping for whole parameters, if it has one."""
        return None

    def mark_step(self) -> None:
        """Launch the work that a lazy device has recorded."""

    def synchronize(self) -> None:
        torch.get_device_module(self.torch_device).synchronize()

    # Measurements

    def counters(self) -> dict[str, float]:
        """Running totals for the logs."""
        return {}

    def profiler_activities(self) -> list[Any]:
        kinds = torch.profiler.ProfilerActivity
        own = getattr(kinds, self.torch_device.type.upper(), kinds.CPU)
        return list(dict.fromkeys([kinds.CPU, own]))

    def memory(self) -> tuple[int, int, int]:
        """Bytes in use now, at the peak, and in all. On the CPU: of this process, and of the machine."""
        if self.torch_device.type == "cuda":
            total = torch.cuda.get_device_properties(self.torch_device).total_memory
            return torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated(), total
        resident = psutil.Process().memory_info().rss
        return resident, max(resident, _peak_resident()), psutil.virtual_memory().total


def turn_off_hub_kernels(model: nn.Module) -> None:
    """They are on after from_pretrained, and model.train() raises when they meet a device that they do not know."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and module.use_kernels:
            with override(module, "_kernels_device", torch.device("cpu")), environment("USE_HUB_KERNELS", "1"):
                module.reset_kernels()


def outermost_pretrained(module: nn.Module) -> list[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        return [module]
    return list(dict.fromkeys(inner for child in module.children() for inner in outermost_pretrained(child)))


def _peak_resident() -> int:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
