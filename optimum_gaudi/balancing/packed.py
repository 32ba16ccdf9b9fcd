"""Deals for a model that packs its batches, so that a share costs what its examples add up to."""

import heapq
from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from math import ceil, inf, sqrt
from operator import attrgetter

from ..batching.packing import PREFERRED_WIDTH, Arrangement, Example, Room
from .dealer import Dealer, Pool
from .sizes import MicroBatch, Pass, Size

_FREE_MASK = 2048  # up to this width, a row's mask takes no memory to speak of
_NARROWEST = 128  # below that, a bucket saves too little to be worth its compilation
_positions: Callable[[Size], int] = attrgetter("positions")


class _Waiting:
    """The examples of a pool that no pass has yet, smallest first, with their totals."""

    def __init__(self, pool: Pool, work_of: Callable[[Size], float]) -> None:
        self.replicas, self.examples, self.work_of = pool.replicas, sorted(pool.examples, key=_positions), work_of
        self.positions, self.work = sum(map(_positions, self.examples)), sum(map(work_of, self.examples))

    def take(self, index: int) -> Size:
        self._count(example := self.examples.pop(index), -1)
        return example

    def put_back(self, example: Size) -> None:
        insort(self.examples, example, key=_positions)
        self._count(example, 1)

    def _count(self, example: Size, sign: int) -> None:
        self.positions += sign * example.positions
        self.work += sign * self.work_of(example)


