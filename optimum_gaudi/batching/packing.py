"""Plans, on the host, how the positions that a batch needs fit into fewer."""

import heapq
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain
from typing import NamedTuple

import torch
from torch.autograd.function import FunctionCtx

from ..tensors import round_up
from .buckets import Buckets, coarse

PREFERRED_WIDTH = 512  # short examples share rows of this width, so that most batches differ in rows only


class Example(NamedTuple):
    """The run of positions that one row of the user's batch needs."""

    row: int
    start: int
    length: int
    shared: int = 0  # the first positions, which its followers have in common with it
    followers: tuple["Example", ...] = ()  # the rest of each comes after it in the packed row

    @property
    def size(self) -> int:
        """The packed positions that it takes, with its followers."""
        return self.length + sum(follower.length - self.shared for follower in self.followers)


def find_examples(needed: torch.Tensor) -> list[Example]:
    """From each row's first needed position to its last. With none, one is kept so that the model still runs."""
    starts, ends = needed.int().argmax(1), (needed * torch.arange(1, needed.shape[1] + 1)).amax(1)
    found = enumerate(zip(starts.tolist(), ends.tolist(), strict=True))
    return [Example(row, start, end - start) for row, (start, end) in found if end] or [Example(0, 0, 1)]


@dataclass(frozen=True)
class Arrangement:
    rows: list[list[Example]]
    width: int
    masked: bool  # false where the causal rule is enough

    @property
    def positions(self) -> int:
        return len(self.rows) * self.width

    @property
    def shares(self) -> bool:
        return any(example.followers for row in self.rows for example in row)

    def lengths(self) -> list[int]:
        """Of each example with its followers, and of each row's filler, row after row."""
        rows = ([example.size for example in row] for row in self.rows)
        return [length for row in rows for length in (*row, self.width - sum(row)) if length]


class Room(NamedTuple):
    """The shape of a batch that no arrangement may outgrow, in positions or in attention."""

    rows: int
    width: int
    exact: bool = False  # whether it is to be taken even if a smaller one would do, so that shapes stay few

    def holds(self, examples: list[Example]) -> bool:
        return _spread(sorted(examples, key=lambda example: -example.size), self.rows).width <= self.width


