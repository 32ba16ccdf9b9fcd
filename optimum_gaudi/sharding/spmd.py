"""FSDPv2 and 2D sharding where a compiler does the work: tensors only carry a note of how they are spread.

The compiler pads shapes that do not divide, and the model needs no wrapper.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import nn

from ..messages import say
from ..structure import base_layer, find_blocks, named_tensors, replace_tensors, set_tensors, unique_tensors
from .layout import Layout
from .options import fsdp_options
from .tensor_plan import OUTPUTS, read_plan

Axes = tuple[str | None, ...]


class Spmd(Layout):
    sharded = True

    def __init__(self, args: Any, device: Any) -> None:
        super().__init__(args, device)
        self.device: Any = device
        self.options, self.parts = fsdp_options(args), args.tensor_parallel_size
        self.row_multiple = device.count // self.parts
        self.mesh = device.mesh(fsdp=self.row_multiple, tensor=self.parts)
        self.axes: dict[str, Axes] = {}
        self._on_host: dict[str, torch.Tensor] = {}
        self._weights: dict[str, nn.Parameter] = {}
        options = self.options
        if options and (
            options.version == 1 or options.hybrid or options.cpu_offload or not options.reshard_after_forward
        ):
            say("On XLA, FSDP is always FSDPv2 with full sharding: version, strategy and offload have no effect.")

    def describe(self) -> str:
        if self.options is None:
            return f"none (batches spread over {self.row_multiple} devices)"
        return f"FSDPv2 (SPMD) on a {self.row_multiple} x {self.parts} mesh"

    def split_layers(self, model: nn.Module) -> None:
        if self.options is None:
            return
        axes: dict[torch.Tensor, Axes] = {}
        for weight in filter(lambda weight: weight.ndim, model.parameters()):
            longest = list(weight.shape).index(max(weight.shape))
            axes[weight] = tuple("fsdp" if dim == longest else None for dim in range(weight.ndim))
        if self.parts > 1:
            for layer, cut in read_plan(model, self.parts).cuts.items():
                beside = getattr(layer, "lora_B" if cut.dim == OUTPUTS else "lora_A", {}).values()
                for linear in filter(lambda module: isinstance(module, nn.Linear), (base_layer(layer), *beside)):
                    axes[linear.weight] = ("tensor", "fsdp") if cut.dim == OUTPUTS else ("fsdp", "tensor")
            for table in (model.get_input_embeddings(), model.get_output_embeddings()):
                if getattr(getattr(table, "weight", None), "ndim", 0) == 2:
                    axes[table.weight] = ("tensor", "fsdp")
        self.axes = {name: axes[weight] for name, weight in model.named_parameters() if weight in axes}

    def distribute(self, model: nn.Module, placeholders: bool) -> nn.Module:
        self._on_host, moved = named_tensors(model), {}
        masters = self.options is not None and self.args.mixed_precision != "no"
        for name, tensor in unique_tensors(model).items():
            values = tensor.detach().float() if masters and tensor.requires_grad else tensor.detach()
            moved[name] = values.to(self.device.torch_device)
        replace_tensors(model, moved)
        for name, tensor in unique_tensors(model).items():
            self._mark(name, tensor)
        self._weights = dict(model.named_parameters())
        for block in self.options.units(model) if self.options else find_blocks(model):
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

    def _mark_output(self, block: nn.Module, inputs: Any, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        if isinstance(hidden, torch.Tensor) and hidden.ndim == 3 and not hidden.is_cpu:
            self.device.mark_sharding(hidden, self.mesh, ("fsdp", None, "tensor"))

    def to_device(self, batch: Any) -> Any:
        def by_rows(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.ndim:
                self.device.mark_sharding(tensor, self.mesh, ("fsdp", *[None] * (tensor.ndim - 1)))
            return tensor

        return recursively_apply(by_rows, self.device.receive(batch))

    @contextmanager
    def probing(self, model: nn.Module) -> Iterator[torch.device]:
        """With the weights as they were loaded: on the device, each probe would compile the whole model."""
        live = named_tensors(model)
        set_tensors(model, self._on_host)
        try:
            yield torch.device("cpu")
        finally:
            set_tensors(model, live)

    def write(self, name: str, target: torch.Tensor, whole: torch.Tensor) -> None:
        with torch.no_grad():
            target.copy_(whole)
        self._mark(name, target)

    def read(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().cpu()
