"""A rank's share of a batch, and the weights that make the mean of the ranks' losses the loss of one process.

A weight multiplies both the loss and its `num_items_in_batch`. So it changes a loss that is a mean over this rank's
batch, and cancels in one that is divided by that count. We need not know which of the two a loss is.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from accelerate.utils import recursively_apply, send_to_device
from transformers.trainer_pt_utils import nested_concat, nested_detach

from .. import ranks

T = TypeVar("T")
Count = torch.Tensor | int | None  # stock's `num_items_in_batch`


@dataclass
class Share:
    rows: list[int] = field(default_factory=list)  # of each replica; it may be empty if all have as many
    tp_size: int = 1
    label_weight: torch.Tensor | float = 1.0  # on top of `row_weight`, for a loss that is a mean over labels
    unlabelled: torch.Tensor | None = None  # whether all the batch's labels are on other ranks
    settled: bool = False  # whether the loss has been given a count of labels, or their weight
    dealt_weight: float | None = None  # `row_weight` in a pass that balancing has made, whose `rows` no rank knows

    @property
    def uneven(self) -> bool:
        return len(set(self.rows)) > 1 or self.dealt_weight is not None

    @property
    def row_weight(self) -> float:
        """It is 0 for a filler."""
        if self.dealt_weight is not None:
            return self.dealt_weight
        return self.rows[ranks.rank() // self.tp_size] * len(self.rows) / sum(self.rows) if self.rows else 1.0

    @property
    def counts(self) -> bool:
        """Whether this rank adds to a sum over the examples."""
        return self.row_weight > 0 and ranks.rank() % self.tp_size == 0

    def count_by_rows(self, count: Count) -> Count:
        self.settled = True
        return count if count is None or self.row_weight in (0, 1) else cast(torch.Tensor, count) * self.row_weight

    def by_rows(self, loss: torch.Tensor) -> torch.Tensor:
        return loss * self.row_weight if self.row_weight else loss.nan_to_num() * 0

    def by_labels(self, loss: torch.Tensor) -> torch.Tensor:
        self.settled = True
        if self.unlabelled is not None:  # a mean over no labels is NaN, but its gradient is zero
            loss = torch.where(self.unlabelled & loss.isnan(), 0, loss)
        return loss * self.label_weight

    def note_labels(self, own: torch.Tensor, mean: torch.Tensor) -> None:
        """From the counts of labels on this rank and on the average one. They stay on the device."""
        self.label_weight = torch.where(own > 0, own / (mean * (self.row_weight or 1)), 1)
        self.unlabelled = (own == 0) & (mean > 0)

    def counted(self, batch: T) -> T:
        """The batch, without its rows if it is a filler."""
        if self.row_weight or not isinstance(batch, Mapping):
            return batch
        return cast(T, {key: value[:0] for key, value in batch.items() if torch.is_tensor(value) and value.ndim})

    def gather(self, device: torch.device, data: object, once: bool = False, lists: bool = False) -> object:
        """As `Accelerator.gather`, for any shapes and without fillers. With `once`, from one rank of each replica."""
        own = [send_to_device(nested_detach(data), "cpu")] if (self.counts if once else self.row_weight) else []
        everyones = [own] * ranks.world_size()
        if len(everyones) > 1:
            dist.all_gather_object(everyones, own)
        parts = [part for theirs in everyones for part in theirs]
        if isinstance(data, list) and (lists or not all(map(torch.is_tensor, data))):  # one object for each row
            return send_to_device([row for part in cast(list[list[object]], parts) for row in part], device)
        return send_to_device(reduce(nested_concat, recursively_apply(torch.atleast_1d, parts)), device)


def mean_over_ranks(values: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(total := values.to(torch.float32, copy=True))
    return total / ranks.world_size()
