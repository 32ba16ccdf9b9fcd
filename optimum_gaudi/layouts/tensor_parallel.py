"""Tensor parallelism. Weights are DTensors, and the products run on their local parts, as Gaudi's kernels need."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from ..forwards import LinearPart, replace_forward
from .pieces import Piece
from .tensor_plan import INPUTS, OUTPUTS, Cut, linear_of, read_plan

Inputs = tuple[torch.Tensor, ...]


class _SumInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _sum(gradient, ctx.group), None


class _SumInForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
        return _sum(tensor, group)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


def _sum(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


@dataclass(frozen=True)
class Part:
    """One rank's share of one dimension, padded with zeros to `width`."""

    dim: int
    start: int
    real: int
    width: int

    @classmethod
    def of(cls, cut: Cut, dim: int, parts: int, index: int) -> "Part":
        width = cut.padded // parts
        start = min(index * width, cut.size)
        return cls(dim, start, min(width, cut.size - start), width)

    def take(self, whole: torch.Tensor) -> torch.Tensor:
        real = whole.narrow(self.dim, self.start, self.real)
        after = [0, 0] * (whole.ndim - 1 - self.dim % whole.ndim)
        return nn.functional.pad(real, [*after, 0, self.width - self.real]) if self.real < self.width else real

    def local_shape(self, shape: torch.Size) -> list[int]:
        return [self.width if dim == self.dim else size for dim, size in enumerate(shape)]


@dataclass(frozen=True, kw_only=True)
class SplitPiece(Piece):
    """A run of rows of a rank's part."""

    part: Part

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        return self.part.take(whole)[self.span]

    def paste(self, whole: torch.Tensor, values: torch.Tensor) -> None:
        target = whole.narrow(self.part.dim, self.part.start, self.part.real)[self.span]
        target.copy_(values.narrow(self.part.dim, 0, target.shape[self.part.dim]))

    def padding(self, values: torch.Tensor) -> torch.Tensor:
        return values[max(self.part.real - self.span.start, 0) :] if self.part.dim == 0 else values[:, self.part.real :]


class LocalLinear(LinearPart):
    module: nn.Linear

    def __init__(self, module: nn.Linear, shape: list[int], bias_share: float) -> None:
        self.module, self.shape, self.bias_share = module, shape, bias_share

    def operands(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        weight, bias = (w.to_local() if isinstance(w, DTensor) else w for w in (self.module.weight, self.module.bias))
        return weight, bias if bias is None or self.bias_share == 1 else bias * self.bias_share

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(inputs, *self.operands())


class TensorParallel:
    def __init__(self, model: nn.Module, mesh: DeviceMesh) -> None:
        self.mesh, self.group = mesh, mesh.get_group()
        self.size, self.index = mesh.size(), mesh.get_local_rank()
        self.plan = read_plan(model, self.size)
        self._names = {weight: name for name, weight in model.named_parameters()}
        self.parts: dict[str, Part] = {}
        # Weights that are whole on each rank, but get only that rank's share of their gradient.
        self.partial = {self._names[weight] for module in self.plan.inside for weight in module.parameters()}
        for layer, cut in self.plan.cuts.items():
            self._split_layer(layer, cut)
        del self._names  # it would keep the unsharded weights alive

    def describe(self) -> str:
        padded = sum(cut.padded > cut.size for cut in self.plan.cuts.values())
        return f"tensor parallel over {self.size} ranks ({len(self.plan.cuts)} layers cut, {padded} padded)"

    def _split_layer(self, layer: nn.Module, cut: Cut) -> None:
        adapters_cut, adapters_whole = _lora_layers(layer, cut)
        part = Part.of(cut, cut.dim, self.size, self.index)
        for linear in (linear_of(layer), *adapters_cut, *adapters_whole):
            is_cut = linear not in adapters_whole
            for weight in linear.parameters():
                if is_cut and cut.dim < weight.ndim:
                    self.parts[self._names[weight]] = part
                else:
                    self.partial.add(self._names[weight])
            shape = part.local_shape(linear.weight.shape) if is_cut else list(linear.weight.shape)
            # Partial results are summed over the ranks, so only one of them may add the bias.
            replace_forward(LocalLinear(linear, shape, float(cut.dim == OUTPUTS or self.index == 0)))
        activations = Part.of(cut, -1, self.size, self.index)
        layer.register_forward_pre_hook(partial(_enter, cut, activations, self.group))
        layer.register_forward_hook(partial(_leave, cut, activations, self.group))

    def empty_weight(self, name: str, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        part = self.parts[name]
        own = torch.empty(part.local_shape(shape), dtype=dtype, device="meta")
        return DTensor.from_local(own, self.mesh, [Shard(part.dim)], run_check=False)


def local_shapes(model: nn.Module, size: int) -> dict[torch.Tensor, list[int]]:
    """Of one rank's part of each weight of the layers that are cut in pairs, and so pass smaller activations on."""
    return {
        weight: Part.of(cut, cut.dim, size, 0).local_shape(weight.shape)
        for layer, cut in read_plan(model, size).cuts.items()
        for linear in (linear_of(layer), *_lora_layers(layer, cut)[0])
        for weight in linear.parameters()
        if cut.dim < weight.ndim and not cut.alone
    }


def _lora_layers(layer: nn.Module, cut: Cut) -> tuple[list[nn.Linear], list[nn.Linear]]:
    """Those that are cut with the layer, and those that stay whole."""
    first, last = (list(getattr(layer, name, {}).values()) for name in ("lora_A", "lora_B"))
    known = {weight for module in (linear_of(layer), *first, *last) for weight in module.parameters()}
    linear = all(isinstance(module, nn.Linear) for module in (*first, *last))
    if not linear or not known.issuperset(layer.parameters()) or getattr(layer, "lora_variant", None):
        raise ValueError(
            f"tensor_parallel_size cannot cut a {type(layer).__module__}.{type(layer).__name__} with these adapter "
            "settings: only plain LoRA splits with its layer. Use plain LoRA, or fsdp alone."
        )
    return (last, first) if cut.dim == OUTPUTS else (first, last)


def _enter(cut: Cut, part: Part, group: dist.ProcessGroup, layer: nn.Module, inputs: Inputs) -> Inputs:
    if cut.dim == INPUTS and not cut.alone:
        return inputs
    shared = _SumInBackward.apply(inputs[0], group)
    return (part.take(shared) if cut.dim == INPUTS else shared, *inputs[1:])


def _leave(
    cut: Cut, part: Part, group: dist.ProcessGroup, layer: nn.Module, inputs: Inputs, output: torch.Tensor
) -> torch.Tensor:
    if cut.dim == OUTPUTS and not cut.alone:
        return output
    if cut.dim == OUTPUTS:
        output = nn.functional.pad(output[..., : part.real], (part.start, cut.size - part.start - part.real))
    return _SumInForward.apply(output, group)
