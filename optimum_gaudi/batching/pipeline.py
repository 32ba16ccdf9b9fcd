"""Decides, for each batch, which shortcuts the code that runs allows, and puts them in place."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from accelerate.utils import send_to_device
from torch import nn
from transformers import PreTrainedModel

from ..layouts.base import Layout
from ..settings import BatchSettings
from ..structure import find_decoder, pretrained_model
from .buckets import Batch, Buckets, Padding
from .calls import HostCopies, UnsuitableError
from .chunked_loss import LogitRule, chunked_loss, labelled_positions
from .known import Code, Foreign, class_name, find_foreign
from .limits import Limits
from .packed_call import Packer
from .packing import Planner
from .padded_call import Padder
from .probe import Probe, UnprovenError, on_all_ranks, require
from .proofs import HIDDEN, prove_head, prove_packing
from .reads import PaddingReads
from .route import Route
from .verdicts import Verdicts

_TOKENS = frozenset({"input_ids", "attention_mask"})


class BatchPipeline:
    def __init__(
        self, model: nn.Module, root: nn.Module, layout: Layout, settings: BatchSettings, disabled_reason: str | None
    ) -> None:
        """`disabled_reason` is a reason, outside the model, for which batches must stay as they are."""
        self.model, self.layout, self.device, self.disabled_reason = model, layout, layout.device, disabled_reason
        self.inner, self.limits = pretrained_model(model), Limits.of(model)
        self.decoder = find_decoder(self.inner) if self.inner is not None else None
        self.probe = Probe(model, root, layout, settings.mixed_precision != "no")
        self.verdicts = Verdicts(settings)
        self.packer: Packer | None = None
        self.head: tuple[PreTrainedModel, nn.Linear, LogitRule] | None = None  # if its logits serve stock's loss alone
        self.shape: object = None  # what the blocks got last
        self.cleared_earlier: object = None  # what `cleared_code` gave in the run that this one resumes
        self._wants_chunks = False
        self._readers: list[Foreign] | None = None  # those for which the packer's `reads` holds

        self.padder: Padder | None = None
        asked = settings.shape_buckets
        wanted = self.device.compiles_per_shape if asked is None else asked
        if wanted and disabled_reason:
            self.verdicts.refuse("shape_buckets", disabled_reason)
        elif wanted:
            buckets = Buckets(asked if isinstance(asked, list) else (), self.limits.longest)
            self.padder = Padder(model, buckets, self.limits, layout, self.probe, self.verdicts)

    def _sort(self, foreign: list[Foreign]) -> Code:
        return Code.of(foreign, self.decoder, self.verdicts.insists("shape_buckets"))

    # Start-up

    def prove_for_training(self, around: list[Foreign]) -> None:
        """`around` is the trainer's foreign code."""
        settings, inner, decoder = self.verdicts.settings, self.inner, self.decoder
        is_language_model = inner is not None and decoder is not None and inner.can_generate()
        for option, applies in (("skip_padding", decoder is not None), ("chunked_loss", is_language_model)):
            if not applies and self.verdicts.insists(option):
                self.verdicts.refuse(option, "the model is not a causal language model of transformers")
        if inner is None or decoder is None:
            return
        foreign = around + find_foreign(self.model)
        code = self._sort(foreign)
        if settings.skip_padding is not False:
            try:
                self.packer = self._prove_packing(inner, decoder, foreign, code)
            except UnprovenError as reason:
                self.verdicts.refuse("skip_padding", str(reason))
        self._wants_chunks = is_language_model and settings.chunked_loss is not False
        if self._wants_chunks and around and settings.chunked_loss:
            self.verdicts.refuse("chunked_loss", f"{around[0].description}, which can read the logits")
        if self._wants_chunks or (is_language_model and self.packer):
            try:
                self.head = self._prove_head(inner, decoder, foreign, code)
            except UnprovenError as reason:
                if self._wants_chunks:
                    self._wants_chunks = False
                    self.verdicts.refuse("chunked_loss", str(reason))
        padded = self.padder and (not code.in_blocks or self.verdicts.insists("shape_buckets"))
        used = {"shape_buckets": padded, "skip_padding": self.packer, "chunked_loss": self._may_chunk(code)}
        if any(used.values()):
            self.verdicts.say(f"Less work for the same loss: {', '.join(filter(used.get, used))}.")

    def _prove_packing(
        self, inner: PreTrainedModel, decoder: PreTrainedModel, foreign: list[Foreign], code: Code
    ) -> Packer | None:
        require(not self.disabled_reason, str(self.disabled_reason))
        if self.device.settings.use_hpu_graphs_for_training:
            self.verdicts.fall_back("skip_padding", "an HPU graph would replay the packing of its first batch")
            return None
        if not on_all_ranks(self.verdicts.allows("skip_padding", code.in_blocks)):
            return None
        other_dropout = self.verdicts.insists("skip_padding") or self.padder is not None  # buckets change it anyway
        with self.probe.running(True, silenced=set(foreign) - set(code.in_blocks)):
            rules = prove_packing(self.probe, decoder, other_dropout)
        attention_width = 4 * getattr(decoder.config.get_text_config(), "hidden_size", 1024)
        buckets = self.padder.buckets if self.padder else None
        return Packer(
            self.model,
            decoder,
            rules,
            self.limits,
            Planner(self.limits.window, attention_width, buckets, self.layout.row_multiple),
            self.layout,
            self.verdicts,
            pools=not inner.can_generate() and inner is not decoder,
            other_dropout_is_fine=other_dropout,
            checked=set(map(type, decoder.modules())),
        )

    def _prove_head(
        self, inner: PreTrainedModel, decoder: nn.Module, foreign: list[Foreign], code: Code
    ) -> tuple[PreTrainedModel, nn.Linear, LogitRule] | None:
        require(not self.disabled_reason, str(self.disabled_reason))
        replaced = self.device.settings.use_hpu_graphs_for_training or self.verdicts.settings.use_liger_kernel
        require(not replaced, "HPU graphs for training and Liger kernels run the head themselves")
        if not on_all_ranks(all(found.masks_padding for found in self._logit_readers(code))):
            return None  # it would be of no use, and would show them made-up logits
        with self.probe.running(True, silenced=foreign):
            self.probe.train(False, decoder)  # foreign code in it may count its training passes
            return inner, *prove_head(self.probe, inner)

    def _logit_readers(self, code: Code) -> list[Foreign]:
        """Whoever insists vouches for the model's own class, and the probe checks that it only hands its logits on."""
        vouched = class_name(type(self.inner)) if self.verdicts.insists("chunked_loss") else None
        return [found for found in code.readers if found.origin != vouched]

    def _may_chunk(self, code: Code) -> bool:
        readers = self._logit_readers(code)
        if readers and self._wants_chunks:
            self.verdicts.fall_back("chunked_loss", f"{readers[0].description}, which can read the logits")
        return self._wants_chunks and self.head is not None and not readers

    # Each batch

    def begin_loop(self, settings: BatchSettings) -> None:
        self.verdicts.settings = settings
        if self.padder:
            self.padder.first_of_loop = True

    @contextmanager
    def training(self, given: object, full_rows: int, around: list[Foreign]) -> Iterator[object]:
        """Spans a micro-batch's forward and backward pass, and gives the batch on the device."""
        batch, foreign = _on_host(given), around + find_foreign(self.model)
        code = self._sort(foreign)
        chunks = self._may_chunk(code)
        if chunks and (odd := _other_inputs(batch)):
            self.verdicts.refuse("chunked_loss", f"batches hold other inputs than tokens, mask and labels ({odd})")
            chunks = False
        packer = self._packer_for(code)
        unseen = (chunks or not code.readers) and not any(found.is_neftune for found in foreign)
        padding = self._padding_for(batch, foreign, code, chunks, unseen)
        width, capacity = self._planned_size(batch, packer if chunks else None)
        with ExitStack() as stack:
            if unseen and self.device.may_ignore_padding(batch):
                stack.enter_context(self.device.without_padding())
            # Where nobody sees the batch, it is padded itself. Then the head and the loss have few shapes too.
            if unseen and self.padder and padding and padding.site is self.model:
                given = batch = self.padder.pad(batch, padding, batch.get("attention_mask"), full_rows, width)[0]
                padding = None
            if chunks and self.head:
                capacity = (capacity or batch["labels"].numel()) if self.padder else 0
                chosen = self.device.to_device(labelled_positions(batch["labels"], capacity))
                stack.enter_context(chunked_loss(*self.head, *chosen))
            inputs = self.layout.to_device(given)
            route = Route(HostCopies(batch, inputs), self.verdicts, full_rows, packer, only_labels=chunks)
            stack.enter_context(route.taken(self.padder, padding))
            yield inputs
        self.shape = route.shape
        self.check_reads(wait=bool(packer and packer.reads and not packer.reads.confirmed))

    def _packer_for(self, code: Code) -> Packer | None:
        if (packer := self.packer) is None:
            return None
        if code.readers != self._readers:
            self._readers, kind = code.readers, getattr(self.inner, "loss_type", None)
            known_head = self.head is not None or (packer.pools and kind == "ForSequenceClassification")
            known = known_head and all(found.masks_padding for found in code.readers)
            cleared = known or self.verdicts.insists("skip_padding") or self.cleared_earlier == self._origins()
            packer.reads = None if known and not code.readers else PaddingReads(cleared)
        return None if packer.reads and packer.reads.found else packer

    def _origins(self) -> list[str]:
        return [found.origin for found in self._readers or ()]

    def cleared_code(self) -> list[str] | None:
        """The foreign code that was seen to read no padding. With it, a resumed run packs as the first would have."""
        reads = self.packer and self.packer.reads
        return self._origins() if reads and reads.cleared else None

    def _padding_for(
        self, batch: Batch, foreign: list[Foreign], code: Code, chunks: bool, unseen: bool
    ) -> Padding | None:
        if self.padder is None:
            return None
        # A decoder whose examples can share a row ignores later positions and other rows too.
        implied = self.packer is not None and (chunks or not unseen)
        proven = self.padder.padding_for(batch, foreign, training=True, needs_proof=not implied)
        if self.packer is None or not implied:
            return proven
        after_left = self.packer.rules.keeps_padding
        if unseen and not code.on_embedding and self.verdicts.allows("shape_buckets", code.in_blocks):
            return Padding(self.model, _TOKENS | {"labels"}, True, True, after_left, {})
        return Padding(self.packer.decoder, _TOKENS, False, True, after_left, {HIDDEN: (0, 1)})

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
        if self.packer is None or (reads := self.packer.reads) is None or reads.found:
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
            self.verdicts.fall_back("skip_padding", "the loss reads the outputs of padded positions")

    @contextmanager
    def evaluating(self, given: object, full_rows: int) -> Iterator[object]:
        """Spans a prediction step, and gives the batch on the device. Every position keeps its output."""
        batch = _on_host(given)
        padding = self.padder.padding_for(batch, find_foreign(self.model), training=False) if self.padder else None
        inputs = self.layout.to_device(given)
        with Route(HostCopies(batch, inputs), self.verdicts, full_rows).taken(self.padder, padding):
            yield inputs


def _on_host(given: object) -> Batch:
    """Where it already is, unless accelerate dispatches batches."""
    return send_to_device(dict(given), "cpu") if isinstance(given, Mapping) else {}


def _other_inputs(batch: Batch) -> str:
    shape = getattr(batch.get("input_ids"), "shape", ())
    odd = [
        key for key, value in batch.items() if key not in {*_TOKENS, "labels"} or getattr(value, "shape", 0) != shape
    ]
    return ", ".join(odd) or ("" if len(shape) == 2 and "labels" in batch else "or they lack tokens or labels")
