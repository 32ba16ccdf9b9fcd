"""Pads a call to a bucket below the user's code, and finds the module at which that can be done."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from .. import ranks
from ..internals.modules import BatchNorm
from ..layouts.base import Layout
from ..structure import find_decoder, pretrained_model
from ..tensors import round_up
from .buckets import Batch, Buckets, Extent, Padding, extent_of, pad
from .calls import Call, HostCopies, UnsuitableError, parameter_names, setting, tensors_of
from .known import Foreign, find_foreign, within
from .limits import Limits
from .probe import Probe, UnprovenError
from .proofs import pad_token, prove_padding, sample
from .verdicts import Verdicts

_OUTPUT_FLAGS = ("output_hidden_states", "output_attentions", "output_router_logits", "use_cache", "return_dict")


class PaddedCall(NamedTuple):
    call: Call
    old: Extent
    new: Extent
    was_full: bool  # whether the only padding is ours


@dataclass
class Padder:
    model: nn.Module
    buckets: Buckets
    limits: Limits
    layout: Layout
    probe: Probe
    verdicts: Verdicts
    first_of_loop: bool = True
    _proven: dict[tuple[nn.Module | None, str], Padding | None] = field(default_factory=dict)

    def _site(self, foreign: list[Foreign]) -> nn.Module | None:
        """The outermost model in whose `forward` no foreign code runs."""
        foreign = [code for code in foreign if not code.is_neftune]  # `prepare` sees to that
        inner = pretrained_model(self.model)
        models = [self.model] if inner is None else [self.model, inner, find_decoder(inner) or inner.base_model]
        if known := [site for site in models if not within(foreign, site)]:
            return known[0]
        own = {code.module for code in foreign if not code.is_hook}
        site = next((site for site in models if site not in own), self.model)
        return site if self.verdicts.allows("shape_buckets", within(foreign, site)) else None

    def padding_for(
        self, batch: Batch, foreign: list[Foreign], training: bool, needs_proof: bool = True
    ) -> Padding | None:
        """Probes a new kind of batch first. Every rank must call this for a loop's first batch."""
        site = self._site(foreign) if needs_proof else None
        inner = pretrained_model(site) if site is not None else None
        if inner is not None and inner.main_input_name == "input_ids" and "input_ids" not in batch:
            batch = sample(inner)
        elif inner is not None and set(foreign) - set(within(foreign, site or inner)):
            taken = {"attention_mask", *parameter_names(type(inner).forward)}  # the code around it may keep the rest
            batch = {key: value for key, value in batch.items() if key in taken}
        extent = self._extent(batch)
        flags = [flag for flag in _OUTPUT_FLAGS if inner is not None and setting(inner, {}, flag)]
        flags += [f"{key}={value}" for key, value in batch.items() if isinstance(value, bool)]
        kind = ",".join([type(site).__name__, *sorted(batch), *flags])
        kinds = [kind, f"{kind}, one row"] if extent and extent.rows == 1 else [kind]  # two rows prove one too
        unknown = None if site is None or any((site, kind) in self._proven for kind in kinds) else kinds[-1]
        if self._all_ranks_meet(unknown) and site is not None and unknown is not None:
            self._proven[site, unknown] = self._prove(site, batch, extent, foreign, training)
        elif unknown is not None:
            self.verdicts.say("shape_buckets leaves a batch as it is when the ranks did not all begin with its kind.")
        return next(filter(None, (self._proven.get((site, kind)) for kind in kinds)), None)

    def _all_ranks_meet(self, kind: str | None) -> bool:
        """A probe runs the model, so all ranks must join it. Only at a loop's first batch can they agree on that."""
        first, self.first_of_loop = self.first_of_loop, False
        if ranks.world_size() == 1:
            return True
        return first and len(set(ranks.all_gather_json("a loop's first batch", kind))) == 1

    def _prove(
        self, site: nn.Module, batch: Batch, extent: Extent | None, foreign: list[Foreign], training: bool
    ) -> Padding | None:
        try:
            if extent is None:
                raise UnprovenError("batches hold values that are not tensors with one row per example")
            inside = [code for code in within(foreign, site) if not code.is_neftune]
            with self.probe.running(training, [code for code in foreign if code not in inside]):
                found = prove_padding(self.probe, site, batch, extent, self.limits)
        except UnprovenError as reason:
            if extent is None or extent.rows > 1 or extent.source:  # else there was nothing to try
                self.verdicts.refuse("shape_buckets", str(reason))
            return None
        if extent.source and not found.lengths:
            self.verdicts.refuse("shape_buckets", "longer rows change this model's results", "adds only rows")
        return found

    def _extent(self, batch: Batch) -> Extent | None:
        inner = pretrained_model(self.model)
        return extent_of(batch, inner is not None and inner.config.is_encoder_decoder)

    def pad(
        self, batch: Batch, padding: Padding, mask: torch.Tensor | None, full_rows: int, least_width: int = 0
    ) -> tuple[Batch, Extent, Extent]:
        """The padded batch, and its extent before and after. `mask` is its attention mask on the host, if known."""
        if (old := self._extent(batch)) is None:
            raise UnsuitableError("it holds values that are not tensors with one row per example")
        sizes = (max(old.source, least_width) if old.source else 0, old.target)
        source, target = (self.buckets.length(size) if size and padding.lengths else size for size in sizes)
        masked = source > old.source and "attention_mask" in batch
        if masked and not padding.after_left_padding and (mask is None or not mask[:, 0].all()):
            reason = "it may be padded on the left, where this model's outputs depend on the length"
            self.verdicts.say(f"shape_buckets keeps a batch's length when {reason}.")
            source = old.source
        stateful = any(isinstance(module, BatchNorm) and module.training for module in padding.site.modules())
        fills = padding.rows and full_rows and not stateful
        new = Extent(
            round_up(max(old.rows, full_rows), self.layout.row_multiple) if fills else old.rows, source, target
        )
        return pad(batch, old, new, pad_token(pretrained_model(self.model))), old, new

    @torch.compiler.disable
    def prepare(self, call: Call, padding: Padding, copies: HostCopies, full_rows: int) -> PaddedCall | None:
        """Raises UnsuitableError if this call must stay as it is. None if its code does not allow padding."""
        tensors, inner = tensors_of(call, padding.inputs | {"attention_mask"}), pretrained_model(padding.site)
        if inner is not None and setting(inner, call, "use_cache") and _keeps_cache(inner):
            raise UnsuitableError("the model's config has use_cache=True (pass use_cache=False if you can)")
        if ".0" in padding.outputs and (call.get("return_dict") or tensors.keys() != padding.inputs):
            raise UnsuitableError("the model's outputs have no names, and it is not called as it was checked")
        # Asked at each call, as a loss or an adapter may attach hooks for the length of one.
        foreign = within(find_foreign(self.model), padding.site)
        if padding.site.training and any(code.is_neftune for code in foreign):
            raise UnsuitableError("it is not packed, as NEFTune's noise depends on its width")
        if not self.verdicts.allows("shape_buckets", [code for code in foreign if not code.is_neftune]):
            return None
        given = tensors.get("attention_mask")
        mask = None if given is None else copies.read(given)
        whole_batch = any(copies.name_of(tensor) for tensor in tensors.values())  # a part of it needs no more rows
        padded, old, new = self.pad(tensors, padding, mask, full_rows if whole_batch else 0)
        padded = self.layout.to_device(padded)
        self._end_graph()
        return PaddedCall(call | padded, old, new, was_full=given is None or (mask is not None and bool(mask.all())))

    @torch.compiler.disable
    def trim(self, outputs: object, padding: Padding, padded: PaddedCall) -> object:
        self._end_graph()
        return padding.trim(outputs, padded.old, padded.new)

    def _end_graph(self) -> None:
        """Keeps the caller's shapes out of a lazy device's graph of the model, if no backward pass follows."""
        if not torch.is_grad_enabled():
            self.layout.device.mark_step()


def _keeps_cache(model: PreTrainedModel) -> bool:
    """An encoder's config has `use_cache` too, to no effect."""
    return model.config.is_encoder_decoder or getattr(model.config, "is_decoder", True)
