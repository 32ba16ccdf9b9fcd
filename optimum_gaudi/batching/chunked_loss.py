"""The output head and cross-entropy in chunks, on labelled positions only, so the full logits never exist.

The model's own forward still runs, and adds its auxiliary losses. Its head computes the loss instead of logits, and
its `loss_function` hands that loss back. This is used only where no other code can get at the logits.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..context.group import Group
from ..forwards import Forward, temporary_forward
from ..internals.pretrained import temporary_loss_function
from ..tensors import compute_dtype
from .buckets import IGNORED

# Logits at a time: within reach of a CPU's caches, and enough to keep an accelerator busy.
_CHUNK_ELEMENTS = {"cpu": 2**24}
_ACCELERATOR_CHUNK_ELEMENTS = 2**27


@dataclass(frozen=True)
class LogitRule:
    """What a model does to its head's output before the loss: `cap * tanh(scale * logits / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        if self.cap is not None:
            return torch.tanh(logits * (self.scale / self.cap)) * self.cap
        return logits if self.scale == 1 else logits * self.scale


def predicted(labels: torch.Tensor) -> torch.Tensor:
    """The label that each position predicts."""
    return nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)


def labelled_positions(targets: torch.Tensor, capacity: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    """The flat positions that predict a label, and those labels. `targets` are the `predicted` ones.

    With a `capacity`, the positions that the blocks compute, they are filled up with ignored ones to one of two sizes.
    """
    shifted = targets.flatten()
    positions = (shifted != IGNORED).nonzero()[:, 0]
    slots = max(len(positions), 1)  # with none, the graph would miss the model and ranks would wait for its gradients
    slots = next(size for size in (capacity * 5 // 8, capacity, slots) if size >= slots)
    # Some Gaudi releases lose a gradient that is added at a repeated index, so no spare slot repeats a labelled one.
    unlabelled, spare = (shifted == IGNORED).nonzero()[:, 0], torch.arange(slots - len(positions))
    positions = torch.cat([positions, unlabelled[spare % len(unlabelled)]])
    return positions, shifted[positions]


@dataclass
class Selection:
    """What `labelled_positions` gives, on the device. The decoder's call replaces it if its output stays packed."""

    positions: torch.Tensor
    targets: torch.Tensor


class _SummedLoss(torch.autograd.Function):
    """Takes each chunk's gradients at once, so that no logits are kept or computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        rule: LogitRule,
        rows: int,
    ) -> torch.Tensor:
        dtype, wanted = compute_dtype(hidden), ctx.needs_input_grad[:3]
        weight = weight.detach().to(dtype).requires_grad_(wanted[1])
        bias = None if bias is None else bias.detach().to(dtype).requires_grad_(wanted[2])
        total = hidden.new_zeros((), dtype=torch.float32)
        trained = [tensor for tensor in (weight, bias) if tensor is not None and tensor.requires_grad]
        by_chunk, summed = [], [torch.zeros_like(tensor, dtype=torch.float32) for tensor in trained]
        for chunk, labels in zip(hidden.detach().split(rows), targets.split(rows), strict=True):
            with torch.enable_grad():
                chunk = chunk.to(dtype).requires_grad_()
                logits = rule(nn.functional.linear(chunk, weight, bias)).float()
                loss = nn.functional.cross_entropy(logits, labels, ignore_index=IGNORED, reduction="sum")
            del logits
            total += loss.detach()
            for_chunk, *for_head = torch.autograd.grad(loss, [chunk, *trained])
            by_chunk.append(for_chunk)
            for accumulated, gradient in zip(summed, for_head, strict=True):
                accumulated += gradient
        ctx.save_for_backward(torch.cat(by_chunk), *summed)
        return total

    @staticmethod
    def backward(ctx: Any, outer: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        outer = outer.nan_to_num(0.0, 0.0, 0.0)  # a step with no labels divides by zero; its gradients are zero
        for_hidden, *for_head = ctx.saved_tensors
        gradients = (for_head.pop(0) * outer if on else None for on in ctx.needs_input_grad[1:3])
        return for_hidden.float() * outer, *gradients, None, None, None


@contextmanager
def intercepted(
    model: nn.Module, head: nn.Linear, instead: Forward, logits: torch.Tensor, loss: Callable[..., torch.Tensor]
) -> Iterator[None]:
    """The head runs `instead` and the model sees `logits`. `loss` gets that result, then its usual arguments."""
    results = []

    def swap(module: nn.Module, inputs: object, output: object) -> torch.Tensor:
        results.append(output)  # as sharding engines' earlier hooks left it, so that they see its backward pass
        return logits

    def loss_function(*positional: object, **keywords: object) -> torch.Tensor:
        return loss(results.pop(), *positional, **keywords)

    with (
        temporary_forward(head, instead),
        temporary_loss_function(model, loss_function),
        head.register_forward_hook(swap),
    ):
        yield


def chunk_rows(head: nn.Linear, device_type: str, parts: int) -> int:
    """The positions in a chunk, if so many ranks share the loss out."""
    return max(_CHUNK_ELEMENTS.get(device_type, _ACCELERATOR_CHUNK_ELEMENTS) // parts // head.out_features, 1)


def chunked_loss(
    model: nn.Module,
    head: nn.Linear,
    rule: LogitRule,
    selection: Selection,
    group: Group | None = None,
    device_type: str | None = None,
) -> AbstractContextManager[None]:
    """A context in which `model` computes its loss on the selected positions, in chunks. A `group` shares them out.

    The chunks suit the `device_type`, which by default is that of the tensors.
    """
    parts, own = (group.size, group.rank) if group else (1, 0)

    def summed(hidden: torch.Tensor) -> torch.Tensor:
        positions, targets = (slots.tensor_split(parts)[own] for slots in (selection.positions, selection.targets))
        chosen = hidden.reshape(-1, hidden.shape[-1]).index_select(0, positions)
        rows = chunk_rows(head, device_type or hidden.device.type, parts)
        total = _SummedLoss.apply(chosen, head.weight, head.bias, targets, rule, rows)
        return group.all_gather(total).sum() if group else total

    def averaged(total: torch.Tensor, *_: object, num_items_in_batch: int | None = None, **__: object) -> torch.Tensor:
        return total / ((selection.targets != IGNORED).sum() if num_items_in_batch is None else num_items_in_batch)

    # The model's own forward passes this on to `averaged`. It is NaN so that any other use could not go unnoticed.
    poison = torch.full((1, 1, head.out_features), torch.nan, device=selection.positions.device)
    return intercepted(model, head, summed, poison, averaged)
