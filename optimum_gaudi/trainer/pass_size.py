"""Describes a pass that is about to run as a job for the planner."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch

from ..batching.buckets import Batch, Extent, extent_of, pad
from ..batching.calls import parameter_names
from ..batching.known import Foreign
from ..batching.packing import Room
from ..batching.pipeline import BatchPipeline, on_host
from ..planning.plan import Job, Shape
from ..planning.rehearsal import UntraceableError

if TYPE_CHECKING:
    from .mixin import GaudiTrainerMixin

_TEXT = frozenset(["input_ids", "attention_mask", "labels", "position_ids", "token_type_ids"])


@dataclass
class Pass:
    """Its size is the most that the model will get: padded to its buckets, and not packed."""

    batches: BatchPipeline
    given: object
    full_rows: int
    room: Room | None  # of one that balancing has made
    foreign: list[Foreign]

    @cached_property
    def inputs(self) -> Batch:
        """What the model takes of the batch."""
        shortcuts = self.batches.shortcuts
        names = parameter_names(type(shortcuts.inner or shortcuts.model).forward)
        return {name: value for name, value in on_host(self.given).items() if name in names and torch.is_tensor(value)}

    @property
    def is_text(self) -> bool:
        is_decoder, tokens = self.batches.shortcuts.decoder is not None, self.inputs.get("input_ids")
        return is_decoder and getattr(tokens, "ndim", 0) == 2 and self.inputs.keys() <= _TEXT

    def width_for(self, length: int) -> int:
        return self.batches.shortcuts.planner.width_for(length)

    def shape(self, length: int | None = None) -> Shape:
        """Of text. With a `length`, that of a full batch in which one row is so long."""
        (rows, width), mask = self.inputs["input_ids"].shape, self.inputs.get("attention_mask")
        if self.room and length is None:
            return Shape(self.room.rows, self.room.width, padded=True)
        if self.batches.padder or length:
            rows = self.room.rows if self.room else max(rows, self.full_rows)
        padded = "position_ids" in self.inputs if mask is None else not mask.all()
        padded |= self.width_for(width) > width or (length or width) != width or bool(self.room)
        alone = rows == 1 and self.batches.shortcuts.packer is not None and mask is not None and not self.room
        return Shape(rows, self.width_for(length or width), padded and not alone)

    def padded_inputs(self) -> Batch:
        inner = self.batches.shortcuts.inner
        old = extent_of(self.inputs, inner is not None and inner.config.is_encoder_decoder)
        if old is None or self.batches.padder is None:
            return self.inputs
        new = Extent(max(old.rows, self.full_rows), *(length and self.width_for(length) for length in old[1:]))
        return pad(self.inputs, old, new, 0)

    def job(self, base: Job, trainer: "GaudiTrainerMixin", calls: int = 1) -> Job:
        """For a loss that `calls` the model so often."""
        if not self.inputs:
            raise UntraceableError("This trainer's batches are not the model's inputs.")
        own_head = trainer._library.has_own_head(trainer.model) and trainer.args.chunked_loss is not False
        chunks = own_head or self.batches.chunks_loss(on_host(self.given), self.foreign)
        base = replace(base, settings=replace(base.settings, chunks_loss=chunks))
        if self.is_text:
            shape = self.shape()
            return replace(base, shape=shape._replace(rows=shape.rows * calls))
        inputs = self.padded_inputs().items()
        return replace(
            base, batch={name: torch.cat([value] * calls) if value.ndim else value for name, value in inputs}
        )
