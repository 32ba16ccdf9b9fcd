"""Pads host batches to a few shapes, for devices that compile each shape anew."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import torch
from torch import nn

IGNORED = -100
Batch = dict[str, torch.Tensor]
_SOURCE = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "labels")
_TARGET = ("labels", "decoder_input_ids", "decoder_attention_mask")


def ladder() -> Iterator[int]:
    """1, 2, 3, 4, 6, 8, 12, ...: each at most half as large again as the last."""
    yield 1
    for power in count(1):
        yield from (2**power, 3 * 2 ** (power - 1))


@dataclass(frozen=True)
class Buckets:
    lengths: Sequence[int]  # the user's; beyond them, and without them, the automatic ones hold
    longest: int  # what the model has positions for

    def length(self, needed: int) -> int:
        automatic = (size for size in ladder() if size >= 256 or size in (32, 64, 128))
        fitting = min((size for size in self.lengths if size >= needed), default=None)
        return max(needed, min(fitting or next(size for size in automatic if size >= needed), self.longest))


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
    return Extent(rows.pop(), width("input_ids") if masked else 0, width("labels") if seq2seq else 0)


def pad(batch: Batch, old: Extent, new: Extent, pad_token: int, filler_row: int = 0) -> Batch:
    """Longer rows get masked positions. Further rows repeat a real one, with no labels."""
    batch = dict(batch)
    if old.source:
        batch.setdefault("attention_mask", torch.ones_like(batch["input_ids"]))
    for key, value in batch.items():
        if not isinstance(value, torch.Tensor) or not value.ndim:
            continue
        in_target = old.target and key in _TARGET
        before, after = (old.target, new.target) if in_target else (old.source, new.source)
        if (in_target or key in _SOURCE) and value.ndim == 2 and value.shape[1] == before:
            fill = IGNORED if key == "labels" else pad_token if key.endswith("input_ids") else 0
            value = nn.functional.pad(value, (0, after - before), value=fill)
        filler = value[filler_row].expand(new.rows - old.rows, *value.shape[1:])
        batch[key] = torch.cat([value, torch.full_like(filler, IGNORED) if key == "labels" else filler])
    return batch
