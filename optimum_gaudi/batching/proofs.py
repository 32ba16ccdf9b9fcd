"""Checks each shortcut by numbers. A check returns what the shortcut needs, or raises UnprovenError."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from ..devices.base import Device
from ..forwards import replaced_forward
from ..internals.modules import BatchNorm
from ..internals.pretrained import attention_name
from ..structure import input_embedding, pretrained_model, text_part
from ..tensors import additive_mask
from .buckets import IGNORED, Batch, Extent, Padding, has_length, pad
from .chunked_loss import LogitRule, intercepted
from .limits import Limits
from .packing import Arrangement, Example, Packing
from .probe import Outputs, Probe, UnprovenError, on_all_ranks, require, same

HIDDEN = ".last_hidden_state"
OTHER_DROPOUT = "dropout would draw other masks (skip_padding=True accepts that)"
OWN_DROPOUT = "dropout gives each row masks of its own"
MIXING = (nn.Conv1d, nn.RNNBase, nn.MultiheadAttention, BatchNorm)
_OWN_LOSS = "it does not pass its logits whole to loss_function"
_SHORT = 8  # the width to which a real batch is cut


def _vocabulary(model: PreTrainedModel) -> int:
    return getattr(model.get_input_embeddings(), "num_embeddings", model.config.get_text_config().vocab_size)


def random_tokens(model: PreTrainedModel, *shape: int) -> torch.Tensor:
    """The same on every rank, and from the middle of the vocabulary, where none has a special meaning."""
    vocabulary = _vocabulary(model)
    return torch.randint(vocabulary // 8, vocabulary // 2 + 1, shape, generator=torch.Generator().manual_seed(0))


def sample(model: PreTrainedModel) -> Batch:
    """A full row, one that is padded on the right, and one that is padded on the left."""
    tokens, vocabulary = random_tokens(model, 3, 5), _vocabulary(model)
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 0, 1, 1]])
    return {"input_ids": tokens.masked_fill(mask == 0, min(pad_token(model), vocabulary - 1)), "attention_mask": mask}


def pad_token(model: PreTrainedModel | None) -> int:
    """Or else 0. A config may name one that its embedding lacks, if the script itself never pads."""
    config = model and model.config.get_text_config()
    token = getattr(config, "pad_token_id", None) or 0
    return token if 0 <= token < getattr(config, "vocab_size", token + 1) else 0


@dataclass(frozen=True)
class PackingRules:
    counts_real_tokens: bool  # whether a token's position is the number of real ones before it, or else its column
    after_left_padding: bool
    keeps_padding: bool  # whether a padded position that is kept gets stock's output
    drops_out: bool = False  # whether a training pass draws masks
    sample_output: object = None  # what the decoder returned for `sample`
    draws: bool = False  # whether it draws any random numbers, as LayerDrop does

    def position_ids(self, real: torch.Tensor) -> torch.Tensor:
        return ((real if self.counts_real_tokens else torch.ones_like(real)).cumsum(1) - 1).clamp(min=0)


def packed_mask(allowed: torch.Tensor, dtype: torch.dtype, decoder: PreTrainedModel, device: Device) -> torch.Tensor:
    on_sdpa = "sdpa" in attention_name(decoder.config.get_text_config())
    return device.attention_mask(allowed, dtype) if on_sdpa else additive_mask(allowed, dtype)


def prove_packing(probe: Probe, decoder: PreTrainedModel, other_dropout_is_fine: bool) -> PackingRules:
    mixing = any(isinstance(module, MIXING) for module in text_part(decoder).modules())
    require(not mixing, "it has layers that mix neighbouring positions")
    batch = sample(decoder)
    real = batch["attention_mask"].bool()
    # Each example but the first keeps one padded position.
    arrangement = Arrangement([[Example(0, 0, 5), Example(2, 2, 3), Example(1, 0, 3)]], 11, masked=True)

    def plain() -> torch.Tensor:
        outputs = probe.run(decoder, batch | {"use_cache": False})
        fits = list(outputs) == [HIDDEN] and outputs[HIDDEN].shape[:2] == real.shape
        require(fits, "its decoder returns more than a hidden state for each position, as for an auxiliary loss")
        require(not probe.changed_buffers, "it keeps statistics of its batches")
        return outputs[HIDDEN]

    def packed(counts_real_tokens: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """The outputs in the sample's shape, and the same with other tokens in the first example."""
        packing = Packing.of(arrangement, real, PackingRules(counts_real_tokens, True, True).position_ids(real))
        tokens, allowed = packing.pack(batch["input_ids"]), packing.allowed().repeat(2, 1, 1, 1)
        call = {
            "input_ids": torch.cat([tokens, tokens + (packing.segments == 0)]),
            "attention_mask": packed_mask(allowed, torch.float32, decoder, probe.device),
            "position_ids": packing.position_ids.repeat(2, 1),
            "use_cache": False,
        }
        first, second = probe.run(decoder, call, "it does not take a packed row's mask and positions")[HIDDEN].split(1)
        return packing.unpack(first), packing.unpack(second)

    expected, drawn, returned = plain(), probe.random_state_after, probe.returned
    draws = probe.drew_random_numbers
    found, disturbed = packed(counts_real_tokens=False)
    right, left = real & (torch.arange(3) < 2)[:, None], real & (torch.arange(3) == 2)[:, None]
    # LayerDrop draws one number for each layer, whatever the shapes.
    alike = all(map(torch.equal, drawn, probe.random_state_after)) and same(expected[right], found[right])
    if drops_out := not on_all_ranks(alike or not probe.drew_random_numbers):
        require(other_dropout_is_fine, OTHER_DROPOUT)
        probe.train(False)
        expected, (found, disturbed) = plain(), packed(counts_real_tokens=False)
    require(same(expected[right], found[right]), "a packed row does not give the padded batch's outputs")
    require(same(found[1:][real[1:]], disturbed[1:][real[1:]], 1e-5), "an example in a packed row changes the others")
    if counts := not on_all_ranks(same(expected[left], found[left])):
        found = packed(counts_real_tokens=True)[0]
    after_left = on_all_ranks(same(expected[left], found[left]))
    keeps_padding = on_all_ranks(after_left and same(expected[1:, 2], found[1:, 2]))
    return PackingRules(counts, after_left, keeps_padding, drops_out, returned, draws)


