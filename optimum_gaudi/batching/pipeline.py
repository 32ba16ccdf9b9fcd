"""Decides, for each batch, which shortcuts the code that runs allows, and puts them in place."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from accelerate.utils import send_to_device

from ..overrides import override
from ..settings import BatchSettings
from ..tensors import fingerprint
from .buckets import Batch, Padding
from .calls import HostCopies, UnsuitableError
from .chunked_loss import Selection, chunked_loss, labelled_positions, predicted
from .known import Code, Foreign, find_foreign
from .packed_call import Packer
from .packing import Room
from .proofs import HIDDEN
from .reads import PaddingReads
from .route import Route
from .shortcuts import Shortcuts

_TOKENS = frozenset({"input_ids", "attention_mask"})
_PACKED = frozenset(["position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"])
_READS = "the loss reads the outputs of padded positions"


class BatchPipeline:
    def __init__(self, shortcuts: Shortcuts, may_wait: bool = False) -> None:
        """For `may_wait`, see `HostCopies`."""
        self.may_wait = may_wait
        self._copies: HostCopies | None = None
        self.shortcuts, self.padder, self.verdicts = shortcuts, shortcuts.padder, shortcuts.verdicts
        self.model, self.layout, self.device = shortcuts.model, shortcuts.layout, shortcuts.device
        self.shape: object = None  # what the blocks got last
        self.positions = 0  # in that, if it was tokens
        self.earlier_verdict: object = None  # what `reads_verdict` gave in the run that this one resumes
        self._readers: list[Foreign] | None = None  # those for which the packer's `reads` holds

    @property
    def copies(self) -> HostCopies:
        """Of the batch that a step is working on."""
        return self._copies or HostCopies({}, None, self.may_wait)

    def begin_loop(self, settings: BatchSettings) -> None:
        self.verdicts.settings = settings
        if self.padder:
            self.padder.first_of_loop = True

    @contextmanager
    def training(self, given: object, full_rows: int, foreign: list[Foreign]) -> Iterator[object]:
        """Spans a micro-batch's forward and backward pass, and gives the batch on the device."""
        batch, code = on_host(given), self.shortcuts.sort(foreign)
        self._agree_with_group(batch)
        chunks = self.chunks_loss(batch, foreign)
        only_labels = chunks and _PACKED.isdisjoint(batch)
        packer = self._packer_for(code)
        foreign = [
            found for found in foreign if not found.is_label_smoothing
        ]  # it ignores padding as stock's loss does
        unseen = (chunks or set(code.readers).isdisjoint(foreign)) and not any(found.is_neftune for found in foreign)
        padding = self._padding_for(batch, foreign, code, only_labels, unseen)
        width, capacity = self._planned_size(batch, packer if only_labels else None)
        with ExitStack() as stack:
            stack.enter_context(self._cutting(foreign))
            if unseen and self.device.may_ignore_padding(batch):
                stack.enter_context(self.device.without_padding())
            # Where nobody sees the batch, it is padded itself. Then the head and the loss have few shapes too.
            if unseen and self.padder and padding and padding.site is self.model:
                given = batch = self.padder.pad(batch, padding, batch.get("attention_mask"), full_rows, width)[0]
                padding = None
            select = None
            if chunks and self.shortcuts.head:
                capacity = (capacity or batch["labels"].numel()) if self.padder else 0
                selection = Selection(*self.device.to_device(labelled_positions(predicted(batch["labels"]), capacity)))
                stack.enter_context(chunked_loss(*self.shortcuts.head, selection, self.layout.context))
                # Unpacked, a balanced pass's hidden state would be larger than that of any micro-batch.
                if packer and packer.planner.room and packer.feeds_head and not packer.reads:
                    select = partial(self._select, selection, capacity)
            inputs = self.layout.to_device(given)
            copies = stack.enter_context(self._working_on(batch, inputs))
            route = Route(copies, self.verdicts, full_rows, packer, only_labels, select)
            stack.enter_context(route.taken(self.padder, padding))
            yield inputs
        self.shape, self.positions = route.shape, route.positions
        self.check_reads(wait=bool(packer and packer.reads and not packer.reads.confirmed))

    def chunks_loss(self, batch: Batch, foreign: list[Foreign]) -> bool:
        if not self.shortcuts.may_chunk(self.shortcuts.sort(foreign)):
            return False
        # Rows that a collator has packed are the longest, so their logits matter most where rows are cut.
        if odd := _other_inputs(batch, _PACKED if self.shortcuts.cutter else ()):
            self.verdicts.refuse("chunked_loss", f"batches hold other inputs than tokens, mask and labels ({odd})")
        return not odd

    def _agree_with_group(self, batch: Batch) -> None:
        """Ranks that share rows need one batch, and the same random numbers for whatever they all compute."""
        if group := self.layout.context:
            group.require_same(fingerprint(dict(sorted(batch.items()))))
            self.device.set_random_state(group.all_gather_object(self.device.random_state())[0])

    def _cutting(self, foreign: list[Foreign]) -> AbstractContextManager[None]:
        """It goes around a `Route`, so that the packed or padded call is what is cut."""
        return cutter.cutting(foreign) if (cutter := self.shortcuts.cutter) else nullcontext()

    @torch.compiler.disable
    def _select(self, selection: Selection, capacity: int, targets: torch.Tensor) -> None:
        selection.positions, selection.targets = self.device.to_device(labelled_positions(targets, capacity))

    def packed_lengths(self, batches: list[Batch], foreign: list[Foreign], own_head: bool) -> list[list[int]] | None:
        """Of each batch's rows, if neither the blocks nor the head will compute padding, however the rows are mixed.

        `own_head` says that the trainer's library has a head without logits.
        """
        code = self.shortcuts.sort(foreign)
        packer, chunks = self._packer_for(code), self.shortcuts.may_chunk(code)
        if packer is None or code.in_blocks or (packer.reads and not packer.reads.cleared):
            return None
        reads_logits = any(found.is_label_smoothing or not found.masks_padding for found in foreign)
        if not chunks and (reads_logits or not own_head):
            return None
        try:
            packer.check_modules(about_to_train=not self.verdicts.second_model)
            masked = ({"attention_mask": torch.ones_like(batch["input_ids"])} | batch for batch in batches)
            return [packer.lengths(batch, only_labels=chunks) for batch in masked]
        except UnsuitableError:
            return None

    def within(self, room: Room) -> AbstractContextManager[None]:
        """Goes around `training`, for a batch that balancing has made."""
        packer = self.shortcuts.packer
        return override(packer, "planner", replace(packer.planner, room=room)) if packer else nullcontext()

    @contextmanager
    def _working_on(self, batch: Batch, inputs: object) -> Iterator[HostCopies]:
        with override(self, "_copies", HostCopies(batch, inputs, self.may_wait)):
            yield self.copies

    @contextmanager
    def following(self, copies: HostCopies, full_rows: int, around: list[Foreign], training: bool) -> Iterator[None]:
        """For a second model, within the trained one's `training` or `evaluating`."""
        foreign = around + find_foreign(self.model)
        code = self.shortcuts.sort(foreign)
        packer = self._packer_for(code) if training else None
        padding = self._padding_for(copies.batch, foreign, code, chunks=False, unseen=False)
        with self._cutting(foreign), Route(copies, self.verdicts, full_rows, packer).taken(self.padder, padding):
            yield
        self.check_reads(wait=False)

    def _packer_for(self, code: Code) -> Packer | None:
        if (packer := self.shortcuts.packer) is None:
            return None
        if code.readers != self._readers:
            self._readers, kind = code.readers, getattr(self.shortcuts.inner, "loss_type", None)
            known_head = self.shortcuts.head is not None or (packer.pools and kind == "ForSequenceClassification")
            known = known_head and all(found.masks_padding for found in code.readers)
            cleared = known or self.verdicts.insists("skip_padding") or self.earlier_verdict == self._verdict(False)
            if found := self.earlier_verdict == self._verdict(True):
                self.verdicts.fall_back("skip_padding", _READS)
            packer.reads = None if known and not code.readers else PaddingReads(cleared, found)
        return None if packer.reads and packer.reads.found else packer

    def _verdict(self, reads: bool) -> dict[str, object]:
        return {"code": [found.origin for found in self._readers or ()], "reads": reads}

    def reads_verdict(self) -> dict[str, object] | None:
        """Whether the foreign code reads padding, if known. With it, a resumed run packs as the first would have."""
        reads = self.shortcuts.packer and self.shortcuts.packer.reads
        return self._verdict(reads.found) if reads and (reads.cleared or reads.found) else None

    def _padding_for(
        self, batch: Batch, foreign: list[Foreign], code: Code, chunks: bool, unseen: bool
    ) -> Padding | None:
        if self.padder is None:
            return None
        # A decoder whose examples can share a row ignores later positions and other rows too.
        implied = self.shortcuts.packer is not None and (chunks or not unseen)
        proven = self.padder.padding_for(batch, foreign, training=True, needs_proof=not implied)
        if self.shortcuts.packer is None or not implied:
            return proven
        after_left = self.shortcuts.packer.rules.keeps_padding
        if unseen and not code.on_embedding and self.verdicts.allows("shape_buckets", code.in_blocks):
            return Padding(self.model, _TOKENS | {"labels"}, True, True, after_left, {})
        return Padding(self.shortcuts.packer.decoder, _TOKENS, False, True, after_left, {HIDDEN: (0, 1)})

    def _planned_size(self, batch: Batch, packer: Packer | None) -> tuple[int, int]:
        """The width and the positions that the blocks will get. The rest of the step follows them."""
        try:
            if packer is not None and self.padder is not None:
                masked = {"attention_mask": torch.ones_like(batch["input_ids"])} | batch
                arrangement = packer.plan(masked, only_labels=True).arrangement
                return arrangement.width, arrangement.positions
        except UnsuitableError:
            pass  # the decoder's call will say why
        return 0, 0

    def check_reads(self, wait: bool) -> None:
        """`wait` allows a look at the device."""
        if self.shortcuts.packer is None or (reads := self.shortcuts.packer.reads) is None or reads.found:
            return
        was_packing = reads.cleared
        reads.check(wait)
        if reads.found and was_packing:
            self.verdicts.fall_back(
                "skip_padding",
                "the loss has begun to read the outputs of padded positions, which were not computed, so the latest "
                "steps differ from stock's. Mask those positions in the loss, or train with skip_padding=False",
            )
        elif reads.found:
            self.verdicts.fall_back("skip_padding", _READS)
        elif reads.tried and not reads.cleared:
            reason = (
                "no gradient reaches the decoder to show whether the loss reads padding (skip_padding=True insists)"
            )
            self.verdicts.fall_back("skip_padding", reason, "waits")

    @contextmanager
    def evaluating(self, given: object, full_rows: int, around: list[Foreign], pads: bool) -> Iterator[object]:
        """Spans a prediction step, and gives the batch on the device. Every position keeps its output."""
        batch, inside = on_host(given), find_foreign(self.model)
        self._agree_with_group(batch)
        padding = self.padder.padding_for(batch, inside, training=False) if self.padder and pads else None
        inputs = self.layout.to_device(given)
        with (
            self._cutting(around + inside),
            self._working_on(batch, inputs) as copies,
            Route(copies, self.verdicts, full_rows).taken(self.padder, padding),
        ):
            yield inputs


def on_host(given: object) -> Batch:
    """Where it already is, unless accelerate dispatches batches."""
    return send_to_device(dict(given), "cpu") if isinstance(given, Mapping) else {}


def _other_inputs(batch: Batch, allowed: Collection[str]) -> str:
    shape = getattr(batch.get("input_ids"), "shape", ())
    plain = {key for key in (*_TOKENS, "labels") if getattr(batch.get(key), "shape", 0) == shape}
    odd = [key for key in batch if key not in plain and key not in allowed]
    return ", ".join(odd) or ("" if len(shape) == 2 and "labels" in batch else "or they lack tokens or labels")