class PackedDealer(Dealer):
    """Makes one pass after the other. Each is as large as its longest example, or as an even part of what is left."""

    def deal(self, pools: list[Pool], most: int) -> list[Pass] | None:
        everyones, passes = [_Waiting(pool, self._work) for pool in pools], list[Pass]()
        totals = defaultdict[int, float](float)
        while left := [waiting for waiting in everyones if waiting.examples]:
            if len(passes) == most:
                return None
            needed = max(map(self._passes_needed, left))
            if needed == 1 and (last := self._last_pass(everyones, totals)):
                return [*passes, self._handed_out(self._tightened(last), pools, totals)]
            # If an even split did not fit into one pass, a tight one may.
            room, level = self._level(left, needed) if needed > 1 else (self.room, inf)
            shares = {at: share for waiting in everyones for at, share in self._fill(waiting, room, level).items()}
            passes.append(self._handed_out(self._tightened(Pass(room, shares)), pools, totals))
        return passes

    def _work(self, example: Size) -> float:
        """With buckets only the shape counts, so it is filled by positions."""
        square = 0 if self.planner.buckets else example.positions / self.rows_each / 2
        return example.positions * (self.planner.attention_width + square)

    def _work_with_head(self, example: Size) -> float:
        head = 0 if self.planner.buckets else example.labels * self.cluster.head_share * self.planner.attention_width
        return self._work(example) + head

    def _capacity(self, room: Room) -> int:
        """The positions that several examples can take together."""
        if room.rows > 1 or room.width <= _FREE_MASK:
            return room.rows * room.width
        # One example alone needs no mask, and causal attention skips half of its square. A shared row may cost as much.
        half, limit = self.planner.attention_width / 2, room.width * (self.planner.attention_width + room.width / 2)
        width = int(sqrt(half * half + limit) - half)
        return max(self.planner.buckets.below(width), 1) if self.planner.buckets else width

    def _fits(self, share: list[Size], room: Room) -> bool:
        """One example does, as every room is made for the longest."""
        return len(share) < 2 or (sum(map(_positions, share)) <= self._capacity(room) and room.holds(_rows(share)))

    def _passes_needed(self, waiting: _Waiting) -> int:
        by_rows = len(waiting.examples) / (self.most_rows // self.rows_each)
        return ceil(max(waiting.positions / self._capacity(self.room), by_rows) / len(waiting.replicas))

    def _level(self, left: list[_Waiting], passes: int) -> tuple[Room, float]:
        """The room of the next pass, and the work up to which it is filled."""
        largest = max((waiting.examples[-1] for waiting in left), key=_positions)
        if self.planner.buckets:
            even = max(waiting.positions / len(waiting.replicas) for waiting in left) / passes
            return self._bucket(ceil(even), largest.positions), inf
        even = max(waiting.work / len(waiting.replicas) for waiting in left) / passes
        return self.room, max(even, self._work(largest))

    def _bucket(self, positions: int, longest: int) -> Room:
        """The usual shape for so many positions."""
        assert self.planner.buckets is not None, "without them any shape will do"
        wanted = max(longest, min(positions, PREFERRED_WIDTH), _NARROWEST)
        width = min(self.planner.buckets.length(wanted), self.room.width)
        return Room(min(self.planner.rows_for(max(ceil(positions / width), self.rows_each)), self.room.rows), width)

    def _fill(self, waiting: _Waiting, room: Room, level: float) -> dict[int, list[Size]]:
        """Again and again, the emptiest replica takes the largest example that it has space for."""
        shares: dict[int, list[Size]] = {replica: [] for replica in waiting.replicas}
        loads, capacity = [(0.0, 0, replica) for replica in waiting.replicas], self._capacity(room)
        while loads and waiting.examples:
            work, positions, replica = heapq.heappop(loads)
            share, fitting = shares[replica], len(waiting.examples)
            if share:
                fitting = bisect_right(waiting.examples, capacity - positions, key=_positions)
                fitting = bisect_right(waiting.examples, level - work, hi=fitting, key=self._work)
            if fitting and (len(share) + 1) * self.rows_each <= self.most_rows:
                share.append(taken := waiting.take(fitting - 1))
                heapq.heappush(loads, (work + self._work(taken), positions + taken.positions, replica))
        for share in shares.values():
            while not self._fits(share, room):  # an example cannot be split over two rows
                waiting.put_back(share.pop())
        return shares

    def _last_pass(self, everyones: list[_Waiting], totals: dict[int, float]) -> Pass | None:
        """Ranks that only meet at its end can make up in it for the earlier ones, unless all have one shape."""
        makes_up = not (self.cluster.meets_each_pass or self.planner.buckets)
        return (self._all_at_once(everyones, totals) if makes_up else None) or self._all_at_once(everyones, {})

    def _all_at_once(self, everyones: list[_Waiting], so_far: dict[int, float]) -> Pass | None:
        """Longest first, each to the emptiest replica."""
        shares: dict[int, list[Size]] = {replica: [] for waiting in everyones for replica in waiting.replicas}
        for waiting in everyones:
            loads = sorted((so_far.get(replica, 0.0), replica) for replica in waiting.replicas)
            for example in reversed(waiting.examples):
                work, replica = heapq.heappop(loads)
                shares[replica].append(example)
                if (len(shares[replica]) + 1) * self.rows_each <= self.most_rows:
                    heapq.heappush(loads, (work + self._work_with_head(example), replica))
        return Pass(self.room, shares) if all(self._fits(share, self.room) for share in shares.values()) else None

    def _tightened(self, dealt: Pass) -> Pass:
        """With a room in which no rank's packing adds filler beyond what the fullest one needs."""
        room, shares = dealt.room, dealt.shares.values()
        most = max(sum(map(_positions, share)) for share in shares)
        if self.planner.buckets:
            smaller = self._bucket(most, max(max(example.lengths) for share in shares for example in share))
            if smaller.rows * smaller.width < room.rows * room.width and all(self._fits(s, smaller) for s in shares):
                room = smaller
            return Pass(room._replace(exact=room.width <= _FREE_MASK), dealt.shares)
        allowed = self.planner.is_within(1, most, room)
        narrow = most <= min(_FREE_MASK, self.planner.window) and self.planner.row_multiple == 1
        return Pass(Room(1, max(most, 1)), dealt.shares) if allowed and narrow else dealt

    def cost(self, share: list[Size], room: Room | None) -> float:
        if not (self.planner.buckets and share):
            return sum(map(self._work_with_head, share))
        if room and room.exact:
            return self.planner.cost(Arrangement([[]] * room.rows, room.width, len(share) * self.rows_each > room.rows))
        rows = _rows(share) or [Example(0, 0, 1)]
        return self.planner.cost(replace(self.planner, room=room).arrange(rows, len(rows), masked=False))

    def cost_as_it_is(self, batch: MicroBatch) -> float:
        return self.cost(batch.examples, None)

    def filled_rows(self, rows: int) -> int:
        return self.room.rows if rows <= self.room.rows else self.most_rows


def _rows(share: list[Size]) -> list[Example]:
    lengths = (length for example in share for length in example.lengths)
    return [Example(row, 0, length) for row, length in enumerate(lengths) if length]
