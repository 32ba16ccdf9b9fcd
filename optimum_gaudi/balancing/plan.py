"""Plans one optimizer step: which replica runs which examples in which pass. It depends on the sizes alone."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..batching.packing import PREFERRED_WIDTH, Planner, Room
from .dealer import Cluster, Dealer, Pool
from .packed import PackedDealer
from .padded import PaddedDealer
from .sizes import MicroBatch, Pass

Step = list[list[MicroBatch]]  # by replica

# A packed pass has this many times the rows of a micro-batch at most. They are padded around the decoder's blocks,
# and one hidden state for so many positions is still less than a block's backward pass holds.
_MOST_ROWS = 8
_PASS_OVERHEAD = 128  # in positions: each pass reads all weights, and perhaps gathers them
_LEAST_GAIN = 0.01
# Rough rates, by which to judge an exchange between nodes. All of it goes through the one that holds the job's store.
_OPERATIONS_PER_SECOND, _BYTES_PER_SECOND, _BYTES_PER_POSITION = 3e14, 1e9, 2 * 24


@dataclass(frozen=True)
class Plan:
    passes: list[Pass]
    dealer: Dealer


def plan_step(step: Step, planner: Planner, packs: bool, cluster: Cluster) -> Plan | None:
    """None if the step is as good as it is. `packs` says that a pass will compute no padding, in the head either."""
    room, count = largest_room(step, planner), len(step[0])
    groups = [[*range(len(step))]] if pays_across_nodes(step, cluster) else cluster.nodes
    pools = [Pool(group, [e for at in group for batch in step[at] for e in batch.examples]) for group in groups]
    most_rows, rows_each = room.rows * min(2 * count, _MOST_ROWS), len(pools[0].examples[0].lengths)
    dealer = (PackedDealer if packs else PaddedDealer)(planner, cluster, room, most_rows, rows_each)
    if not (passes := dealer.deal(pools, count)):
        return None
    after = [[dealer.cost(shares[replica], room) for room, shares in passes] for replica in range(len(step))]
    before = [[dealer.cost_as_it_is(batch) for batch in batches] for batches in step]
    overhead = _PASS_OVERHEAD * (planner.attention_width + min(room.width, PREFERRED_WIDTH))
    old, new = (slowest(each, cluster.meets_each_pass) + overhead * len(each[0]) for each in (before, after))
    return Plan(passes, dealer) if new < (1 - _LEAST_GAIN) * old else None


def slowest(costs: Sequence[Sequence[float]], meets_each_pass: bool) -> float:
    """What a step takes, from the cost of each rank's passes."""
    return sum(map(max, zip(*costs, strict=False))) if meets_each_pass else max(map(sum, costs))


def largest_room(step: Step, planner: Planner) -> Room:
    """As wide as the widest micro-batch, and with no more positions or attention than the largest has."""
    shapes = {(batch.rows, planner.width_for(batch.width)) for batches in step for batch in batches}
    widest = max(width for _, width in shapes)
    positions = max(rows * width for rows, width in shapes)
    cost = max(planner.padded_cost(rows, width) for rows, width in shapes)
    return Room(min(positions // widest, cost // planner.padded_cost(1, widest)), widest)


def pays_across_nodes(step: Step, cluster: Cluster) -> bool:
    """Whether the time by which the fullest node would be late exceeds that of sending all examples."""
    if len(cluster.nodes) == 1:
        return True

    def per_replica(replicas: Iterable[int]) -> float:
        totals = [sum(e.positions for batch in step[replica] for e in batch.examples) for replica in replicas]
        return sum(totals) / len(totals)

    even = per_replica(range(len(step)))
    late = (max(map(per_replica, cluster.nodes)) - even) * 6 * cluster.parameters / _OPERATIONS_PER_SECOND
    return late > even * len(step) * _BYTES_PER_POSITION / _BYTES_PER_SECOND
