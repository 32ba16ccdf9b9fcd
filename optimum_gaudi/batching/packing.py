"""Repacks a padded causal-LM batch into fewer positions, on the host."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..tensors import additive_mask
from .buckets import IGNORED, Batch, Buckets, ladder

_PREFERRED_WIDTH = 512  # short examples share rows of this width, so that most batches differ in rows only
_SEGMENTS = "optimum_gaudi_segments"


class Example(NamedTuple):
    row: int
    start: int
    length: int


class UnpackableError(ValueError):
    pass


def find_examples(batch: Batch) -> list[Example]:
    """Each row's tokens up to its last label. What comes later cannot reach the loss."""
    labelled = batch["labels"] != IGNORED
    labelled[:, 0] = False  # nothing predicts it
    real = batch["attention_mask"].bool() if "attention_mask" in batch else torch.ones_like(labelled)
    starts, counts = real.int().argmax(1), real.sum(1)
    columns = torch.arange(real.shape[1])
    if not torch.equal(real, (columns >= starts[:, None]) & (columns < (starts + counts)[:, None])):
        raise UnpackableError("its attention mask has holes")
    if (labelled[:, 1:] & ~(real[:, 1:] & real[:, :-1])).any():
        raise UnpackableError(
            "padding has labels, or predicts one (set the labels of padding, and of the first token after it, to -100)"
        )
    ends = (labelled * (columns + 1)).amax(1)
    found = enumerate(zip(starts.tolist(), ends.tolist(), strict=True))
    return [Example(row, start, end - start) for row, (start, end) in found if end] or [Example(0, int(starts[0]), 1)]


@dataclass(frozen=True)
class Arrangement:
    rows: list[list[Example]]
    width: int


def tightest(examples: list[Example], widest: int, attention_width: int) -> Arrangement:
    """The cheapest even spread. At `attention_width`, attention costs as much as the rest of a position."""
    options = []
    for number in range(1, len(examples) + 1):
        rows: list[list[Example]] = [[] for _ in range(number)]
        loads = [0] * number
        for example in _longest_first(examples):
            emptiest = loads.index(min(loads))
            rows[emptiest].append(example)
            loads[emptiest] += example.length
        if max(loads) <= widest:
            options.append(Arrangement(rows, max(loads)))
        if max(loads) == max(example.length for example in examples):  # more rows cannot be narrower
            break
    return min(options, key=lambda option: len(option.rows) * option.width * (attention_width + option.width))


def bucketed(examples: list[Example], widest: int, buckets: Buckets, row_multiple: int = 1) -> Arrangement:
    """First fit into rows whose number and width come from a small set."""
    lengths = [example.length for example in examples]
    needed = max(*lengths, min(sum(lengths) // row_multiple, _PREFERRED_WIDTH, max(buckets.lengths, default=widest)))
    width = min(buckets.length(needed), widest)
    rows: list[list[Example]] = []
    room: list[int] = []
    for example in _longest_first(examples):
        place = next((index for index, free in enumerate(room) if free >= example.length), len(rows))
        if place == len(rows):
            rows, room = [*rows, []], [*room, width]
        rows[place].append(example)
        room[place] -= example.length
    number = row_multiple * next(size for size in ladder() if size * row_multiple >= len(rows))
    return Arrangement(rows + [[] for _ in range(number - len(rows))], width)


def _longest_first(examples: list[Example]) -> list[Example]:
    return sorted(examples, key=lambda example: -example.length)


def pack(batch: Batch, arrangement: Arrangement, restart_positions: bool = True) -> Batch:
    """The packed batch. The segments number the examples of a row, and become the mask on the device."""
    shape, first = (len(arrangement.rows), arrangement.width), arrangement.rows[0][0]
    tokens = batch["input_ids"].new_full(shape, int(batch["input_ids"][first.row, first.start]))
    labels = batch["labels"].new_full(shape, IGNORED)
    positions, segments = torch.zeros(shape, dtype=torch.long), torch.zeros(shape, dtype=torch.int32)
    for row, examples in enumerate(arrangement.rows):
        begin = 0
        for number, (source, start, length) in enumerate(examples, 1):
            end = begin + length
            tokens[row, begin:end] = batch["input_ids"][source, start : start + length]
            labels[row, begin + 1 : end] = batch["labels"][source, start + 1 : start + length]
            positions[row, begin:end] = torch.arange(length) + (0 if restart_positions else start)
            segments[row, begin:end] = number
            begin = end
    return {"input_ids": tokens, "labels": labels, "position_ids": positions, _SEGMENTS: segments}


def with_mask(batch: Batch, additive_dtype: torch.dtype | None) -> Mapping[str, object]:
    """Turn the segments into a causal mask within each example, where the batch is and without reading it back."""
    if _SEGMENTS not in batch:
        return batch
    batch = dict(batch)
    segments = batch.pop(_SEGMENTS)
    columns = torch.arange(segments.shape[1], device=segments.device)
    allowed = ((segments[:, :, None] == segments[:, None, :]) & (columns[:, None] >= columns))[:, None]
    if additive_dtype is not None:
        allowed = additive_mask(allowed, additive_dtype)
    return {**batch, "attention_mask": allowed, "use_cache": False}
