"""One forward and backward pass of a twin, as a timeline of its memory.

Only one block of each kind really runs, once as it is and once recomputed. The others get stand-ins, so a deep model
takes no longer than a shallow one, and one timeline serves every choice of blocks to recompute.
"""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache

from ..forwards import Forward, intercept_forward, replaced_forward
from ..internals import map_tensors, tensors_in
from .counting import Counter, stand_in

Call = tuple[tuple[object, ...], dict[str, object]]
_PLAIN = bool | str | None
Phase = Literal["forward pass", "loss", "backward pass"]


class Cost(NamedTuple):
    """The bytes of one call of a block, beyond its inputs."""

    forward: int  # at the peak
    kept: int  # for the backward pass; below 0 if it does not keep its input
    casts: int  # that autocast keeps until the whole forward pass is over
    backward: int  # at the peak, with what was kept and without the weights' gradients
    gradients: int  # at that peak


class Moment(NamedTuple):
    """The start of a block's forward or backward pass, or the peak between two of those."""

    phase: Phase
    block: int | None
    live: int  # outside the blocks, without the weights' gradients
    gradients: int
    costs: tuple[Cost, ...] = ()  # of the block as it is, and recomputed


class Timeline(NamedTuple):
    moments: list[Moment]
    before_head: int  # the live bytes as the last block ends
    fragile: set[int]  # the blocks whose result a checkpoint could change


class _Kind(NamedTuple):
    costs: tuple[Cost, ...]
    outputs: object
    passed_on: dict[int, int]  # for an output that is an input, by its id: which input


class Tracer:
    def __init__(
        self,
        counter: Counter,
        blocks: list[nn.Module],
        computing: Callable[[], AbstractContextManager[object]],
        reentrant: bool,
    ) -> None:
        """`computing` spans a forward pass, or the recompute of one."""
        self.counter, self.blocks, self.computing, self.reentrant = counter, blocks, computing, reentrant
        self.moments: list[Moment] = []
        self.kinds: dict[Hashable, _Kind] = {}
        self.fragile: set[int] = set()
        self.phase: Phase = "forward pass"
        self.before_head = 0

    def run(self, model: nn.Module, loss: Callable[[], torch.Tensor], holds_gradients: bool) -> Timeline:
        """Without `holds_gradients`, each is added to an earlier one as it arrives."""
        with ExitStack() as stack:
            for number, block in enumerate(self.blocks):
                stack.enter_context(intercept_forward(block, partial(self._block, number)))
            for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
                stack.enter_context(weight.register_post_accumulate_grad_hook(partial(self._note, holds_gradients)))
            with self.computing():
                total = loss()
            self.phase = "loss"
            total.backward()
            self._close_stretch()
        model.zero_grad()
        return Timeline(self.moments, self.before_head, self.fragile)

    def _note(self, holds: bool, weight: torch.Tensor) -> None:
        if holds:
            self.counter.tally.gradients += weight.nbytes
        else:
            weight.grad = None

    def _close_stretch(self) -> None:
        tally = self.counter.tally
        self.moments.append(Moment(self.phase, None, tally.peak - tally.gradients_at_peak, tally.gradients_at_peak))
        tally.restart_peak()

    def _begin(self, phase: Phase, number: int, costs: tuple[Cost, ...]) -> None:
        self._close_stretch()
        tally, self.phase = self.counter.tally, phase
        self.moments.append(Moment(phase, number, tally.live - tally.gradients, tally.gradients, costs))

    def _block(self, number: int, forward: Forward, /, *positional: object, **keywords: object) -> object:
        block, inputs = self.blocks[number], tensors_in((positional, keywords))
        # A recompute would fill such a cache twice, and a re-entrant one follows no gradient to a keyword.
        lost = self.reentrant and any(tensor.requires_grad for tensor in tensors_in(keywords))
        if lost or any(isinstance(value, Cache) for value in positional):
            self.fragile.add(number)
        key = _signature(block), tuple((tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in inputs)
        if key not in self.kinds:
            self.kinds[key] = self._study(block, forward, (positional, keywords))
        costs, outputs, passed_on = self.kinds[key]
        self._begin("forward pass", number, costs)
        new = [tensor for tensor in tensors_in(outputs) if id(tensor) not in passed_on]
        trained = torch.zeros((), requires_grad=_is_trained(block))
        made = list(stand_in(new, [trained, *inputs], partial(self._begin, "backward pass", number, costs)))
        self.before_head = self.counter.tally.live
        return map_tensors(lambda t: inputs[passed_on[id(t)]] if id(t) in passed_on else made.pop(0), outputs)

    def _study(self, block: nn.Module, forward: Forward, call: Call) -> _Kind:
        def recomputed(*positional: object, **keywords: object) -> object:
            def again(*positional: object) -> object:
                with self.computing():
                    return forward(*positional, **keywords)

            return checkpoint(again, *positional, use_reentrant=self.reentrant, preserve_rng_state=False)

        positional, keywords = call = _without_cache(call)
        costs = (self._measure(block, forward, call), self._measure(block, recomputed, call))
        with self.counter.apart(), torch.no_grad():  # last, since a block may leave tensors for later ones
            outputs = forward(*positional, **keywords)
            torch.clear_autocast_cache()
        places = {id(tensor): place for place, tensor in enumerate(tensors_in(call))}
        return _Kind(costs, outputs, {id(t): places[id(t)] for t in tensors_in(outputs) if id(t) in places})

    def _measure(self, block: nn.Module, forward: Forward, call: Call) -> Cost:
        with self.counter.apart() as tally:
            positional, keywords = map_tensors(lambda t: t.detach().requires_grad_() if t.requires_grad else t, call)
            if positional and isinstance(hidden := positional[0], torch.Tensor):  # a copy shows whether it is kept
                needs_gradient = hidden.requires_grad or (self.reentrant and _is_trained(block))
                positional = (hidden.detach().requires_grad_(needs_gradient).clone(), *positional[1:])
            given = tally.live
            outputs = tensors_in(forward(*positional, **keywords))
            at_peak, sums = tally.peak - given, [output.sum() for output in outputs if output.requires_grad]
            del positional, outputs
            with_casts = tally.live
            torch.clear_autocast_cache()
            kept, casts = tally.live - given, with_casts - tally.live
            tally.restart_peak()
            with torch.autocast("cpu", enabled=False):
                if sums:
                    torch.autograd.backward(sums)
            block.zero_grad()
            return Cost(at_peak, kept, casts, tally.peak - tally.gradients_at_peak - given, tally.gradients_at_peak)


def _is_trained(block: nn.Module) -> bool:
    return any(weight.requires_grad for weight in block.parameters())


def _without_cache(call: Call) -> Call:
    positional, keywords = call
    return (
        tuple(None if isinstance(value, Cache) else value for value in positional),
        {name: None if isinstance(value, Cache) else value for name, value in keywords.items()},
    )


def _signature(block: nn.Module) -> tuple[object, ...]:
    """Equal for blocks that compute alike. It leaves out whole numbers, among which is a block's own index."""
    settings = (
        (type(module), replaced_forward(module) is None, *(v for v in vars(module).values() if isinstance(v, _PLAIN)))
        for module in block.modules()
    )
    return *settings, *((weight.shape, weight.dtype, weight.requires_grad) for weight in block.parameters())
