"""Cuts a collated batch into its examples, and joins examples into a batch, all on the host."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from ..batching.buckets import IGNORED, Batch
from ..batching.calls import UnsuitableError

_FILLER_WIDTH = 16


class Form(NamedTuple):
    """What a trainer's batches hold."""

    rows_each: int = 1  # of an example. With two, a batch has all first rows, and then all second ones
    targets: str = "labels"  # says which positions the loss is on
    per_example: tuple[str, ...] = ()  # optional inputs with one value for each
    by_rows: bool = False  # whether the loss is a mean over a micro-batch's examples, or else a sum over tokens

    def cut(self, batch: Mapping[str, object]) -> list[Batch]:
        """Without the padding on the right. That on the left stays, as it sets the tokens' positions."""
        columns, values = self._checked(batch)
        used = columns["attention_mask"].bool() | self.labelled(columns)
        ends = (used * torch.arange(1, used.shape[1] + 1)).amax(1).view(self.rows_each, -1).amax(0).tolist()
        return [
            {key: column[place :: len(ends), :end].clone() for key, column in columns.items()}
            | {key: value[place : place + 1].clone() for key, value in values.items()}
            for place, end in enumerate(ends)
        ]

    def _checked(self, batch: Mapping[str, object]) -> tuple[Batch, Batch]:
        tensors = {key: value for key, value in batch.items() if isinstance(value, torch.Tensor)}
        tokens, names = tensors.get("input_ids"), ("input_ids", "attention_mask", self.targets)
        if tokens is None or tokens.ndim != 2 or self.targets not in tensors or len(tokens) % self.rows_each:
            raise UnsuitableError(f"a batch has no rows of input_ids and {self.targets}")
        shapes = dict.fromkeys(names, tokens.shape) | dict.fromkeys(self.per_example, (len(tokens) // self.rows_each,))
        if odd := [key for key in batch if key not in tensors or tensors[key].shape != shapes.get(key)]:
            raise UnsuitableError(f"a batch holds other inputs than tokens, mask and {self.targets} ({', '.join(odd)})")
        mask = tensors.setdefault("attention_mask", torch.ones_like(tokens))
        if not (mask.numel() and mask.eq(mask.bool()).all() and mask.any(1).all()):
            raise UnsuitableError("a row has no tokens, or its attention mask holds other values than 0 and 1")
        return {key: tensors[key] for key in names}, {key: tensors[key] for key in self.per_example if key in tensors}

    def labelled(self, batch: Batch) -> torch.Tensor:
        return batch[self.targets] != self._fill(self.targets, 0)

    def reads_padding(self, batch: Batch) -> bool:
        """Whether a padded position has a label or predicts one."""
        real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
        return bool((self.labelled(batch)[:, 1:] & ~(real[:, 1:] & real[:, :-1])).any())

    def join(self, examples: Sequence[Batch], pad_token: int) -> Batch:
        joined = {key: torch.cat([each[key] for each in examples]) for key in self.per_example if key in examples[0]}
        for key in ("input_ids", "attention_mask", self.targets):
            rows = [example[key][row] for row in range(self.rows_each) for example in examples]
            joined[key] = pad_sequence(rows, batch_first=True, padding_value=self._fill(key, pad_token))
        return joined

    def filler(self, example: Batch, widest: int) -> Batch:
        """A few of its tokens with no labels, for a replica that is dealt nothing and must still join the pass."""
        real = example["attention_mask"].bool()
        width = min(int(real.sum(1).min()), widest, _FILLER_WIDTH)
        first = real & (real.cumsum(1) <= width)
        cut = {key: example[key][first].view(-1, width) for key in ("input_ids", "attention_mask")}
        return example | cut | {self.targets: torch.full_like(cut["input_ids"], self._fill(self.targets, 0))}

    @staticmethod
    def _fill(key: str, pad_token: int) -> int:
        return {"input_ids": pad_token, "labels": IGNORED}.get(key, 0)
