"""Takes over the calls of the model that one batch leads to, and packs or pads each of them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch

from ..forwards import Forward, intercept_forward
from .buckets import Padding
from .calls import HostCopies, UnsuitableError, by_keyword
from .packed_call import Packer
from .padded_call import Padder
from .verdicts import Verdicts


@dataclass
class Route:
    copies: HostCopies
    verdicts: Verdicts
    full_rows: int
    packer: Packer | None = None
    only_labels: bool = False  # whether the outputs serve nothing but stock's loss
    select: Callable[[torch.Tensor], None] | None = None  # tells the head its packed targets, if it can take those
    shape: object = None  # what the blocks got last
    positions: int = 0  # in that, if it was tokens

    @contextmanager
    def taken(self, padder: Padder | None, padding: Padding | None) -> Iterator[None]:
        self.shape = tuple(value.shape for value in self.copies.batch.values())
        self.positions = self.copies.batch.get("input_ids", torch.empty(0)).numel()
        own = self.packer and self.packer.decoder.forward
        with ExitStack() as stack:
            if padder and padding:
                stack.enter_context(intercept_forward(padding.site, partial(self._padded, padder, padding)))
            if self.packer and own:
                stack.enter_context(intercept_forward(self.packer.decoder, partial(self._packed, self.packer, own)))
            yield

    @torch.compiler.disable(recursive=False)
    def _packed(
        self, packer: Packer, own: Forward, unpacked: Forward, /, *positional: object, **keywords: object
    ) -> object:
        """`own` is the decoder's forward. `unpacked` is the same, or pads to a bucket first."""
        call = by_keyword(packer.decoder, positional, keywords)
        try:
            plan = packer.prepare(call, self.copies, self.only_labels)
        except UnsuitableError as reason:
            self.verdicts.say(f"skip_padding leaves a batch as it is when {reason}.")
            plan = None
        if plan is None:
            return unpacked(*positional, **keywords)
        shape, has_padding = (len(plan.arrangement.rows), plan.arrangement.width), not plan.real.all()
        if has_padding and packer.reads and not packer.reads.cleared:
            return packer.watch(unpacked(*positional, **keywords), plan)
        self.shape, self.positions = shape, plan.arrangement.positions
        if has_padding or shape != plan.real.shape or plan.arrangement.shares:
            if self.select:
                self.select(packer.targets(plan, self.copies.batch["labels"]))
            return packer.run(own, call, plan, unpack=self.select is None)
        with packer.layout.device.without_padding():
            return own(*positional, **keywords)

    @torch.compiler.disable(recursive=False)
    def _padded(
        self, padder: Padder, padding: Padding, own: Forward, /, *positional: object, **keywords: object
    ) -> object:
        try:
            padded = padder.prepare(
                by_keyword(padding.site, positional, keywords), padding, self.copies, self.full_rows
            )
        except UnsuitableError as reason:
            self.verdicts.say(f"shape_buckets leaves a batch as it is when {reason}.")
            padded = None
        if padded is None:
            return own(*positional, **keywords)
        self.shape, self.positions = padded.new, padded.new.rows * padded.new.source or self.positions
        with padder.layout.device.without_padding() if padded.was_full else nullcontext():
            outputs = own(**padded.call)
        return padder.trim(outputs, padding, padded)
