"""Runs torch's operations without computing them, and counts the bytes of their results for as long as those live."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import cast

import torch
from torch.autograd.function import FunctionCtx

from ..internals.tracing import NEEDS_VALUES, FakeTensor, FakeTensorMode, TorchDispatchMode, map_tensors, tensors_in
from ..overrides import override

_REAL_VALUES = 2**22  # a result of up to this size is computed, if no weight went into it
Operation = Callable[..., object]


@dataclass
class Tally:
    live: int = 0
    peak: int = 0
    gradients: int = 0  # the weights' gradients among the live bytes
    gradients_at_peak: int = 0

    def add(self, size: int) -> None:
        self.live += size
        if self.live > self.peak:
            self.restart_peak()

    def restart_peak(self) -> None:
        self.peak, self.gradients_at_peak = self.live, self.gradients


class Counter(TorchDispatchMode):
    """Weights, and all that comes from them, are fake. Tokens and masks are real, since models branch on them."""

    def __init__(self) -> None:
        super().__init__()
        self.faking, self.tally = FakeTensorMode(allow_non_fake_inputs=True), Tally()

    def fake(self, like: torch.Tensor) -> torch.Tensor:
        if isinstance(like, FakeTensor):
            return like
        with self.faking:
            return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")

    @contextmanager
    def apart(self) -> Iterator[Tally]:
        """What is allocated meanwhile goes on a tally of its own."""
        with override(self, "tally", Tally()):
            yield self.tally

    def __torch_dispatch__(
        self,
        operation: Operation,
        types: object,
        positional: tuple[object, ...] = (),
        keywords: Mapping[str, object] | None = None,
    ) -> object:
        named = dict(keywords or {})
        if operation is torch.ops.prim.device.default:
            return operation(*positional)
        inputs = tensors_in((positional, named))
        result = self._run(operation, positional, named, inputs)
        known = {id(tensor.untyped_storage()) for tensor in inputs}
        for storage in (tensor.untyped_storage() for tensor in tensors_in(result)):
            if id(storage) not in known:
                known.add(id(storage))
                self.tally.add(storage.nbytes())
                weakref.finalize(storage, self.tally.add, -storage.nbytes())
        return result

    def _run(
        self, operation: Operation, positional: tuple[object, ...], named: dict[str, object], inputs: list[torch.Tensor]
    ) -> object:
        real = not any(isinstance(tensor, FakeTensor) for tensor in inputs)
        if real and inputs and getattr(operation, "is_view", False):
            return operation(*positional, **named)
        if operation is torch.ops.aten.topk.default and not real:
            return self._routed(*cast(tuple[torch.Tensor, int], positional))
        if operation is torch.ops.aten.embedding.default and not isinstance(inputs[1], FakeTensor):
            _require_rows(*inputs[:2])
        if str(operation) == "aten._grouped_mm.default":  # its fake form takes only bf16, unlike the real one
            return self._grouped_product(*inputs[:3])
        try:
            fakes = map_tensors(self.fake, (positional, named))
            with self.faking:
                result = operation(*fakes[0], **fakes[1])
        except NEEDS_VALUES:
            zeros = map_tensors(_zeros_for_fakes, (positional, named))
            result = operation(*zeros[0], **zeros[1])
            return result if real else map_tensors(lambda t: self.fake(t) if t.is_floating_point() else t, result)
        in_place = bool(inputs) and result is tensors_in(fakes)[0]
        if real and all(tensor.numel() <= _REAL_VALUES for tensor in tensors_in(result)):
            with suppress(RuntimeError):  # a twin's buffer cannot be written to
                return operation(*positional, **named)
        return inputs[0] if in_place else result

    def _grouped_product(self, left: torch.Tensor, right: torch.Tensor, *offsets: torch.Tensor) -> torch.Tensor:
        groups = [len(offsets[0] if offsets else left)] if left.ndim == right.ndim else []
        with self.faking:
            return torch.empty(*groups, left.shape[-2], right.shape[-1], dtype=left.dtype)

    def _routed(self, scores: torch.Tensor, count: int, dim: int = -1, *_: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """A router's choice. Some experts get more tokens than others, as they do in training."""
        noise = torch.rand(scores.movedim(dim, -1).shape, generator=torch.Generator().manual_seed(0))
        chosen = (noise ** torch.linspace(0.5, 1.5, noise.shape[-1])).topk(count).indices.movedim(-1, dim).contiguous()
        return self.fake(chosen.to(scores.dtype)), chosen


def _require_rows(table: torch.Tensor, indices: torch.Tensor) -> None:
    if indices.numel() and (last := int(indices.max())) >= len(table):
        raise IndexError(f"an embedding has {len(table):,} rows, and these inputs need {last + 1:,}")


def _zeros_for_fakes(tensor: torch.Tensor) -> torch.Tensor:
    return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape) if isinstance(tensor, FakeTensor) else tensor


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx, like: list[torch.Tensor], before_backward: Callable[[], object], *held: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.save_for_backward(*held)
        vars(ctx)["before_backward"] = before_backward
        return tuple(map(torch.empty_like, like))

    @staticmethod
    def backward(ctx: FunctionCtx, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        vars(ctx)["before_backward"]()
        held = zip(ctx.saved_tensors, ctx.needs_input_grad[2:], strict=True)  # type: ignore[attr-defined]
        return None, None, *(torch.empty_like(tensor) if needed else None for tensor, needed in held)


def stand_in(
    like: list[torch.Tensor], held: list[torch.Tensor], before_backward: Callable[[], object] = lambda: None
) -> tuple[torch.Tensor, ...]:
    """New tensors `like` these, from an operation that keeps the `held` ones until it gives them their gradients."""
    return _StandIn.apply(like, before_backward, *held)


class _Holding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, output: torch.Tensor, held: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(held)
        return output.detach()

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


def holding(output: torch.Tensor, held: torch.Tensor) -> torch.Tensor:
    """`output`, from an operation that also keeps `held` for its backward pass."""
    return _Holding.apply(output, held)