def prove_sharing(probe: Probe, decoder: PreTrainedModel, rules: PackingRules) -> None:
    """That two rows which begin alike get their own outputs when those positions are computed once."""
    require(not rules.drops_out, OWN_DROPOUT)
    tokens = sample(decoder)["input_ids"][:1].repeat(2, 1)
    tokens[1, 2:] += 1
    real = torch.ones_like(tokens, dtype=torch.bool)
    arrangement = Arrangement([[Example(0, 0, 5, shared=2, followers=(Example(1, 0, 5),))]], 8, masked=True)
    packing = Packing.of(arrangement, real, rules.position_ids(real))
    call = {
        "input_ids": packing.pack(tokens),
        "attention_mask": packed_mask(packing.allowed(), torch.float32, decoder, probe.device),
        "position_ids": packing.position_ids,
        "use_cache": False,
    }
    expected = probe.run(decoder, {"input_ids": tokens, "attention_mask": real.long(), "use_cache": False})[HIDDEN]
    require(same(expected, packing.unpack(probe.run(decoder, call)[HIDDEN])), "that changes this model's outputs")


def prove_head(probe: Probe, model: PreTrainedModel) -> tuple[nn.Linear, LogitRule, torch.Tensor]:
    """That the logits serve stock's loss alone, on the labels as they were given. Also gives the head's input."""
    require(model.loss_function is ForCausalLMLoss, "it has its own loss_function")
    head = model.get_output_embeddings()
    if hasattr(head, "modules_to_save") and len(head.active_adapters) == 1:  # PEFT's trained copy
        head = head.modules_to_save[head.active_adapters[0]]
    plain_head = type(head) is nn.Linear and not replaced_forward(head) and head.out_features > 3
    require(plain_head, "its head is not a plain linear layer")
    batch = sample(model)
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)

    # Known logits in, and what reaches the loss out. The NaN shows any other use of them.
    known = torch.linspace(-80, 80, head.out_features)
    known[:3] = torch.tensor([2.0**-10, 2.0**30, torch.nan])
    seen, inputs = [], []

    def look(
        hidden: torch.Tensor, logits: torch.Tensor, labels: torch.Tensor, *_: object, **rest: object
    ) -> torch.Tensor:
        as_given = hidden.shape[:2] == labels.shape and labels.tolist() == batch["labels"].tolist()
        if as_given and rest.get("shift_labels") is None and rest.get("ignore_index", IGNORED) == IGNORED:
            seen.append(logits.as_subclass(torch.Tensor).flatten().float().cpu())
            inputs.append(hidden)
        return logits.new_zeros(())

    with intercepted(model, head, lambda hidden: hidden, known.to(probe.torch_device, copy=True)[None, None], look):
        loss = probe.run(model, batch | {"use_cache": False, "return_dict": True}, _OWN_LOSS).get(".loss")
    require(len(seen) == 1 and seen[0].shape == known.shape, _OWN_LOSS)
    require(loss is not None and bool(loss.isfinite().all()), "its loss is not plain cross-entropy")
    scale, top = (seen[0][:2] / known[:2]).tolist()
    rule = LogitRule(scale, None if top > scale / 2 else top * 2.0**30)
    follows = torch.allclose(rule(known), seen[0], rtol=1e-5, atol=1e-5, equal_nan=True)
    require(follows, "it changes logits other than by a scale or cap")
    return head, rule, inputs[0]