@dataclass(frozen=True)
class Planner:
    """Compares a fixed number of arrangements, each of which takes n log n to make."""

    window: int  # the widest row that examples can share
    attention_width: int  # at this width, attention over a row costs as much as the rest of a position
    buckets: Buckets | None
    row_multiple: int = 1
    room: Room | None = None  # for a pass that balancing has made, and whose examples it `holds`

    def arrange(self, examples: list[Example], most_rows: int, masked: bool) -> Arrangement:
        """`masked` says that some example has padding inside it, or followers."""
        examples = sorted(examples, key=lambda example: -example.size)
        longest = examples[0].size
        if self.room and self.room.exact and not any(example.followers for example in examples):
            shared = len(examples) > self.room.rows
            return Arrangement(_spread(examples, self.room.rows).rows, self.room.width, masked or shared)
        rows = min(self.rows_for(len(examples)), round_up(most_rows, self.row_multiple))
        alone = [[example] for example in sorted(examples)] + [[] for _ in range(rows - len(examples))]
        options = [Arrangement(alone, self.width_for(longest), masked)]
        if longest <= self.window:
            options += self._bucketed(examples, self.buckets) if self.buckets else self._tight(examples)
        if self.room and all(map(self._outgrows, options)):
            tight = _spread(examples, self.room.rows)
            options = [replace(tight, width=self.width_for(tight.width))]
        return min(options, key=self.cost)

    def _outgrows(self, option: Arrangement) -> bool:
        return self.room is not None and not self.is_within(len(option.rows), option.width, self.room)

    def is_within(self, rows: int, width: int, room: Room) -> bool:
        """In positions, and with attention's square counted."""
        cost, limit = self.padded_cost(rows, width), self.padded_cost(room.rows, room.width)
        return rows * width <= room.rows * room.width and cost <= limit

    def padded_cost(self, rows: int, width: int) -> int:
        """The `cost` of a batch of that shape which has a mask."""
        return rows * width * (self.attention_width + width)

    def width_for(self, length: int) -> int:
        return self.buckets.length(length) if self.buckets else length

    def cost(self, option: Arrangement) -> float:
        if self._outgrows(option):
            return float("inf")
        # Causal attention skips half of the square.
        return option.positions * (self.attention_width + option.width * (1 if option.masked else 0.5))

    def rows_for(self, needed: int) -> int:
        multiples = -(-needed // self.row_multiple)
        return self.row_multiple * (coarse(multiples) if self.buckets else multiples)

    def _tight(self, examples: list[Example]) -> list[Arrangement]:
        """The narrowest rows need the least attention, and wider ones fill more evenly."""
        most = sum(example.size for example in examples) // examples[0].size
        wanted = (most + 1, most, most - 1, most // 2, most // 4, most // 8 or -(-len(examples) // 2))
        numbers = {self.rows_for(max(number, 1)) for number in wanted}
        options = (_spread(examples, number) for number in sorted(numbers))
        return [option for option in options if option.width <= self.window]

    def _bucketed(self, examples: list[Example], buckets: Buckets) -> list[Arrangement]:
        total, longest = sum(example.size for example in examples), examples[0].size
        preferred = min(total // self.row_multiple, PREFERRED_WIDTH, max(buckets.lengths, default=self.window))
        wide = self._fitted(examples, buckets.length(max(longest, preferred)))
        # With so few rows, one that is half empty is a large share. Half as wide is worth a shape of its own then.
        # Followers bring wider shapes of their own, so they do without this one.
        if len(wide.rows) < 4 and not wide.shares and longest <= PREFERRED_WIDTH // 2 < wide.width:
            narrow = self._fitted(examples, buckets.length(PREFERRED_WIDTH // 2))
            return [narrow if narrow.positions <= 0.85 * wide.positions else wide]
        return [wide]

    def _fitted(self, examples: list[Example], width: int) -> Arrangement:
        width = min(width, self.window)
        number = self.rows_for(-(-sum(example.size for example in examples) // width))
        while (option := _spread(examples, number)).width > width:  # ends by twice the first number
            number = self.rows_for(number + 1)
        return Arrangement(option.rows, width, masked=True)


def _spread(longest_first: list[Example], number: int) -> Arrangement:
    """Each example goes to the emptiest row."""
    rows: list[list[Example]] = [[] for _ in range(number)]
    loads = [(0, row) for row in range(number)]
    for example in longest_first:
        load, row = loads[0]
        rows[row].append(example)
        heapq.heapreplace(loads, (load + example.size, row))
    return Arrangement(rows, max(loads)[0], masked=True)


class Sharing(NamedTuple):
    """What followers add to a `Packing`. Each tensor has a value for each packed position."""

    leaders: torch.Tensor  # the row of the example that its own follows, or else its own
    common: torch.Tensor  # whether it belongs to the followers too
    copies: torch.Tensor  # for the first, second and later followers: its index in the user's batch, or -1


class Packing(NamedTuple):
    """An arrangement as tensors. Indices count the positions of a batch row by row."""

    source: torch.Tensor  # for each packed position, its index in the user's batch
    segments: torch.Tensor  # for each packed position, its example's row in the user's batch, or -1 for filler
    attended: torch.Tensor  # for each packed position, whether others may attend to it
    position_ids: torch.Tensor
    target: torch.Tensor  # for each of the user's positions, the index of the nearest packed one from its row
    skipped: torch.Tensor  # for each of the user's positions, whether it is left out
    sharing: "Sharing | None" = None

    @classmethod
    def of(cls, arrangement: Arrangement, real: torch.Tensor, position_ids: torch.Tensor) -> "Packing":
        """`real` and `position_ids` are those of the user's batch."""
        placed = torch.zeros(len(real), 7, dtype=torch.long)
        for number, row in enumerate(arrangement.rows):
            offset = number * arrangement.width
            for leader in row:
                first = offset
                for place, example in enumerate((leader, *leader.followers)):
                    offset -= leader.shared if place else 0
                    values = [offset, example.start, example.length, leader.row, first, leader.shared, place]
                    placed[example.row] = torch.tensor(values)
                    offset += example.length
        offsets, starts, lengths, leaders, firsts, shared, places = placed.split(1, dim=1)
        steps = torch.arange(real.shape[1]) - starts
        kept = (steps >= 0) & (steps < lengths)
        steps = steps.minimum(lengths - 1).clamp(min=0)
        common = steps < shared
        target = torch.where(common, firsts, offsets) + steps
        own = kept & ~(common & (places > 0))
        indices = torch.arange(real.numel()).view(real.shape)

        def packed(values: torch.Tensor, filler: int, chosen: torch.Tensor = own) -> torch.Tensor:
            flat = values.new_full((arrangement.positions,), filler)
            return flat.index_put((target[chosen],), values.expand_as(real)[chosen]).view(-1, arrangement.width)

        sharing = None
        if arrangement.shares:
            copies = [packed(indices, -1, kept & common & (places == n + 1)) for n in range(int(places.max()))]
            sharing = Sharing(packed(leaders, -1), packed(common, False), torch.stack(copies))
        source, segments = packed(indices, int(indices[own][0])), packed(indices // real.shape[1], -1)
        return cls(source, segments, packed(real, True), packed(position_ids, 0), target, ~kept, sharing)

    def pack(self, values: torch.Tensor) -> torch.Tensor:
        """With followers, only for values that need no gradient."""
        return move(values, self.source, (self.target, self.skipped))

    def unpack(self, values: torch.Tensor) -> torch.Tensor:
        copies = self.sharing.copies if self.sharing else ()
        return move(values, self.target, (self.source, self.segments < 0), *((c.clamp(min=0), c < 0) for c in copies))

    def allowed(self) -> torch.Tensor:
        """The causal mask within each example, of shape (rows, 1, width, width)."""
        same = self.segments[:, :, None] == self.segments[:, None, :]
        if self.sharing:
            leaders, common, _ = self.sharing
            same |= (leaders[:, :, None] == leaders[:, None, :]) & common[:, None, :]
        return (same & self.attended[:, None, :]).tril()[:, None]


def move(values: torch.Tensor, indices: torch.Tensor, *ways_back: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    """Selects positions, and selects their gradients back. Some Gaudi releases lose sums at repeated indices.

    A way back has, for each position of `values`, an index into the result, and whether to ignore that.
    """
    return _Move.apply(values, indices, *chain(*ways_back))


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx, values: torch.Tensor, indices: torch.Tensor, *ways_back: torch.Tensor
    ) -> torch.Tensor:
        ctx.save_for_backward(*ways_back)
        return _select(values, indices).clone()  # not a view, which the model could not change in place

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved = ctx.saved_tensors  # type: ignore[attr-defined]
        parts = (
            _select(gradient, back).masked_fill(dropped.view(*dropped.shape, *[1] * (gradient.ndim - 2)), 0)
            for back, dropped in zip(saved[::2], saved[1::2], strict=True)
        )
        return reduce(torch.add, parts), None, *[None] * len(saved)


def _select(values: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return values.flatten(0, 1).index_select(0, indices.flatten()).unflatten(0, indices.shape)
