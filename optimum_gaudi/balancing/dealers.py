"""Two ways to cut examples into passes: for a model that packs its batches, and for one that computes padding."""

import heapq
from abc import ABC, abstractmethod
from bisect import bisect_right, insort
from dataclasses import dataclass, replace
from math import ceil, sqrt

from ..batching.packing import PREFERRED_WIDTH, Example, Planner, Room
from .sizes import MicroBatch, Pass, Size

_FREE_MASK = 2048  # up to this width, a row's mask takes no memory to speak of
_NARROWEST = 128  # below that, a bucket saves too little to be worth its compilation


@dataclass
class Pool:
    """The examples that some replicas share out among themselves."""

    replicas: list[int]
    examples: list[Size]


@dataclass(frozen=True)
class Dealer(ABC):
    planner: Planner
    room: Room  # the step's largest micro-batch
    most_rows: int  # of a pass, as the trainer's step gets it

    @abstractmethod
    def deal(self, pools: list[Pool], most: int) -> list[Pass] | None:
        """Empties the pools into at most so many passes, or gives None."""

    @abstractmethod
    def cost(self, share: list[Size], room: Room) -> float:
        """In the unit of `Planner.cost`."""

    @abstractmethod
    def cost_as_it_is(self, batch: MicroBatch) -> float: ...

    @abstractmethod
    def filled_rows(self, rows: int) -> int:
        """The number to which buckets bring a pass's rows."""


class PackedDealer(Dealer):
    """Makes one pass after the other. Each is as large as its longest example, or as an even part of what is left."""

    def deal(self, pools: list[Pool], most: int) -> list[Pass] | None:
        passes: list[Pass] = []
        for pool in pools:
            pool.examples.sort(key=_positions)
        while waiting := [pool for pool in pools if pool.examples]:
            if len(passes) == most:
                return None
            per_replica = max(sum(map(_positions, pool.examples)) / len(pool.replicas) for pool in waiting)
            rows = max(len(pool.examples) * len(pool.examples[0].lengths) / len(pool.replicas) for pool in waiting)
            left = max(ceil(per_replica / self._capacity(self.room)), ceil(rows / self.most_rows))
            if left == 1 and (last := self._all_at_once(pools)):
                return [*passes, self._tightened(last)]
            room, level = self._level(waiting, left)
            shares = {replica: share for pool in pools for replica, share in self._fill(pool, room, level).items()}
            passes.append(self._tightened(Pass(room, shares)))
        return passes

    def _work(self, example: Size) -> float:
        """With buckets only the shape counts, so it is filled by positions."""
        square = 0 if self.planner.buckets else example.positions / len(example.lengths) / 2
        return example.positions * (self.planner.attention_width + square)

    def _capacity(self, room: Room) -> int:
        """The positions that several examples can take together."""
        if room.rows > 1 or room.width <= _FREE_MASK:
            return room.rows * room.width
        # One example alone had no mask, and causal attention skipped half of the square.
        half, limit = self.planner.attention_width / 2, room.width * (self.planner.attention_width + room.width / 2)
        width = int(sqrt(half * half + limit) - half)
        return self.planner.buckets.below(width) if self.planner.buckets else width

    def _fits(self, share: list[Size], room: Room) -> bool:
        """One example does, as every room is made for the longest."""
        return len(share) < 2 or (sum(map(_positions, share)) <= self._capacity(room) and room.holds(_rows(share)))

    def _level(self, pools: list[Pool], passes_left: int) -> tuple[Room, float]:
        """The room of the next pass, and the work up to which it is filled."""
        if passes_left == 1:  # an even split did not fit, but a tight one may
            return self.room, float("inf")
        if self.planner.buckets:
            even = max(sum(map(_positions, pool.examples)) / len(pool.replicas) for pool in pools) / passes_left
            return self._bucket(ceil(even), [example for pool in pools for example in pool.examples]), float("inf")
        even = max(sum(map(self._work, pool.examples)) / len(pool.replicas) for pool in pools) / passes_left
        return self.room, max(even, *(self._work(pool.examples[-1]) for pool in pools))

    def _bucket(self, positions: int, examples: list[Size]) -> Room:
        """The usual shape for so many positions, which any one of the examples fits."""
        assert self.planner.buckets is not None, "without them any shape will do"
        longest = max(max(example.lengths) for example in examples)
        wanted = max(longest, min(positions, PREFERRED_WIDTH), _NARROWEST)
        width = min(self.planner.buckets.length(wanted), self.room.width)
        rows = self.planner.rows_for(max(ceil(positions / width), len(examples[0].lengths)))
        return Room(min(rows, self.room.rows), width)

    def _tightened(self, dealt: Pass) -> Pass:
        """With a room in which no rank's packing adds filler beyond what the fullest one needs."""
        room, shares = dealt.room, dealt.shares.values()
        most = max(sum(map(_positions, share)) for share in shares)
        if self.planner.buckets:
            smaller = self._bucket(most, [example for share in shares for example in share])
            if smaller.rows * smaller.width < room.rows * room.width and all(self._fits(s, smaller) for s in shares):
                room = smaller
            return Pass(room._replace(exact=room.width <= _FREE_MASK), dealt.shares)
        attention = self.planner.attention_width
        allowed = most * (attention + most) <= room.rows * room.width * (attention + room.width)
        narrow = most <= min(_FREE_MASK, self.planner.window) and self.planner.row_multiple == 1
        return Pass(Room(1, max(most, 1)), dealt.shares) if allowed and narrow else dealt

    def _fill(self, pool: Pool, room: Room, level: float) -> dict[int, list[Size]]:
        """Again and again, the emptiest replica takes the largest example that it has space for."""
        waiting, capacity = pool.examples, self._capacity(room)
        shares: dict[int, list[Size]] = {replica: [] for replica in pool.replicas}
        loads = [(0.0, 0, replica) for replica in pool.replicas]
        while loads and waiting:
            work, positions, replica = heapq.heappop(loads)
            share, fitting = shares[replica], len(waiting)
            if share:
                fitting = bisect_right(waiting, capacity - positions, key=_positions)
                fitting = bisect_right(waiting, level - work, hi=fitting, key=self._work)
            if fitting and (len(share) + 1) * len(waiting[0].lengths) <= self.most_rows:
                share.append(taken := waiting.pop(fitting - 1))
                heapq.heappush(loads, (work + self._work(taken), positions + taken.positions, replica))
        for share in shares.values():
            while not self._fits(share, room):  # an example cannot be split over two rows
                insort(waiting, share.pop(), key=_positions)
        return shares

    def _all_at_once(self, pools: list[Pool]) -> Pass | None:
        """Longest first, each to the emptiest replica."""
        shares: dict[int, list[Size]] = {replica: [] for pool in pools for replica in pool.replicas}
        for pool in pools:
            loads = [(0.0, replica) for replica in pool.replicas]
            for example in reversed(pool.examples):
                if not loads:
                    return None
                work, replica = heapq.heappop(loads)
                shares[replica].append(example)
                if (len(shares[replica]) + 1) * len(example.lengths) <= self.most_rows:
                    heapq.heappush(loads, (work + self._work(example), replica))
        return Pass(self.room, shares) if all(self._fits(share, self.room) for share in shares.values()) else None

    def cost(self, share: list[Size], room: Room | None) -> float:
        if not (self.planner.buckets and (rows := _rows(share))):
            return sum(map(self._work, share))
        if room and room.exact:
            return room.rows * room.width * (self.planner.attention_width + room.width)
        return self.planner.cost(replace(self.planner, room=room).arrange(rows, len(rows), masked=False))

    def cost_as_it_is(self, batch: MicroBatch) -> float:
        return self.cost(batch.examples, None)

    def filled_rows(self, rows: int) -> int:
        return self.most_rows


