"""What a position may attend to, in a form whose size is linear in the length of a row."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .group import Group

_MOST_QUERIES = 1024  # in one tile
Rule = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]  # transformers' mask_function


class Visibility(NamedTuple):
    """Each tensor has a value for each position of the whole batch."""

    attended: torch.Tensor  # whether others may attend to it
    segments: torch.Tensor  # it attends only within its own run of equal values
    steps: torch.Tensor  # its index, as a layer's rule is to see it

    @classmethod
    def of(cls, attended: torch.Tensor, segments: torch.Tensor | None = None) -> "Visibility":
        """Steps count from a row's first real token, as the chunks of chunked attention do."""
        steps = torch.arange(attended.shape[1]) - (attended.cumsum(1) == 0).sum(1, keepdim=True)
        return cls(attended, torch.zeros_like(steps) if segments is None else segments, steps)

    @classmethod
    def of_packed(cls, position_ids: torch.Tensor) -> "Visibility":
        """By transformers' rule, an example begins wherever the positions do not go on by one."""
        begins = position_ids.diff(dim=1, prepend=position_ids[:, :1] - 1) != 1
        return cls(torch.ones_like(begins), begins.cumsum(1), position_ids)

    @property
    def is_causal(self) -> bool:
        """Whether nothing hides an earlier position."""
        return bool(self.attended.all() and (self.segments == self.segments[:, :1]).all())


class Rows:
    """The whole batch of one call of the decoder."""

    def __init__(self, group: Group, on_host: Visibility, on_device: Visibility, any_shape: bool) -> None:
        """`any_shape` says that a new shape costs the device nothing."""
        self.group, self.on_host, self.on_device, self.any_shape = group, on_host, on_device, any_shape
        self.length, self.is_causal = on_host.attended.shape[1], on_host.is_causal
        self.dense: torch.Tensor | None = None  # a square mask that the caller has made for all layers


@dataclass(eq=False)
class LayerMask:
    """What a layer is given in place of a mask. It outlives the call, for the recompute of a checkpoint."""

    rows: Rows
    rule: Rule
    window: int | None = None  # the most positions that the rule lets a query see
    dense: torch.Tensor | None = None  # a square mask that the caller has made, in place of all the rest

    @property
    def is_causal(self) -> bool:
        return self.rows.is_causal and self.rows.length <= (self.window or self.rows.length)

    def tiles(self, finite: bool) -> Iterator[tuple[slice, slice]]:
        """Runs of queries, each with the keys that it can see.

        Under a `finite` mask, a padded query that may see nothing takes the mean of all keys, later ones too.
        """
        length, (attended, segments, _) = self.rows.length, self.rows.on_host
        size = min(self.rows.group.share(length), _MOST_QUERIES)
        for start in range(0, length, size):
            queries = slice(start, min(start + size, length))
            first = max(start - (self.window or length) + 1, 0)
            if self.rows.any_shape:
                first = max(first, int((segments == segments[:, start, None]).int().argmax(1).min()))
            blind = finite and not attended[:, queries].all()
            yield queries, slice(0, length) if blind else slice(first, queries.stop)

    def allowed(self, queries: slice, keys: slice) -> torch.Tensor:
        """Of shape (rows, 1, queries, keys)."""
        attended, segments, steps = (values[:, None] for values in self.rows.on_device)
        rows = torch.arange(len(steps), device=steps.device).view(-1, 1, 1, 1)
        by_rule = self.rule(rows, rows[:1], steps[..., queries, None], steps[..., None, keys])
        return by_rule & attended[..., None, keys] & (segments[..., queries, None] == segments[..., None, keys])
