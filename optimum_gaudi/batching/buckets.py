"""Pads a model's inputs to a few shapes, for devices that compile each shape anew, and trims its outputs again."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from ..tensors import round_up

IGNORED = -100
Batch = dict[str, torch.Tensor]
_SOURCE = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "labels")
_TARGET = ("labels", "decoder_input_ids", "decoder_attention_mask")


def coarse(size: int, bits: int = 3) -> int:
    """The next number with so many significant bits. With 3, that is 1 to 8, 10, 12, 14, 16, 20, 24 and so on."""
    return round_up(size, 2 ** max((size - 1).bit_length() - bits, 0))


@dataclass(frozen=True)
class Buckets:
    lengths: Sequence[int]  # the user's; beyond them, and without them, the automatic ones hold
    longest: int  # see `Limits`

    def length(self, needed: int) -> int:
        automatic = 32 if needed <= 32 else 64 if needed <= 64 else coarse(round_up(needed, 128), bits=4)
        fitting = min((size for size in self.lengths if size >= needed), default=automatic)
        return max(needed, min(fitting, self.longest))

    def below(self, limit: int) -> int:
        """The longest length that is at most `limit`."""
        return bisect_right(range(1, limit + 1), limit, key=self.length)


class Extent(NamedTuple):
    """A batch's size. A length is 0 where the batch has none that can be padded."""

    rows: int
    source: int
    target: int


def extent_of(batch: Batch, seq2seq: bool) -> Extent | None:
    tensors = [value for value in batch.values() if isinstance(value, torch.Tensor) and value.ndim]
    rows = {len(tensor) for tensor in tensors}
    if len(rows) != 1 or any(isinstance(value, list | tuple | dict) for value in batch.values()):
        return None

    def width(key: str) -> int:
        return batch[key].shape[1] if getattr(batch.get(key), "ndim", 0) == 2 else 0

    # Positions with no mask mean that the collator has packed the rows, which a mask would undo.
    masked = width("attention_mask") if "attention_mask" in batch else "position_ids" not in batch
    target = width("labels") or width("decoder_input_ids")
    return Extent(rows.pop(), width("input_ids") if masked else 0, target if seq2seq else 0)


def has_length(key: str, value: torch.Tensor, length: int) -> bool:
    """Labels that are floats are one for each class, whose number may equal the length by chance."""
    return value.ndim == 2 and value.shape[1] == length and not (key == "labels" and value.is_floating_point())


def pad(batch: Batch, old: Extent, new: Extent, pad_token: int) -> Batch:
    """Longer rows get masked positions. Further rows repeat a real one, with no labels."""
    batch = dict(batch)
    if new.source > old.source:
        batch.setdefault("attention_mask", torch.ones_like(batch["input_ids"]))
    for key, value in batch.items():
        if not isinstance(value, torch.Tensor) or not value.ndim:
            continue
        in_target = old.target and key in _TARGET
        before, after = (old.target, new.target) if in_target else (old.source, new.source)
        if (in_target or key in _SOURCE) and has_length(key, value, before):
            fill = IGNORED if key == "labels" else pad_token if key.endswith("input_ids") else 0
            value = nn.functional.pad(value, (0, after - before), value=fill)
        filler = value[-1].expand(new.rows - old.rows, *value.shape[1:])
        batch[key] = torch.cat([value, torch.full_like(filler, IGNORED) if key == "labels" else filler])
    return batch


def map_outputs(value: object, change: Callable[[str, torch.Tensor], torch.Tensor], name: str = "") -> object:
    """Apply `change` to each tensor in a model's outputs, with a name such as ".hidden_states.2"."""
    if isinstance(value, torch.Tensor):
        return change(name, value)
    if isinstance(value, dict):
        for key in list(value):
            value[key] = map_outputs(value[key], change, f"{name}.{key}")
    elif type(value) in (tuple, list) and isinstance(value, tuple | list):
        return type(value)(map_outputs(item, change, f"{name}.{index}") for index, item in enumerate(value))
    return value


@dataclass(frozen=True)
class Padding:
    """What can be padded in the inputs of `site`, and how its outputs grow with that."""

    site: nn.Module
    inputs: frozenset[str]
    rows: bool
    lengths: bool
    after_left_padding: bool  # eager attention lets left padding attend to the whole row, however long that is
    outputs: Mapping[str, Sequence[int | None]]  # for each dimension, the field of `Extent` that it follows

    def trim(self, outputs: object, old: Extent, new: Extent) -> object:
        def trimmed(name: str, tensor: torch.Tensor) -> torch.Tensor:
            for dimension, field in enumerate(self.outputs[name]):
                if field is not None:
                    tensor = tensor.narrow(dimension, 0, tensor.shape[dimension] + old[field] - new[field])
            return tensor.contiguous()  # as stock's are, so that `view` works

        return map_outputs(outputs, trimmed)
