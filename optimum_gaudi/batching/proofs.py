"""Checks each shortcut against the plain path. A check returns what the shortcut needs, or raises UnprovenError."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import cast

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from ..internals import BatchNorm, assigned_loss_function
from ..structure import pretrained_model
from .buckets import IGNORED, Batch, Extent, pad
from .chunked_loss import LogitRule, chunked_loss, intercepted, labelled_positions
from .packing import Arrangement, find_examples, pack
from .probe import Outputs, Probe, UnprovenError, identical, require

Shapes = dict[tuple[int, ...], tuple[int, ...]]

_LENGTHS = (7, 4, 2)
_OWN_LOSS = "it does not pass its logits whole to loss_function"
_POSITION_SETTINGS = re.compile(r"^max_pos|n_positions|max_seq|max_target_pos|context_length")
_WINDOW_SETTINGS = re.compile(r"window|chunk_size|block_size|local_att|index_topk|floor_scale|original_max_pos")
# Beyond these, attention keeps its best keys only, and which of two equal ones it keeps depends on the row's width.
_TOP_KEY_SETTINGS = re.compile(r"index_topk$|index\w*_budget|keep_window")
_BLOCK_SETTINGS = re.compile(r"block_size|chunk_length")
_NO_LENGTH = re.compile(r"layer|pattern|feed_forward")


def _settings(config: dict[str, object]) -> Iterator[tuple[str, int]]:
    for key, value in config.items():
        if isinstance(value, dict) and not re.search(r"vision|audio|quantization", str(key)):
            yield from _settings(value)
        elif type(value) is int and value > 0 and not _NO_LENGTH.search(str(key)):
            yield str(key), value


def length_limit(model: PreTrainedModel | None, packed: bool) -> tuple[int, str]:
    """How far a row can be padded; if `packed`, also where attention starts to change, as with a sliding window.

    A short probe cannot see beyond these, so they are read from the config.
    """
    config = model.config.to_dict() if model is not None else {}
    patterns = [_POSITION_SETTINGS, _TOP_KEY_SETTINGS, *([_WINDOW_SETTINGS] if packed else [])]
    if "'longrope'" in repr(config):  # one position beyond this, and the whole batch gets other frequencies
        patterns.append(re.compile("original_max_pos"))
    settings = _settings(config)
    return min(((value, key) for key, value in settings if any(p.search(key) for p in patterns)), default=(2**31, ""))


def _sample(model: PreTrainedModel, side: str = "right") -> Batch:
    vocabulary = cast(nn.Embedding, model.get_input_embeddings()).num_embeddings
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(vocabulary // 8, vocabulary // 2 + 1, (length,), generator=generator) for length in _LENGTHS]

    def padded(values: list[torch.Tensor], fill: int) -> torch.Tensor:
        return nn.utils.rnn.pad_sequence(values, batch_first=True, padding_value=fill, padding_side=side)

    # The longest row has a label on its first token, which tells a model that does not shift its labels.
    labels = [rows[0], *(torch.cat([row.new_full((1,), IGNORED), row[1:]]) for row in rows[1:])]
    return {
        "input_ids": padded(rows, getattr(model.config, "pad_token_id", None) or 0).clamp(0, vocabulary - 1),
        "attention_mask": padded([torch.ones_like(row) for row in rows], 0),
        "labels": padded(labels, IGNORED),
    }


def _one_row(batch: Batch, restart_positions: bool = True) -> Batch:
    return pack(batch, Arrangement([find_examples(batch)], sum(_LENGTHS) + 1), restart_positions)


def _agree(probe: Probe, batch: Batch, plain: Outputs, packed: Outputs) -> bool:
    if not all("loss" in outputs and outputs.get("logits", torch.empty(0)).ndim == 3 for outputs in (plain, packed)):
        return False
    real = batch["attention_mask"].bool()
    if plain["logits"].shape[:2] != real.shape:
        return False
    return probe.same(plain["logits"][real], packed["logits"][0, :-1]) and probe.same(plain["loss"], packed["loss"])


def _require_stock_loss(model: PreTrainedModel) -> None:
    """A probe sees few tokens, so it would miss a weight on one of them, or a small extra term."""
    require(assigned_loss_function(model) in (None, ForCausalLMLoss), "it has its own loss_function")


def prove_packing(probe: Probe, model: PreTrainedModel, other_dropout_is_fine: bool) -> bool | None:
    """Whether positions restart in left-padded batches; None if these cannot be packed."""
    _require_stock_loss(model)
    trusted = probe.exact or probe.settings.skip_padding or type(model).forward.__module__.startswith("transformers.")
    require(trusted, "its own forward cannot be checked finely in 16 bits (skip_padding=True accepts that)")
    text = model.get_decoder() if model.config.get_text_config() is not model.config else model
    require(
        not any(isinstance(m, nn.Conv1d | BatchNorm) for m in text.modules()),
        "it has layers that mix neighbouring positions",
    )
    auxiliary = getattr(model.config.get_text_config(), "output_router_logits", False)
    require(not auxiliary, "its auxiliary loss depends on how the batch is laid out")
    batch = _sample(model)
    probe.root.train(not probe.device.settings.use_hpu_graphs_for_training)  # they would record the probe
    plain, drawn = probe.run(batch), probe.random_state_after
    packed = probe.run(_one_row(batch), "it does not take a packed row's mask and positions")
    try:
        require(all(map(torch.equal, drawn, probe.random_state_after)), "")
    except UnprovenError:
        require(other_dropout_is_fine, "dropout would draw other masks (skip_padding=True accepts that)")
        probe.root.eval()
        plain, packed = probe.run(batch), probe.run(_one_row(batch))
    require(_agree(probe, batch, plain, packed), "a packed row does not give the padded batch's logits and loss")
    changed = _one_row(batch)
    changed["input_ids"][0, : _LENGTHS[0]] += 1
    later = slice(_LENGTHS[0], -1)
    isolated = identical(packed["logits"][0, later], probe.run(changed)["logits"][0, later])
    require(isolated, "an example in a packed row changes those after it")

    left = _sample(model, "left")
    for restart in (True, False):
        try:
            plain = probe.run(left) if restart else plain
            require(_agree(probe, left, plain, packed if restart else probe.run(_one_row(left, False))), "")
            return restart
        except UnprovenError:
            continue
    return None


def prove_chunked_loss(probe: Probe, model: PreTrainedModel) -> tuple[nn.Linear, LogitRule]:
    _require_stock_loss(model)
    require(model.loss_function is ForCausalLMLoss, "its loss is not plain cross-entropy")
    head = model.get_output_embeddings()
    if hasattr(head, "modules_to_save") and len(head.active_adapters) == 1:  # PEFT's trained copy
        head = head.modules_to_save[head.active_adapters[0]]
    plain_head = type(head) is nn.Linear and "forward" not in vars(head) and head.out_features > 2
    require(plain_head, "its head is not a plain linear layer")
    batch, seen = _sample(model), []
    probe.root.train()

    plain = probe.run(batch)

    # Known logits in, and what reaches the loss out.
    known = torch.linspace(-80, 80, head.out_features)
    known[:2] = torch.tensor([2.0**-10, 2.0**30])

    def look(_: object, logits: torch.Tensor, *__: object, **___: object) -> torch.Tensor:
        seen.append(logits.flatten().float().cpu())
        return logits.new_zeros(())

    with intercepted(model, head, lambda hidden: hidden, known.to(probe.torch_device, copy=True)[None, None], look):
        probe.run(batch, _OWN_LOSS)
    require(len(seen) == 1 and seen[0].shape == known.shape, _OWN_LOSS)
    scale, top = (seen[0][:2] / known[:2]).tolist()
    rule = LogitRule(scale, None if top > scale / 2 else top * 2.0**30)
    require(
        torch.allclose(rule(known), seen[0], rtol=1e-5, atol=1e-5), "it changes logits other than by a scale or cap"
    )

    positions, targets = (tensor.to(probe.torch_device) for tensor in labelled_positions(batch["labels"]))
    with chunked_loss(model, head, rule, positions, targets):
        chunked = probe.run(batch)
    require("loss" in plain and probe.same(plain["loss"], chunked["loss"]), "its loss is not plain cross-entropy")
    return head, rule


@dataclass(frozen=True)
class Padding:
    """What can be padded, and how each output grows with it."""

    rows: bool
    lengths: bool
    outputs: list[tuple[torch.Size, list[int | None]]]  # the shape for `extent`; per dimension, the field it follows
    extent: Extent

    def true_shapes(self, old: Extent, new: Extent) -> Shapes:
        """Each output's shape for the padded batch, mapped to its shape for the user's."""

        def at(extent: Extent, shape: torch.Size, fields: list[int | None]) -> tuple[int, ...]:
            return tuple(n if f is None else n + extent[f] - self.extent[f] for n, f in zip(shape, fields, strict=True))

        return {at(new, *output): at(old, *output) for output in self.outputs}


def _probe_padding(model: nn.Module, longest: int) -> int:
    """A model that works in blocks fills up its last one itself, so only further blocks show what padding does."""
    inner = pretrained_model(model)
    settings = _settings(inner.config.to_dict()) if inner is not None else ()
    blocks = (value for key, value in settings if _BLOCK_SETTINGS.search(key) and 4 * value <= longest)
    return 3 * (1 + max(blocks, default=0))


def prove_padding(probe: Probe, model: nn.Module, batch: Batch, whole: Extent, pad_token: int, longest: int) -> Padding:
    """Tried on the start of a real batch, since only that tells what the inputs are."""
    extent = whole._replace(rows=min(whole.rows, 2))
    batch = {key: value[:2] if getattr(value, "ndim", 0) else value for key, value in batch.items()}
    more = _probe_padding(model, longest)
    start = longest - max(more, 5)
    if max(extent.source, extent.target) > start:  # no room to grow, so start shorter
        keys = [key for key, value in batch.items() if getattr(value, "ndim", 0) == 2]
        batch |= {key: batch[key][:, :start] for key in keys if batch[key].shape[1] in extent[1:]}
        extent = Extent(extent.rows, min(extent.source, start), min(extent.target, start))
    probe.root.eval()
    plain, reason = probe.run(batch), UnprovenError("the batch has nothing to pad")
    labels = batch.get("labels")
    # With one row, a filler row is its twin, and would change no average.
    can_ignore_rows = extent.rows > 1 and (labels is None or not labels.is_floating_point())
    for rows, lengths in ((True, True), (False, True), (True, False)):
        growth = Extent(int(rows), more * lengths * bool(extent.source), 5 * lengths * bool(extent.target))
        if (rows and not can_ignore_rows) or (lengths and not any(growth[1:])):
            continue
        try:
            return Padding(rows, lengths, _try_padding(probe, model, batch, plain, extent, growth, pad_token), extent)
        except UnprovenError as error:
            reason = error
    raise reason


def _try_padding(
    probe: Probe, model: nn.Module, batch: Batch, plain: Outputs, extent: Extent, growth: Extent, pad_token: int
) -> list[tuple[torch.Size, list[int | None]]]:
    larger = Extent(*(size + more for size, more in zip(extent, growth, strict=True)))
    padded = probe.run(pad(batch, extent, larger, pad_token))
    with ExitStack() as stack:  # other values in the padding, to which no result may respond at all

        def disturb(module: nn.Module, inputs: object, output: torch.Tensor) -> torch.Tensor:
            stack.close()  # a decoder that shares the embedding comes second
            added = torch.arange(output.shape[1], device=output.device) >= extent.source
            return output + added[:, None] * torch.linspace(-1, 1, output.shape[-1]).to(output)

        if growth.source:
            inner = pretrained_model(model)
            require(inner is not None, "longer rows cannot be checked on a model that is not from transformers")
            stack.enter_context(inner.get_input_embeddings().register_forward_hook(disturb))  # type: ignore[union-attr]
        disturbed = probe.run(pad(batch, extent, larger, pad_token, filler_row=-1))

    outputs, holds = [], plain.keys() == padded.keys()
    for key in plain if holds else ():
        shape, region = plain[key].shape, tuple(map(slice, plain[key].shape))
        deltas = [after - before for before, after in zip(shape, padded[key].shape, strict=False)]
        holds &= padded[key].ndim == len(shape) and all(delta in (0, *growth) for delta in deltas)
        holds = holds and probe.same(plain[key], padded[key][region])
        holds = holds and identical(padded[key][region], disturbed[key][region])
        if holds:
            fields = [growth.index(delta) if delta else None for delta in deltas]
            outputs.append((shape, [0, *fields[1:]] if shape and shape[0] == extent.rows else fields))
    require(holds, "more padding changes the model's results")
    return outputs
