"""FSDPv2 and 2D sharding where a compiler does the work: tensors only carry a note of how they are spread.

The compiler pads shapes that do not divide, and the model needs no wrapper.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar, cast

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from torch import nn
from transformers import PreTrainedModel

from ..devices.base import Axes, SpmdDevice
from ..loading.host_memory import releasing_freed_memory
from ..messages import warn_rank_zero
from ..settings import LayoutSettings
from ..structure import base_layer, find_blocks, named_tensors, replace_tensors, set_tensors, unique_tensors
from .base import Layout
from .tensor_plan import OUTPUTS, read_plan
from .wrapping import find_units

T = TypeVar("T")


class Spmd(Layout):
    storage = "shards"
    device: SpmdDevice

    def __init__(self, settings: LayoutSettings, device: SpmdDevice) -> None:
        super().__init__(settings, device)
        self.options, self.parts = settings.fsdp, settings.tensor_parallel_size
        self.row_multiple = device.count // self.parts
        self.mesh = device.mesh(fsdp=self.row_multiple, tensor=self.parts)
        self.axes: dict[str, Axes] = {}
        self._on_host: dict[str, torch.Tensor] = {}
        self._weights: dict[str, nn.Parameter] = {}
        options = self.options
        if options and (
            options.version == 1 or options.hybrid or options.cpu_offload or not options.reshard_after_forward
        ):
            warn_rank_zero(
                "On XLA, FSDP is always FSDPv2 with full sharding: version, strategy and offload have no effect."
            )

    def describe(self) -> str:
        if self.options is None:
            return f"none (batches spread over {self.row_multiple} devices)"
        return f"FSDPv2 (SPMD) on a {self.row_multiple} x {self.parts} mesh"

    def check_ready_made_optimizer(self) -> None:
        raise ValueError(
            "`optimizers` cannot be used on XLA: the move to the device replaces the parameters that they hold. "
            "Pass `optimizer_cls_and_kwargs`, or override `create_optimizer`."
        )

    def plan(self, model: nn.Module) -> None:
        if self.options is None:
            return
        axes: dict[torch.Tensor, Axes] = {}
        for weight in filter(lambda weight: weight.ndim, model.parameters()):
            longest = list(weight.shape).index(max(weight.shape))
            axes[weight] = tuple("fsdp" if dim == longest else None for dim in range(weight.ndim))
        if self.parts > 1:
            for layer, cut in read_plan(model, self.parts).cuts.items():
                beside = getattr(layer, "lora_B" if cut.dim == OUTPUTS else "lora_A", {}).values()
                for linear in (module for module in (base_layer(layer), *beside) if isinstance(module, nn.Linear)):
                    axes[linear.weight] = ("tensor", "fsdp") if cut.dim == OUTPUTS else ("fsdp", "tensor")
            inner = cast(PreTrainedModel, model)  # `read_plan` has refused any other
            for table in (inner.get_input_embeddings(), inner.get_output_embeddings()):
                if isinstance(matrix := getattr(table, "weight", None), torch.Tensor) and matrix.ndim == 2:
                    axes[matrix] = ("tensor", "fsdp")
        self.axes = {name: axes[weight] for name, weight in model.named_parameters() if weight in axes}

    @releasing_freed_memory()
    def distribute(self, model: nn.Module, placeholders: bool, accelerator: Accelerator) -> nn.Module:
        self._on_host, moved = named_tensors(model), {}
        masters = self.options is not None and self.settings.mixed_precision != "no"
        for name, tensor in unique_tensors(model).items():
            values = tensor.detach().float() if masters and tensor.requires_grad else tensor.detach()
            moved[name] = values.to(self.device.torch_device)
        replace_tensors(model, moved)
        for name, tensor in unique_tensors(model).items():
            self._mark(name, tensor)
        self._weights = dict(model.named_parameters())
        for block in find_units(model, self.options) if self.options else find_blocks(model):
            block.register_forward_hook(self._mark_output)
            if self.options:
                self.device.free_after_backward(block)
        return model

    def _mark(self, name: str, tensor: torch.Tensor) -> None:
        if name in self.axes:
            self.device.mark_sharding(tensor, self.mesh, self.axes[name])

    def finish_gradients(self) -> None:
        # The optimizer's state follows its gradients, which the compiler alone leaves half replicated on a 2D mesh.
        for name, weight in self._weights.items():
            if weight.grad is not None:
                self._mark(name, weight.grad)

    def _mark_output(self, block: nn.Module, inputs: object, output: object) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        if isinstance(hidden, torch.Tensor) and hidden.ndim == 3 and not hidden.is_cpu:
            self.device.mark_sharding(hidden, self.mesh, ("fsdp", None, "tensor"))

    def to_device(self, batch: T) -> T:
        def by_rows(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.ndim:
                self.device.mark_sharding(tensor, self.mesh, ("fsdp", *[None] * (tensor.ndim - 1)))
            return tensor

        return recursively_apply(by_rows, self.device.to_device(batch))

    @contextmanager
    def probing(self, model: nn.Module) -> Iterator[torch.device]:
        """With the weights as they were loaded: on the device, each probe would compile the whole model."""
        live = named_tensors(model)
        set_tensors(model, self._on_host)
        try:
            yield torch.device("cpu")
        finally:
            set_tensors(model, live)

    def load_full(self, name: str, target: torch.Tensor, whole: torch.Tensor) -> None:
        with torch.no_grad():
            target.copy_(whole)
        self._mark(name, target)

    def gather_full(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().cpu()
