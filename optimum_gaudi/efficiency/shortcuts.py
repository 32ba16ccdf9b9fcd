"""Decides which shortcuts a run gets, and applies them to each batch."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import torch
from accelerate.utils import recursively_apply, send_to_device
from torch import nn
from transformers import PreTrainedModel

from .. import ranks
from ..devices import Device
from ..messages import say
from ..sharding.layout import Layout
from ..structure import pretrained_model
from ..tensors import round_up
from .buckets import Batch, Buckets, Extent, extent_of, pad
from .chunked_loss import chunked_loss, labelled_positions
from .packing import UnpackableError, bucketed, find_examples, pack, tightest, with_mask
from .probe import Probe, UnprovenError
from .proofs import Padding, length_limit, prove_chunked_loss, prove_packing, prove_padding

_PLAIN_INPUTS = {"input_ids", "attention_mask", "labels"}


@dataclass
class Step:
    """A micro-batch as the model gets it, and the context in which it must run."""

    inputs: Any
    context: AbstractContextManager[Any] = field(default_factory=nullcontext)


class Shortcuts:
    def __init__(self, model: nn.Module, root: nn.Module, device: Device, layout: Layout, obstacle: str | None) -> None:
        """`obstacle` is a reason, outside the model, for which batches must stay as they are."""
        self.model, self.device, self.layout, self.args, self.obstacle = model, device, layout, device.args, obstacle
        self.inner: Any = pretrained_model(model)
        self.config = self.inner.config.get_text_config() if self.inner is not None else None
        takes_boolean_masks = self.inner is None or "sdpa" in str(getattr(self.config, "_attn_implementation", ""))
        self.probe = Probe(model, root, device, layout, None if takes_boolean_masks else cast(Any, self.inner).dtype)
        self.verdicts: dict[str, str] = {}
        self.packs = False
        self.restart_after_left_padding: bool | None = None  # None: such batches are not packed
        self.chunking: Any = None
        self.reach, self.reach_setting = length_limit(self.inner, reach=True)
        self._paddings: dict[Any, Padding | None] = {}
        self._said: set[str] = set()
        self._first_of_loop = True

        asked = self.args.shape_buckets
        self.buckets = None
        if (device.compiles_per_shape if asked is None else asked) and self._clear("shape_buckets", obstacle):
            self.buckets = Buckets(asked if isinstance(asked, list) else (), length_limit(self.inner, reach=False)[0])

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            say(message)

    def _clear(self, option: str, reason: str | None, outcome: str = "is off") -> bool:
        """Whether nothing speaks against an option. If something does, say it, or raise if the user insisted."""
        self.verdicts[option] = reason or "on"
        if reason and getattr(self.args, option):
            raise ValueError(f"{option}={getattr(self.args, option)} cannot be used: {reason}. Leave {option} unset.")
        if reason:
            self._say_once(f"{option} {outcome}: {reason}.")
        return not reason

    # Start-up

    def prove_for_training(self) -> None:
        wanted = [name for name in ("skip_padding", "chunked_loss") if getattr(self.args, name) is not False]
        if not self._is_causal_lm():
            for name in filter(partial(getattr, self.args), wanted):
                self._clear(name, "the model is not a causal language model of transformers")
            return
        with self.probe.session():
            for name in wanted:
                try:
                    self._prove(name)
                    self._clear(name, None)
                except UnprovenError as reason:
                    self._clear(name, str(reason))
        if used := [name for name, verdict in self.verdicts.items() if verdict == "on"]:
            say(f"Less work for the same loss: {', '.join(used)}.")

    def _prove(self, name: str) -> None:
        if self.obstacle or self.args.label_smoothing_factor:
            raise UnprovenError(self.obstacle or "label smoothing needs all the logits")
        if getattr(getattr(self.model, "active_peft_config", None), "is_prompt_learning", False):
            raise UnprovenError("prompt learning adds positions to every row")
        if name == "skip_padding":
            # Buckets change the shapes, and with them dropout's masks, anyway.
            insisted = bool(self.args.skip_padding or self.buckets)
            self.restart_after_left_padding = prove_packing(self.probe, self.inner, insisted)
            self.packs = True
        elif self.args.use_hpu_graphs_for_training or self.args.use_liger_kernel:
            raise UnprovenError("HPU graphs for training and Liger kernels run the head themselves")
        else:
            self.chunking = prove_chunked_loss(self.probe, self.inner)

    def _is_causal_lm(self) -> bool:
        bare = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        if not isinstance(bare, PreTrainedModel) or not bare.can_generate() or bare.config.is_encoder_decoder:
            return False
        return hasattr(bare.get_input_embeddings(), "num_embeddings")

    # Each batch

    def begin_loop(self) -> None:
        self._first_of_loop = True

    def training_step(self, batch: Any, full_rows: int) -> Step:
        if not isinstance(batch, Mapping) or not (self.packs or self.chunking or self.buckets):
            return Step(batch)
        batch = send_to_device(dict(batch), "cpu")  # where it already is, unless accelerate dispatches batches
        plain = (self.packs or self.chunking) and self._is_plain(batch)
        padding = self._padding_for(batch, implied=bool(plain and self.packs))
        packed = self._packed(batch) if plain and self.packs else None
        if packed is None and padding is not None:
            stateful = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in self.model.modules())
            batch = self._padded(batch, padding, 0 if stateful else full_rows)[0]
        batch = packed or batch
        if not (plain and self.chunking):
            return Step(batch)
        chosen = self.device.receive(labelled_positions(batch["labels"], self.buckets is not None))
        return Step(batch, chunked_loss(self.inner, *self.chunking, *chosen))

    def on_device(self, inputs: Any) -> Any:
        inputs = self.layout.to_device(inputs)
        return with_mask(inputs, self.probe.mask_dtype) if self.packs and isinstance(inputs, dict) else inputs

    def _is_plain(self, batch: Batch) -> bool:
        shape = getattr(batch.get("input_ids"), "shape", ())
        odd = [key for key, value in batch.items() if key not in _PLAIN_INPUTS or getattr(value, "shape", 0) != shape]
        if len(shape) == 2 and "labels" in batch and not odd:
            return True
        for name in ("skip_padding", "chunked_loss"):
            if self.verdicts.get(name) == "on":
                self._clear(name, f"batches hold other inputs than tokens, mask and labels ({', '.join(odd)})")
        return False

    def _packed(self, batch: Batch) -> Batch | None:
        rows, width = batch["input_ids"].shape
        try:
            if width > self.reach:
                raise UnpackableError(f"it is wider than the model's {self.reach_setting} of {self.reach}")
            examples = find_examples(batch)
            if self.restart_after_left_padding is None and any(example.start for example in examples):
                raise UnpackableError("this model gives other results after left padding")
        except UnpackableError as reason:
            self._say_once(f"skip_padding leaves a batch as it is when {reason}.")
            return None
        if self.buckets is None:
            arrangement = tightest(examples, self.reach, 4 * getattr(self.config, "hidden_size", 1024))
            if len(arrangement.rows) * arrangement.width >= rows * width:
                return None
        elif rows > 1 and _has_no_padding(batch):
            return None
        else:
            arrangement = bucketed(examples, self.reach, self.buckets, self.layout.row_multiple)
        return pack(batch, arrangement, self.restart_after_left_padding is not False)

    def _padding_for(self, batch: Batch, implied: bool = False) -> Padding | None:
        """`implied`: a model whose examples can share a row ignores later positions and other rows too."""
        if self.buckets is None:
            return None
        extent = extent_of(batch, self._seq2seq)
        kind = ",".join(sorted(batch)) + (", one row" if extent and extent.rows == 1 else "")
        known = self._paddings.keys() & {kind, kind.removesuffix(", one row")}  # what holds for two rows holds for one
        unknown = None if implied or known else kind
        if ranks.world_size() > 1:  # a probe needs all ranks, and only a loop's first batch is sure to find them
            first, self._first_of_loop = self._first_of_loop, False
            unknown = unknown if first and len(set(ranks.exchange(unknown))) == 1 else None
        if implied:
            return Padding(True, True, [], Extent(0, 0, 0))
        if unknown is not None:
            self._paddings[kind] = None
            with self.probe.session():
                try:
                    if extent is None:
                        raise UnprovenError("batches hold values that are not tensors with one row per example")
                    found = prove_padding(self.probe, self.model, batch, extent, self._pad_token, self.buckets.longest)
                except UnprovenError as reason:
                    if extent is None or extent.rows > 1 or extent.source:  # else there was nothing to try
                        self._clear("shape_buckets", str(reason))
                else:
                    self._paddings[kind] = found
                    if extent.source and not found.lengths:
                        self._clear("shape_buckets", "longer rows change this model's results", "adds only rows")
        return self._paddings.get(kind) or self._paddings.get(kind.removesuffix(", one row"))

    @property
    def _seq2seq(self) -> bool:
        return self.inner is not None and self.inner.config.is_encoder_decoder

    @property
    def _pad_token(self) -> int:
        return max(getattr(self.config, "pad_token_id", None) or 0, 0)

    def _padded(self, batch: Batch, padding: Padding, full_rows: int) -> tuple[Batch, dict[Any, Any]]:
        old = extent_of(batch, self._seq2seq)
        if old is None or self.buckets is None:
            return batch, {}
        source, target = (self.buckets.length(size) if size and padding.lengths else size for size in old[1:])
        if full_rows != 1 and _has_no_padding(batch) and old.source >= 32:  # blocks of one length: one shape already
            source = old.source
        rows = round_up(max(old.rows, full_rows), self.layout.row_multiple) if padding.rows and full_rows else old.rows
        new = Extent(rows, source, target)
        return pad(batch, old, new, self._pad_token), padding.true_shapes(old, new)

    def prediction(self, batch: Any, full_rows: int, label_names: list[str], predict: Callable[[Any], Any]) -> Any:
        """Run `predict` on the padded batch, and give its results the shapes that the user's batch would have had."""
        if self.buckets is None or not isinstance(batch, Mapping):
            return predict(batch)
        batch = send_to_device(dict(batch), "cpu")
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