def prove_sum(
    model: PreTrainedModel, loss_of: Callable[[Batch, torch.Tensor], torch.Tensor], tolerance: float, parts: bool = True
) -> None:
    """That a loss is a sum over the rows, all of which is divided by the count. Without `parts`, only the latter."""
    batch, many = sample(model), 1024  # a count so large that any term which ignores it stands out
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)

    def loss(rows: slice, width: int | None, count: int) -> torch.Tensor:
        return loss_of({key: value[rows, :width].clone() for key, value in batch.items()}, torch.tensor(count)) * count

    rows = slice(2 if parts else None)
    whole = loss(rows, None, 1)
    require(
        same(whole, loss(rows, None, many), tolerance),
        "the loss is not all divided by num_items_in_batch, so it depends on how a step is cut into batches",
    )
    if parts:
        summed = loss(slice(1), None, 1) + loss(slice(1, 2), 2, 1)
        require(
            same(whole, summed, tolerance), "an example's loss depends on the other rows of its batch, or on padding"
        )


def _cut(batch: Batch, whole: Extent, width: int) -> tuple[Batch, Extent]:
    """The start of the first rows, with no padding."""
    cut = {key: value[:2] if getattr(value, "ndim", 0) else value for key, value in batch.items()}
    for key, value in cut.items():
        if isinstance(value, torch.Tensor) and any(has_length(key, value, length) for length in whole[1:]):
            cut[key] = value = value[:, :width]
            if key.endswith("attention_mask") or key == "labels":
                cut[key] = value.clamp(min=0 if key == "labels" else 1)
    return cut, Extent(min(whole.rows, 2), min(whole.source, width), min(whole.target, width))


def prove_padding(probe: Probe, site: nn.Module, batch: Batch, whole: Extent, limits: Limits) -> Padding:
    """Tried on the start of a real batch, since only that tells what the inputs are."""
    # A model that works in blocks fills up its last one itself, so only further blocks show what padding does.
    more = 3 * (1 + limits.block)
    tokens_only = all(getattr(value, "ndim", 0) < 3 for value in batch.values())  # an image needs all of its tokens
    batch, extent = _cut(batch, whole, _SHORT if tokens_only and more == 3 else limits.longest - max(more, 5))
    labels = batch.get("labels")
    # With one row, a filler row is its twin, and would change no average.
    can_ignore_rows = extent.rows > 1 and (labels is None or not labels.is_floating_point())
    variants = {False: batch}
    if extent.source > 1 and "attention_mask" in batch:
        variants = {True: batch | {"attention_mask": batch["attention_mask"].clone()}} | variants
        variants[True]["attention_mask"][0, 0] = 0
    plain, training = {}, site.training
    reason = UnprovenError("the batch has nothing to pad")
    for rows, lengths in ((True, True), (False, True), (True, False)):
        growth = Extent(int(rows), more * lengths * bool(extent.source), 5 * lengths * bool(extent.target))
        if (rows and not can_ignore_rows) or (lengths and not any(growth[1:])):
            continue
        for left, variant in variants.items():
            if left not in plain:
                plain[left] = _run_without_dropout(probe, site, variant)
            if rows and labels is None and any(not output.ndim for output in plain[left].values()):
                break  # a loss, and no labels by which to leave a filler row out of it
            try:
                outputs = _try_padding(probe, site, variant, plain[left], extent, growth, training)
                return Padding(site, frozenset(batch), rows, lengths, left or not lengths, outputs)
            except UnprovenError as error:
                reason = error
    raise reason


def _run_without_dropout(probe: Probe, site: nn.Module, batch: Batch) -> Outputs:
    outputs = probe.run(site, batch)
    if site.training and not on_all_ranks(not probe.drew_random_numbers):
        probe.train(False)
        return probe.run(site, batch)
    return outputs


def _try_padding(
    probe: Probe, site: nn.Module, batch: Batch, plain: Outputs, extent: Extent, growth: Extent, training: bool
) -> dict[str, list[int | None]]:
    larger, inner = Extent(*(size + more for size, more in zip(extent, growth, strict=True))), pretrained_model(site)
    with ExitStack() as stack:  # large values in the padding, to which no result may respond

        def disturb(module: nn.Module, inputs: object, output: torch.Tensor) -> torch.Tensor:
            stack.close()  # a decoder that shares the embedding comes second
            added = torch.arange(output.shape[1], device=output.device) >= extent.source
            return output + added[:, None] * torch.linspace(-1, 1, output.shape[-1]).to(output)

        if growth.source:
            if (embedding := input_embedding(inner)) is None:
                raise UnprovenError("longer rows cannot be checked on a model with no input embedding")
            stack.enter_context(embedding.register_forward_hook(disturb))
        padded = probe.run(site, batch := pad(batch, extent, larger, pad_token(inner)))
    if training and not site.training:  # dropout hides the numbers, but training may still refuse the shape
        try:
            probe.train(True)
            probe.run(site, batch)
        finally:
            probe.train(False)

    outputs, holds = {}, plain.keys() == padded.keys()
    for key in plain if holds else ():
        shape, region = plain[key].shape, tuple(map(slice, plain[key].shape))
        deltas = [after - before for before, after in zip(shape, padded[key].shape, strict=False)]
        holds &= padded[key].ndim == len(shape) and all(delta in (0, *growth) for delta in deltas)
        holds = holds and same(plain[key], padded[key][region], 1e-4 if shape else 1e-5)
        if holds:
            outputs[key] = [growth.index(delta) if delta else None for delta in deltas]
    require(holds, "more padding changes the model's results")
    return outputs
