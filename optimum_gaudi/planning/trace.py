"""One forward and backward pass of a twin, as a timeline of its memory.

Only one block of each kind really runs, once as it is and once recomputed. The others get stand-ins, so a deep model
takes no longer than a shallow one, and one timeline serves every choice of blocks to recompute.
"""

import copy
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache

from ..forwards import Forward, intercept_forward, replaced_forward
from ..fp8.transformer_engine import against_reentering
from ..generators import state_beside_torch
from ..internals.modules import tensor_version
from ..internals.tracing import map_tensors, tensors_in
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
    fragile: bool


class Tracer:
    def __init__(
        self,
        counter: Counter,
        blocks: list[nn.Module],
        computing: Callable[[], AbstractContextManager[object]],
        reentrant: bool,
        flags: dict[str, object],
    ) -> None:
        """`computing` spans a forward pass, or the recompute of one. The real blocks would also get the `flags`."""
        self.flags = flags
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
        key = _signature(block), tuple((tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in inputs)
        if key not in self.kinds:
            self.kinds[key] = self._study(block, forward, (positional, keywords))
        costs, outputs, passed_on, fragile = self.kinds[key]
        if fragile:
            self.fragile.add(number)
        self._begin("forward pass", number, costs)
        new = [tensor for tensor in tensors_in(outputs) if id(tensor) not in passed_on]
        prefixed = any(cache.get_seq_length() for cache in _caches((positional, keywords)))
        trained = torch.zeros((), requires_grad=_is_trained(block) or prefixed)
        made = list(stand_in(new, [trained, *inputs], partial(self._begin, "backward pass", number, costs)))
        self.before_head = self.counter.tally.live
        return map_tensors(lambda t: inputs[passed_on[id(t)]] if id(t) in passed_on else made.pop(0), outputs)

    def _study(self, block: nn.Module, forward: Forward, call: Call) -> _Kind:
        def recomputed(*positional: object, **keywords: object) -> object:
            def again(*positional: object) -> object:
                with self.computing():
                    return forward(*positional, **keywords)

            return checkpoint(again, *positional, use_reentrant=self.reentrant, preserve_rng_state=False)

        buffers, caches, drawn = [*map(tensor_version, block.buffers())], _caches(call), state_beside_torch()
        # A recompute would fill a cache twice if it comes by position, and go without it if it comes by keyword.
        fragile = any(cache.get_seq_length() or any(cache is value for value in call[0]) for cache in caches)
        plain = self._measure(block, forward, _with_caches(call, _copy_of))
        kept_anyway = fragile and any(cache.get_seq_length() for cache in caches)
        kept_anyway |= self.reentrant and bool(against_reentering(self.flags | call[1]))
        costs = (plain, plain if kept_anyway else self._measure(block, recomputed, _with_caches(call, lambda _: None)))
        with self.counter.apart(), torch.no_grad():  # last, since a block may leave tensors for later ones
            positional, keywords = _with_caches(call, _copy_of)
            outputs = forward(*positional, **keywords)
            torch.clear_autocast_cache()
        fragile |= buffers != [*map(tensor_version, block.buffers())]
        fragile |= drawn != state_beside_torch()  # a checkpoint repeats only torch's random numbers
        fragile |= any(vars(module).get("track_running_stats") for module in block.modules())
        places = {id(tensor): place for place, tensor in enumerate(tensors_in(call))}
        return _Kind(costs, outputs, {id(t): places[id(t)] for t in tensors_in(outputs) if id(t) in places}, fragile)

    def _measure(self, block: nn.Module, forward: Forward, call: Call) -> Cost:
        with self.counter.apart() as tally:
            positional, keywords = map_tensors(_as_leaf, call)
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


def _caches(call: Call) -> list[Cache]:
    return [value for value in (*call[0], *call[1].values()) if isinstance(value, Cache)]


def _with_caches(call: Call, change: Callable[[Cache], object]) -> Call:
    positional, keywords = call
    return (
        tuple(change(value) if isinstance(value, Cache) else value for value in positional),
        {name: change(value) if isinstance(value, Cache) else value for name, value in keywords.items()},
    )


def _copy_of(cache: Cache) -> Cache | None:
    """None for an empty one, which changes nothing. One that is filled holds a trained prefix."""
    if not cache.get_seq_length():
        return None
    twin = copy.copy(cache)
    twin.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in twin.layers:
        vars(layer).update(map_tensors(_as_leaf, vars(layer)))
    return twin


def _as_leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor


def _signature(block: nn.Module) -> tuple[object, ...]:
    """Equal for blocks that compute alike. It leaves out whole numbers, among which is a block's own index."""
    settings = (
        (type(module), replaced_forward(module) is None, *(v for v in vars(module).values() if isinstance(v, _PLAIN)))
        for module in block.modules()
    )
    return *settings, *((weight.shape, weight.dtype, weight.requires_grad) for weight in block.parameters())