class PaddedDealer(Dealer):
    """Puts examples of like width together, and cuts their order where the largest share costs least."""

    def deal(self, pools: list[Pool], most: int) -> list[Pass] | None:
        for pool in pools:
            pool.examples.sort(key=lambda example: -example.width)
        needed = max(ceil(len(self._cut(pool.examples, float("inf"))) / len(pool.replicas)) for pool in pools)
        if needed > most:
            return None
        passes = [Pass(self.room, {}) for _ in range(needed)]
        for pool in pools:
            count = len(pool.replicas)
            shares = self._evenly(pool.examples, needed * count)
            # Those of the last pass need not be as large as the widest example has made the others.
            earlier, last = shares[: (needed - 1) * count], shares[(needed - 1) * count :]
            shares = earlier + self._evenly([example for share in last for example in share], count)
            shares.sort(key=lambda share: -self.cost(share, self.room))
            for at in range(needed * count):
                passes[at // count].shares[pool.replicas[at % count]] = shares[at] if at < len(shares) else []
        return passes

    def _evenly(self, widest_first: list[Size], count: int) -> list[list[Size]]:
        low, high = 0.0, self._cost(self.room.rows, self.room.width)
        best = self._cut(widest_first, float("inf"))
        while high - low > 0.002 * high and low < high - 1:
            level = (low + high) / 2
            if len(shares := self._cut(widest_first, level)) <= count:
                best, high = shares, level
            else:
                low = level
        return best

    def _cut(self, widest_first: list[Size], level: float) -> list[list[Size]]:
        shares, start = [], 0
        while start < len(widest_first):
            width, each = widest_first[start].width, len(widest_first[start].lengths)
            width = self.planner.buckets.length(width) if self.planner.buckets else width
            rows = int(min(self.room.rows * self.room.width // width, self.most_rows, level / self._cost(1, width)))
            if self.planner.buckets:
                rows = self.room.rows * 2 ** max((rows // self.room.rows).bit_length() - 1, 0)
            shares.append(widest_first[start : (start := start + max(rows // each, 1))])
        return shares

    def _cost(self, rows: int, width: int) -> float:
        return rows * width * (self.planner.attention_width + width)

    def _cost_in_buckets(self, rows: int, width: int) -> float:
        buckets = self.planner.buckets
        return self._cost(self.filled_rows(rows), buckets.length(width)) if buckets else self._cost(rows, width)

    def cost(self, share: list[Size], room: Room) -> float:
        return self._cost_in_buckets(len(share) * len(share[0].lengths), share[0].width) if share else 0

    def cost_as_it_is(self, batch: MicroBatch) -> float:
        return self._cost_in_buckets(batch.rows, batch.width)

    def filled_rows(self, rows: int) -> int:
        return self.room.rows * 2 ** (ceil(rows / self.room.rows) - 1).bit_length()


def _positions(example: Size) -> int:
    return example.positions


def _rows(share: list[Size]) -> list[Example]:
    lengths = (length for example in share for length in example.lengths)
    return [Example(row, 0, length) for row, length in enumerate(lengths) if length]
