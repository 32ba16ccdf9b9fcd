"""Packs a batch inside the decoder's call. Whatever calls the decoder gets outputs in the shape of its own batch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, cast

import torch
from torch import nn
from transformers import PreTrainedModel

from ..context.masks import Visibility
from ..forwards import Forward
from ..layouts.base import Layout
from ..tensors import compute_dtype
from .block_mask import with_blocks
from .buckets import IGNORED, Batch, map_outputs
from .calls import Call, HostCopies, UnsuitableError, setting, tensors_of
from .chunked_loss import predicted
from .known import Code, find_foreign
from .limits import Limits
from .packing import Arrangement, Packing, Planner, find_examples
from .prefixes import join_prefixes
from .proofs import OTHER_DROPOUT, PackingRules, packed_mask
from .reads import PaddingReads
from .verdicts import Verdicts

_INPUTS = ("input_ids", "inputs_embeds", "attention_mask")
_FLAGS = ("output_hidden_states", "return_dict", "labels", "shift_labels")  # some heads pass their labels on


class Plan(NamedTuple):
    arrangement: Arrangement
    real: torch.Tensor  # the attention mask, on the host
    keeps_padding: bool  # whether some example has padded positions
    embeds_first: bool = False  # whether the embedding and its hooks get the caller's own tokens


@dataclass
class Packer:
    model: nn.Module
    decoder: PreTrainedModel
    rules: PackingRules
    limits: Limits
    planner: Planner
    layout: Layout
    verdicts: Verdicts
    pools: bool  # whether the model's head reads each row's last token
    other_dropout_is_fine: bool
    checked: set[type]  # the kinds of module that the probe saw
    shares: bool = False  # whether rows that begin alike may have those positions computed once
    feeds_head: bool = False  # whether the decoder's output goes to the head unchanged
    is_cut: bool = False  # whether context parallelism takes the packed call, for which it needs no square mask
    reads: PaddingReads | None = None  # None while the loss is known to read no padding

    def plan(self, batch: Batch, only_labels: bool, tokens: torch.Tensor | None = None) -> Plan:
        """For a batch on the host. `only_labels` says that nothing but the loss on its labels reads the outputs.

        Given its `tokens`, rows may share what they begin with.
        """
        real = batch["attention_mask"].bool()
        if real.shape[1] > self.limits.longest:
            raise UnsuitableError(f"it is wider than {self.limits.longest}, beyond which this model computes otherwise")
        examples = find_examples(self._needed(batch, real, only_labels))
        padded = any(not real[row, start : start + length].all() for row, start, length, *_ in examples)
        if padded and not self.rules.keeps_padding:
            raise UnsuitableError(
                "padding has labels or predicts one (set those labels to -100), or lies between tokens"
            )
        moved = any(example.start for example in examples)
        if moved and not (self.rules.after_left_padding and real.shape[1] <= self.limits.window):
            raise UnsuitableError("this model gives other results after left padding")
        if padded and real.shape[1] > self.limits.window:
            raise UnsuitableError(f"padding is read, and rows are wider than the window of {self.limits.window}")
        options = [self.planner.arrange(examples, len(real), padded)]
        if tokens is not None and not padded and real.shape[1] <= self.limits.window:
            groups = join_prefixes(examples, tokens, self.planner)
            # Below that, sharing is not worth a mask, or further shapes.
            if sum(group.size for group in groups) <= 0.9 * sum(example.length for example in examples):
                options.append(self.planner.arrange(groups, len(real), masked=True))
        return Plan(min(options, key=self.planner.cost), real, padded)

    def _needed(self, batch: Batch, real: torch.Tensor, only_labels: bool) -> torch.Tensor:
        needed = real.clone()
        labels = batch.get("shift_labels", batch.get("labels"))
        if labels is not None and labels.shape == real.shape:
            labelled = labels != IGNORED
            predicting = nn.functional.pad(labelled[:, 1:], (0, 1))
            if only_labels:  # what comes after a row's last label cannot reach the loss
                return (needed & (labelled.flip(1).cumsum(1).flip(1) > 0)) | predicting
            needed |= labelled | predicting
        if self.pools:
            padding = getattr(self.decoder.config.get_text_config(), "pad_token_id", None)
            tokens = batch["input_ids"] != padding if padding is not None and "input_ids" in batch else real | True
            needed[range(len(real)), (tokens * torch.arange(real.shape[1])).argmax(1)] = True
        return needed

    def check_modules(self, about_to_train: bool = False) -> bool:
        """Raises UnsuitableError if they have changed since the probe. Returns whether one drops out."""
        drops_out = False
        for module in self.decoder.modules():
            if type(module) not in self.checked and not self.verdicts.insists("skip_padding"):
                raise UnsuitableError(f"the model has gained a {type(module).__name__} since training began")
            drops_out |= isinstance(module, nn.Dropout) and module.p > 0 and (module.training or about_to_train)
        if drops_out and not self.other_dropout_is_fine:
            raise UnsuitableError(OTHER_DROPOUT)
        return drops_out

    def lengths(self, batch: Batch, only_labels: bool) -> list[int]:
        """The positions that each row takes. Raises UnsuitableError unless the rows can be packed with any others."""
        real = batch["attention_mask"].bool()
        plan, lengths = self.plan(batch, only_labels), [0] * len(real)
        # Padding that is not on the right is read within a window, which another batch's rows might exceed.
        windowed = self.limits.window < self.limits.longest and (plan.keeps_padding or not real[:, 0].all())
        if windowed or self.planner.width_for(real.shape[1]) > self.limits.window:
            raise UnsuitableError(f"rows may be wider than the window of {self.limits.window}")
        for example in chain(*plan.arrangement.rows):
            lengths[example.row] = example.length
        return lengths

    @torch.compiler.disable
    def prepare(self, call: Call, copies: HostCopies, only_labels: bool) -> Plan | None:
        """Raises UnsuitableError if this call must stay as it is. None if its code does not allow packing."""
        # Asked at each call, as a loss or an adapter may attach hooks for the length of one.
        code = Code.of(find_foreign(self.model), self.decoder, self.verdicts.insists("shape_buckets"))
        if not self.verdicts.allows("skip_padding", code.in_blocks):
            return None
        drops_out = self.check_modules()
        shares = self.shares and not (only_labels or drops_out or code.on_embedding or code.in_blocks)
        tensors = tensors_of(call | {"use_cache": None} if only_labels else call, _INPUTS, _FLAGS)
        for flag in ("output_attentions", "output_router_logits", *(() if only_labels else ("use_cache",))):
            if setting(self.decoder, call, flag):
                raise UnsuitableError(f"the model's config has {flag}=True (pass {flag}=False if you can)")
        tokens, mask = tensors.get("input_ids", tensors.get("inputs_embeds")), tensors.get("attention_mask")
        if tokens is None or (mask is not None and mask.shape != tokens.shape[:2]):
            raise UnsuitableError("its attention mask does not have the shape of its tokens")
        batch = {"attention_mask": torch.ones(tokens.shape[:2])}
        for name in tensors.keys() & {"attention_mask", *(["input_ids"] if self.pools else [])}:
            if (on_host := copies.read(tensors[name])) is None:
                raise UnsuitableError(
                    f"its {name} was made or changed on the device, where a look would stall the step"
                )
            batch[name] = on_host
        batch |= {key: value for key, value in copies.batch.items() if key in ("labels", "shift_labels")}
        plan = self.plan(batch, only_labels, copies.read(tokens) if shares and "input_ids" in tensors else None)
        return plan._replace(embeds_first=bool(code.on_embedding) and "input_ids" in tensors)

    def run(self, forward: Forward, call: Call, plan: Plan, unpack: bool = True) -> object:
        packing, packed = self._packed(call, plan)
        with ExitStack() as stack:
            if plan.embeds_first:
                stack.enter_context(self._embedding_first(cast(torch.Tensor, call["input_ids"]), packing))
            if not plan.arrangement.masked:
                stack.enter_context(self.layout.device.without_padding())
            outputs = forward(**call | packed)
        return self._unpacked(outputs, packing) if unpack else outputs

    @torch.compiler.disable
    def targets(self, plan: Plan, labels: torch.Tensor) -> torch.Tensor:
        """On the host: the label that each packed position predicts."""
        packing = Packing.of(plan.arrangement, plan.real, plan.real.long())
        return predicted(labels).flatten()[packing.source].masked_fill(packing.segments < 0, IGNORED)

    @torch.compiler.disable
    def _packed(self, call: Call, plan: Plan) -> tuple[Packing, Call]:
        device = self.layout.device
        on_host = Packing.of(plan.arrangement, plan.real, self.rules.position_ids(plan.real))
        packing = self.layout.to_device(on_host)
        packed: Call = {"position_ids": packing.position_ids, "use_cache": False}
        for name in ("input_ids", "inputs_embeds"):
            if isinstance(tokens := call.get(name), torch.Tensor):
                packed[name] = packing.pack(tokens)
        if not plan.arrangement.masked:
            return packing, packed | {"attention_mask": torch.ones_like(packing.source)}
        if self.is_cut:
            return packing, packed | {"attention_mask": Visibility.of(on_host.attended, on_host.segments)}
        dtype = compute_dtype(packing.source, self.decoder.dtype)
        mask = packed_mask(packing.allowed(), dtype, self.decoder, device)
        if device.takes_any_shape and not (self.planner.buckets or plan.keeps_padding):
            mask = with_blocks(mask, plan.arrangement.lengths(), not plan.arrangement.shares)
        return packing, packed | {"attention_mask": mask}

    @contextmanager
    def _embedding_first(self, input_ids: torch.Tensor, packing: Packing) -> Iterator[None]:
        embedding = self.decoder.get_input_embeddings()
        with (
            embedding.register_forward_pre_hook(lambda _, given: (input_ids, *given[1:]), prepend=True),
            embedding.register_forward_hook(lambda _, given, output: packing.pack(output)),
        ):
            yield

    @torch.compiler.disable
    def _unpacked(self, outputs: object, packing: Packing) -> object:
        def unpack(name: str, hidden: torch.Tensor) -> torch.Tensor:
            if hidden.shape[:2] != packing.source.shape:
                raise RuntimeError(f"The decoder's output {name[1:]} cannot be unpacked. Set skip_padding=False.")
            hidden = packing.unpack(hidden)
            return self.reads.watch(hidden, packing.skipped) if self.reads else hidden

        return map_outputs(outputs, unpack)

    @torch.compiler.disable
    def watch(self, outputs: object, plan: Plan) -> object:
        """For a call that was not packed: learn whether its loss reads what `plan` would have skipped."""
        reads = cast(PaddingReads, self.reads)
        skipped = Packing.of(plan.arrangement, plan.real, plan.real.long()).skipped
        on_device = self.layout.to_device(skipped)
        return map_outputs(outputs, lambda _, hidden: reads.watch(hidden, on_device)) if skipped.any() else outputs
