"""Deals for a model that computes padding, so that a share costs its rows times the widest of them."""

from collections import defaultdict
from math import ceil, inf

from ..batching.packing import Room
from .dealer import Dealer, Pool
from .sizes import MicroBatch, Pass, Size


class PaddedDealer(Dealer):
    """Puts examples of like width together, and cuts their order where the largest share costs least."""

    def deal(self, pools: list[Pool], most: int) -> list[Pass] | None:
        for pool in pools:
            pool.examples.sort(key=lambda example: -example.width)
        needed = max(ceil(len(self._cut(pool.examples, inf)) / len(pool.replicas)) for pool in pools)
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
        totals = defaultdict[int, float](float)
        return [self._handed_out(dealt, pools, totals) for dealt in passes]

    def _evenly(self, widest_first: list[Size], count: int) -> list[list[Size]]:
        low, high = 0.0, float(self.planner.padded_cost(self.room.rows, self.room.width))
        best = self._cut(widest_first, inf)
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
            width = self.planner.width_for(widest_first[start].width)
            affordable = level / self.planner.padded_cost(1, width)
            rows = int(min(self.room.rows * self.room.width // width, self.most_rows, affordable))
            if self.planner.buckets:
                rows = self.room.rows * 2 ** max((rows // self.room.rows).bit_length() - 1, 0)
            shares.append(widest_first[start : (start := start + max(rows // self.rows_each, 1))])
        return shares

    def _cost_in_buckets(self, rows: int, width: int) -> float:
        filled = self.filled_rows(rows) if self.planner.buckets else rows
        return self.planner.padded_cost(filled, self.planner.width_for(width))

    def cost(self, share: list[Size], room: Room) -> float:
        return self._cost_in_buckets(len(share) * self.rows_each, share[0].width) if share else 0

    def cost_as_it_is(self, batch: MicroBatch) -> float:
        return self._cost_in_buckets(batch.rows, batch.width)

    def filled_rows(self, rows: int) -> int:
        return self.room.rows * 2 ** (ceil(rows / self.room.rows) - 1).bit_length()
