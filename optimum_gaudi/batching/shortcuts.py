"""Decides at start-up which shortcuts the model allows."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import cast

import torch
from torch import nn
from transformers import PreTrainedModel

from ..context.cut_call import Cutter
from ..context.group import Group
from ..context.proof import prove_cutting
from ..forwards import temporary_forward
from ..layouts.base import Layout
from ..structure import find_decoder, pretrained_model
from .buckets import Batch, Buckets
from .chunked_loss import LogitRule
from .known import Code, Foreign, class_name, find_foreign
from .limits import Limits
from .packed_call import Packer
from .packing import Planner
from .padded_call import Padder
from .probe import Probe, UnprovenError, on_all_ranks, require
from .proofs import PackingRules, prove_head, prove_packing, prove_sharing, prove_sum
from .verdicts import Verdicts


class Shortcuts:
    def __init__(
        self, model: nn.Module, root: nn.Module, layout: Layout, verdicts: Verdicts, disabled_reason: str | None
    ) -> None:
        """`disabled_reason` is a reason, outside the model, for which batches must stay as they are."""
        self.model, self.layout, self.device, self.disabled_reason = model, layout, layout.device, disabled_reason
        self.inner, self.limits, settings = pretrained_model(model), Limits.of(model), verdicts.settings
        self.decoder = find_decoder(self.inner) if self.inner is not None else None
        self.probe = Probe(model, root, layout, settings.mixed_precision != "no")
        self.verdicts = verdicts
        self.packer: Packer | None = None
        self.head: tuple[PreTrainedModel, nn.Linear, LogitRule] | None = None  # if its logits serve stock's loss alone
        self._wants_chunks = False
        self.cutter = self._prove_cutting(layout.context) if layout.context else None

        self.padder: Padder | None = None
        asked = settings.shape_buckets
        wanted = self.device.compiles_per_shape if asked is None else asked
        if wanted and disabled_reason:
            self.verdicts.refuse("shape_buckets", disabled_reason)
        elif wanted:
            buckets = Buckets(asked if isinstance(asked, list) else (), self.limits.longest)
            self.padder = Padder(model, buckets, self.limits, layout, self.probe, self.verdicts)

    def _prove_cutting(self, group: Group) -> Cutter | None:
        try:
            return prove_cutting(self.probe, self.decoder, group, self.verdicts)
        except UnprovenError as reason:
            if not self.verdicts.second_model:
                kind = type(self.inner or self.model).__name__
                raise ValueError(
                    f"context_parallel_size={group.size} cannot be used with this {kind}: {reason}. "
                    "Drop the option; activation_checkpointing and fsdp also make room for longer rows."
                ) from None
            self.verdicts.fall_back("context_parallel_size", str(reason))
            return None

    @property
    def planner(self) -> Planner:
        config = self.decoder.config.get_text_config() if self.decoder else None
        attention_width = 4 * getattr(config, "hidden_size", 1024)
        buckets = self.padder.buckets if self.padder else None
        return Planner(self.limits.window, attention_width, buckets, self.layout.row_multiple)

    def sort(self, foreign: list[Foreign]) -> Code:
        return Code.of(foreign, self.decoder, self.verdicts.insists("shape_buckets"))

    def prove_for_training(self, around: list[Foreign], chunks_itself: bool = False) -> None:
        """`around` is the trainer's foreign code. `chunks_itself` says that its library has a head without logits."""
        settings, inner, decoder = self.verdicts.settings, self.inner, self.decoder
        second = self.verdicts.second_model
        is_language_model = inner is not None and decoder is not None and inner.can_generate()
        for option, applies in (("skip_padding", decoder is not None), ("chunked_loss", is_language_model)):
            if not applies and self.verdicts.insists(option):
                self.verdicts.refuse(option, "the model is not a causal language model of transformers")
        if inner is None or decoder is None:
            return
        foreign = around + find_foreign(self.model)
        code = self.sort(foreign)
        if settings.skip_padding is not False:
            try:
                self.packer = self._prove_packing(inner, decoder, foreign, code)
            except UnprovenError as reason:
                self.verdicts.refuse("skip_padding", str(reason))
        self._wants_chunks = is_language_model and settings.chunked_loss is not False and not (chunks_itself or second)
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
        chunks = self.may_chunk(code) or (chunks_itself and settings.chunked_loss is not False)
        used = {"shape_buckets": padded, "skip_padding": self.packer, "chunked_loss": chunks}
        if any(used.values()) and not second:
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
        training = self.model.training or not self.verdicts.second_model
        with self.probe.running(training, silenced=set(foreign) - set(code.in_blocks)):
            rules = prove_packing(self.probe, decoder, other_dropout)
            own_loss = any(found.module is None and not found.is_hook for found in foreign)
            may_share = own_loss and not code.in_blocks and self.cutter is None
            shares = on_all_ranks(may_share) and self._prove_sharing(decoder, rules)
        return Packer(
            self.model,
            decoder,
            rules,
            self.limits,
            self.planner,
            self.layout,
            self.verdicts,
            pools=not inner.can_generate() and inner is not decoder,
            other_dropout_is_fine=other_dropout,
            checked=set(map(type, decoder.modules())),
            shares=shares,
            is_cut=self.cutter is not None and self.cutter.decoder is decoder,
        )

    def _prove_sharing(self, decoder: PreTrainedModel, rules: PackingRules) -> bool:
        try:
            prove_sharing(self.probe, decoder, rules)
        except UnprovenError as reason:
            self.verdicts.say(f"Rows that begin with the same prompt each compute it, since {reason}.")
            return False
        return True

    def _prove_head(
        self, inner: PreTrainedModel, decoder: nn.Module, foreign: list[Foreign], code: Code
    ) -> tuple[PreTrainedModel, nn.Linear, LogitRule] | None:
        require(not self.disabled_reason, str(self.disabled_reason))
        replaced = self.device.settings.use_hpu_graphs_for_training or self.verdicts.settings.use_liger_kernel
        require(not replaced, "HPU graphs for training and Liger kernels run the head themselves")
        if not on_all_ranks(all(found.masks_padding for found in self._logit_readers(code))):
            return None  # it would be of no use, and would show them made-up logits
        with self.probe.running(True, silenced=foreign), ExitStack() as stack:
            if packer := self.packer:  # its probe has run the decoder on the same rows
                stack.enter_context(temporary_forward(decoder, lambda *_, **__: packer.rules.sample_output))
            self.probe.train(False, decoder)  # foreign code in it may count its training passes
            head, rule, given = prove_head(self.probe, inner)
        if packer:
            hidden = cast(Sequence[torch.Tensor], packer.rules.sample_output)[0]
            packer.feeds_head = torch.equal(*(t.as_subclass(torch.Tensor).float().cpu() for t in (given, hidden)))
        return inner, head, rule

    def prove_sum(self, silenced: list[Foreign]) -> bool:
        """Of the model's own loss. Returns whether a training pass draws random numbers."""
        inner, decoder, probe, packer = self.inner, self.decoder, self.probe, self.packer
        assert inner is not None and decoder is not None, "only a causal language model is asked"
        draws = bool(packer and packer.rules.draws)
        site = self.model if class_name(type(self.model)).startswith("peft.") else inner  # AdaLoRA adds to the loss

        def run(batch: Batch, count: torch.Tensor) -> dict[str, torch.Tensor]:
            outputs = probe.run(site, batch | {"num_items_in_batch": count, "use_cache": False, "return_dict": True})
            require(not probe.changed_buffers, "the model keeps statistics of its batches")
            return outputs

        def loss_of(batch: Batch, count: torch.Tensor) -> torch.Tensor:
            nonlocal draws
            outputs = run(batch, count)
            if inner.training and not on_all_ranks(not probe.drew_random_numbers):
                draws = True
                probe.train(False)
                outputs = run(batch, count)
            require(".loss" in outputs, "the model returns no loss")
            return outputs[".loss"]

        with probe.running(True, silenced), ExitStack() as stack:
            if packer:  # its probe has shown that the rows leave each other alone
                stack.enter_context(temporary_forward(decoder, lambda *_, **__: packer.rules.sample_output))
            prove_sum(inner, loss_of, 1e-4, parts=packer is None)
        return draws

    def _logit_readers(self, code: Code) -> list[Foreign]:
        """Whoever insists vouches for the model's own class, and the probe checks that it only hands its logits on."""
        vouched = class_name(type(self.inner)) if self.verdicts.insists("chunked_loss") else None
        return [found for found in code.readers if found.origin != vouched]

    def may_chunk(self, code: Code) -> bool:
        readers = self._logit_readers(code)
        if readers and self._wants_chunks:
            self.verdicts.fall_back("chunked_loss", f"{readers[0].description}, which can read the logits")
        return self._wants_chunks and self.head is not None and not readers
