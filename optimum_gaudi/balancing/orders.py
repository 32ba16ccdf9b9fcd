"""What each rank reports of a step, and what rank 0 tells it to do. Both travel as JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

from ..batching.packing import Planner
from .dealer import Cluster
from .plan import Plan, Step, plan_step
from .sizes import MicroBatch, Size

Name = tuple[int, int, int]  # of an example: its replica, its micro-batch there, and its place in that


class Report(TypedDict):
    objection: str | None  # why the step must stay as it is
    packs: bool
    batches: list[tuple[int, int, list[list[int]]]]  # rows, width, and each example's width, labels and lengths


class PassOrder(TypedDict):
    examples: list[Name]
    room: tuple[int, int, bool]
    filled_rows: int
    weight: float  # of the loss


class Order(TypedDict):
    objection: str | None
    passes: list[PassOrder]  # none if the step stays as it is
    sends: list[tuple[Name, int]]  # each with the replica that runs it


@dataclass(frozen=True)
class Dispatcher:
    """Rank 0's part."""

    planner: Planner
    cluster: Cluster
    tp_size: int
    by_rows: bool  # see `Form`

    def __call__(self, reports: Sequence[Report]) -> list[Order]:
        """One order for each rank's report."""
        objection = next(filter(None, (report["objection"] for report in reports)), None)
        step = [_micro_batches(replica, report) for replica, report in enumerate(reports[:: self.tp_size])]
        plan = None
        if objection is None and self._is_regular(step):
            plan = plan_step(step, self.planner, all(report["packs"] for report in reports), self.cluster)
        orders = [Order(objection=objection, passes=[], sends=[]) for _ in step]
        if plan is not None:
            self._write(orders, plan, len(step[0][0].examples))
        return [order for order in orders for _ in range(self.tp_size)]

    def _is_regular(self, step: Step) -> bool:
        """Under a mean over rows, the examples of a smaller micro-batch weigh more. With no labels the loss is NaN."""
        sizes = {len(batch.examples) for batches in step for batch in batches}
        labelled = any(example.labels for batches in step for batch in batches for example in batch.examples)
        return labelled and len({*map(len, step)}) == 1 and (len(sizes) == 1 or not self.by_rows)

    def _write(self, orders: list[Order], plan: Plan, per_batch: int) -> None:
        for room, shares in plan.passes:
            for replica, share in shares.items():
                rows = plan.dealer.filled_rows(sum(len(example.lengths) for example in share) or 1)
                weight = len(share) / per_batch if self.by_rows else float(bool(share))
                names = [example[:3] for example in share]
                orders[replica]["passes"].append(PassOrder(examples=names, room=room, filled_rows=rows, weight=weight))
                for name in names:
                    if name[0] != replica:
                        orders[name[0]]["sends"].append((name, replica))


def _micro_batches(replica: int, report: Report) -> list[MicroBatch]:
    return [
        MicroBatch(rows, width, [_size((replica, number, place), *own) for place, own in enumerate(examples)])
        for number, (rows, width, examples) in enumerate(report["batches"])
    ]


def _size(name: Name, width: int, labels: int, *lengths: int) -> Size:
    return Size(*name, width, labels, lengths, sum(lengths))
