"""Decides which shortcuts a run gets, and applies them to each batch."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from accelerate.utils import recursively_apply, send_to_device
from torch import nn
from transformers import PreTrainedModel

from .. import ranks
from ..internals import BatchNorm, attention_name
from ..layouts.base import Layout
from ..messages import warn_rank_zero
from ..settings import BatchSettings
from ..structure import pretrained_model
from ..tensors import round_up
from .buckets import Batch, Buckets, Extent, extent_of, pad
from .chunked_loss import LogitRule, chunked_loss, labelled_positions
from .packing import UnpackableError, bucketed, find_examples, pack, tightest, with_mask
from .probe import Probe, UnprovenError
from .proofs import Padding, Shapes, length_limit, prove_chunked_loss, prove_packing, prove_padding

_PLAIN_INPUTS = {"input_ids", "attention_mask", "labels"}
Prediction = tuple[Any, Any, Any]  # loss, outputs and labels; stock types them as tensors, but they may be nested


@dataclass
class Step:
    """A micro-batch as the model gets it, and the context in which it must run."""

    inputs: object
    context: AbstractContextManager[None] = field(default_factory=nullcontext)


class BatchPipeline:
    def __init__(
        self, model: nn.Module, root: nn.Module, layout: Layout, settings: BatchSettings, disabled_reason: str | None
    ) -> None:
        """`disabled_reason` is a reason, outside the model, for which batches must stay as they are."""
        self.model, self.layout, self.device = model, layout, layout.device
        self.settings, self.disabled_reason = settings, disabled_reason
        self.inner = inner = pretrained_model(model)
        self.config = inner.config.get_text_config() if inner is not None else None
        additive_masks = inner is not None and "sdpa" not in attention_name(inner.config.get_text_config())
        self.probe = Probe(model, root, layout, settings, inner.dtype if inner is not None and additive_masks else None)
        self.status: dict[str, str] = {}  # for each shortcut, "on" or why it is not
        self.packs = False
        self.restart_after_left_padding: bool | None = None  # None: such batches are not packed
        self.chunking: tuple[PreTrainedModel, nn.Linear, LogitRule] | None = None
        self.max_packed_length, self._limiting_setting = length_limit(inner, packed=True)
        self._paddings: dict[str, Padding | None] = {}
        self._said: set[str] = set()
        self._first_of_loop = True

        self.buckets: Buckets | None = None
        asked = settings.shape_buckets
        wanted = self.device.compiles_per_shape if asked is None else asked
        if wanted and disabled_reason:
            self._turn_off("shape_buckets", disabled_reason)
        elif wanted:
            self.status["shape_buckets"] = "on"
            self.buckets = Buckets(asked if isinstance(asked, list) else (), length_limit(inner, packed=False)[0])

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn_rank_zero(message)

    def _turn_off(self, option: str, reason: str, outcome: str = "is off") -> None:
        """Say why an option cannot be used, or raise if the user insisted on it."""
        self.status[option] = reason
        if asked := getattr(self.settings, option):
            raise ValueError(f"{option}={asked} cannot be used: {reason}. Leave {option} unset.")
        self._say_once(f"{option} {outcome}: {reason}.")

    # Start-up

    def prove_for_training(self) -> None:
        wanted = [name for name in ("skip_padding", "chunked_loss") if getattr(self.settings, name) is not False]
        if self.inner is None or not self._is_causal_lm():
            for name in filter(partial(getattr, self.settings), wanted):
                self._turn_off(name, "the model is not a causal language model of transformers")
            return
        with self.probe.running():
            for name in wanted:
                try:
                    self._prove(name, self.inner)
                    self.status[name] = "on"
                except UnprovenError as reason:
                    self._turn_off(name, str(reason))
        if used := [name for name, verdict in self.status.items() if verdict == "on"]:
            warn_rank_zero(f"Less work for the same loss: {', '.join(used)}.")

    def _prove(self, name: str, inner: PreTrainedModel) -> None:
        if self.disabled_reason or self.settings.label_smoothing_factor:
            raise UnprovenError(self.disabled_reason or "label smoothing needs all the logits")
        if getattr(getattr(self.model, "active_peft_config", None), "is_prompt_learning", False):
            raise UnprovenError("prompt learning adds positions to every row")
        if name == "skip_padding":
            # Buckets change the shapes, and with them dropout's masks, anyway.
            insisted = bool(self.settings.skip_padding or self.buckets)
            self.restart_after_left_padding = prove_packing(self.probe, inner, insisted)
            self.packs = True
        elif self.device.settings.use_hpu_graphs_for_training or self.settings.use_liger_kernel:
            raise UnprovenError("HPU graphs for training and Liger kernels run the head themselves")
        else:
            self.chunking = (inner, *prove_chunked_loss(self.probe, inner))

    def _is_causal_lm(self) -> bool:
        bare = getattr(self.model, "get_base_model", lambda: self.model)()
        if not isinstance(bare, PreTrainedModel) or not bare.can_generate() or bare.config.is_encoder_decoder:
            return False
        return hasattr(bare.get_input_embeddings(), "num_embeddings")

    # Each batch

    def begin_loop(self, settings: BatchSettings) -> None:
        self.settings, self._first_of_loop = settings, True

    def training_step(self, given: object, full_rows: int) -> Step:
        if not isinstance(given, Mapping) or not (self.packs or self.chunking or self.buckets):
            return Step(given)
        batch = send_to_device(dict(given), "cpu")  # where it already is, unless accelerate dispatches batches
        plain = (self.packs or self.chunking) and self._is_plain(batch)
        padding = self._padding_for(batch, implied=bool(plain and self.packs))
        packed = self._packed(batch) if plain and self.packs else None
        if packed is None and padding is not None:
            stateful = any(isinstance(module, BatchNorm) for module in self.model.modules())
            batch = self._padded(batch, padding, 0 if stateful else full_rows)[0]
        batch = packed or batch
        if not (plain and self.chunking):
            return Step(batch)
        chosen = self.device.to_device(labelled_positions(batch["labels"], self.buckets is not None))
        return Step(batch, chunked_loss(*self.chunking, *chosen))

    def on_device(self, inputs: object) -> object:
        inputs = self.layout.to_device(inputs)
        return with_mask(inputs, self.probe.mask_dtype) if self.packs and isinstance(inputs, dict) else inputs

    def _is_plain(self, batch: Batch) -> bool:
        shape = getattr(batch.get("input_ids"), "shape", ())
        odd = [key for key, value in batch.items() if key not in _PLAIN_INPUTS or getattr(value, "shape", 0) != shape]
        if len(shape) == 2 and "labels" in batch and not odd:
            return True
        for name in ("skip_padding", "chunked_loss"):
            if self.status.get(name) == "on":
                self._turn_off(name, f"batches hold other inputs than tokens, mask and labels ({', '.join(odd)})")
        return False

    def _packed(self, batch: Batch) -> Batch | None:
        rows, width = batch["input_ids"].shape
        try:
            if width > self.max_packed_length:
                raise UnpackableError(
                    f"it is wider than the model's {self._limiting_setting} of {self.max_packed_length}"
                )
            examples = find_examples(batch)
            if self.restart_after_left_padding is None and any(example.start for example in examples):
                raise UnpackableError("this model gives other results after left padding")
        except UnpackableError as reason:
            self._say_once(f"skip_padding leaves a batch as it is when {reason}.")
            return None
        if self.buckets is None:
            arrangement = tightest(examples, self.max_packed_length, 4 * getattr(self.config, "hidden_size", 1024))
            if len(arrangement.rows) * arrangement.width >= rows * width:
                return None
        elif rows > 1 and _has_no_padding(batch):
            return None
        else:
            arrangement = bucketed(examples, self.max_packed_length, self.buckets, self.layout.row_multiple)
        return pack(batch, arrangement, self.restart_after_left_padding is not False)

    def _padding_for(self, batch: Batch, implied: bool = False) -> Padding | None:
        """`implied`: a model whose examples can share a row ignores later positions and other rows too."""
        if self.buckets is None:
            return None
        extent = extent_of(batch, self._seq2seq)
        kind = ",".join(sorted(batch)) + (", one row" if extent and extent.rows == 1 else "")
        known = self._paddings.keys() & {kind, kind.removesuffix(", one row")}  # what holds for two rows holds for one
        unknown = None if implied or known else kind
        # A probe runs the model, so all ranks must join it. They can agree on that at a loop's first batch only: later
        # on, one rank may meet a new kind of batch while the others do not.
        if ranks.world_size() > 1:
            first, self._first_of_loop = self._first_of_loop, False
            unknown = (
                unknown if first and len(set(ranks.all_gather_json("a loop's first batch", unknown))) == 1 else None
            )
        if implied:
            return Padding(True, True, [], Extent(0, 0, 0))
        if unknown is not None:
            self._paddings[kind] = None
            with self.probe.running():
                try:
                    if extent is None:
                        raise UnprovenError("batches hold values that are not tensors with one row per example")
                    found = prove_padding(self.probe, self.model, batch, extent, self._pad_token, self.buckets.longest)
                except UnprovenError as reason:
                    if extent is None or extent.rows > 1 or extent.source:  # else there was nothing to try
                        self._turn_off("shape_buckets", str(reason))
                else:
                    self._paddings[kind] = found
                    if extent.source and not found.lengths:
                        self._turn_off("shape_buckets", "longer rows change this model's results", "adds only rows")
        return self._paddings.get(kind) or self._paddings.get(kind.removesuffix(", one row"))

    @property
    def _seq2seq(self) -> bool:
        return self.inner is not None and self.inner.config.is_encoder_decoder

    @property
    def _pad_token(self) -> int:
        return max(getattr(self.config, "pad_token_id", None) or 0, 0)

    def _padded(self, batch: Batch, padding: Padding, full_rows: int) -> tuple[Batch, Shapes]:
        old = extent_of(batch, self._seq2seq)
        if old is None or self.buckets is None:
            return batch, {}
        source, target = (self.buckets.length(size) if size and padding.lengths else size for size in old[1:])
        if full_rows != 1 and _has_no_padding(batch) and old.source >= 32:  # blocks of one length: one shape already
            source = old.source
        rows = round_up(max(old.rows, full_rows), self.layout.row_multiple) if padding.rows and full_rows else old.rows
        new = Extent(rows, source, target)
        return pad(batch, old, new, self._pad_token), padding.true_shapes(old, new)

    def prediction(
        self, given: object, full_rows: int, label_names: list[str], predict: Callable[..., Prediction]
    ) -> Prediction:
        """Run `predict` on the padded batch, and give its results the shapes that the user's batch would have had."""
        if self.buckets is None or not isinstance(given, Mapping):
            return predict(given)
        batch = send_to_device(dict(given), "cpu")
        if (padding := self._padding_for(batch)) is None:
            return predict(self.layout.to_device(batch))
        padded, shapes = self._padded(batch, padding, full_rows)
        loss, outputs, labels = predict(self.layout.to_device(padded))

        def trim(tensor: torch.Tensor) -> torch.Tensor:
            return tensor[tuple(map(slice, shapes.get(tuple(tensor.shape), tensor.shape)))]

        if labels is not None:
            own = tuple(send_to_device(batch.get(name), self.device.torch_device) for name in label_names)
            labels = own[0] if len(own) == 1 else own
        return loss, recursively_apply(trim, outputs), labels


def _has_no_padding(batch: Batch) -> bool:
    return "attention_mask" not in batch or bool(batch["attention_mask"].all())
