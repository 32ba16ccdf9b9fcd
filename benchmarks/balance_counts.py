"""Runs the trainer's own plan and packing for any number of ranks, on lengths alone."""

import json
import random
import time
from dataclasses import replace
from statistics import mean, median
from typing import NamedTuple

from optimum_gaudi.balancing.dealer import Cluster
from optimum_gaudi.balancing.orders import Dispatcher, Order, Report
from optimum_gaudi.batching.buckets import Buckets
from optimum_gaudi.batching.packing import Example, Planner, Room

STEPS, PER_NODE, WINDOW = 200, 8, 8192
PARAMETERS = 8 * 10**9  # only decides whether examples may leave their node
HEAD_SHARE = 0.21  # SmolLM2-135M's
BYTES_PER_TOKEN = 24  # its id, mask and label
Size = tuple[int, int]  # an example's tokens and labels
Work = list[list[int]]  # the positions of each rank's passes


class Setup(NamedTuple):
    ranks: int
    batch: int
    accumulation: int
    buckets: bool = False

    def __str__(self) -> str:
        return f"{self.ranks}, {self.batch} x {self.accumulation}" + ", buckets" * self.buckets


class Counts(NamedTuple):
    before: float  # the slowest rank's positions over an even share of the real tokens
    after: float
    passes: float
    shapes: int
    typical: tuple[Work, Work]  # the step with the median gain


class Costs(NamedTuple):
    examples: int
    seconds: float
    first_bytes: int
    other_bytes: int


def dispatcher(setup: Setup, hidden_size: int) -> Dispatcher:
    planner = Planner(WINDOW, 4 * hidden_size, Buckets((), WINDOW) if setup.buckets else None)
    nodes = [[*range(first, first + PER_NODE)] for first in range(0, setup.ranks, PER_NODE)]
    return Dispatcher(
        planner, Cluster(nodes, PARAMETERS, meets_each_pass=True, head_share=HEAD_SHARE), tp_size=1, by_rows=False
    )


def draw_step(setup: Setup, sizes: list[Size], generator: random.Random) -> list[Report]:
    def report() -> Report:
        drawn = (generator.choices(sizes, k=setup.batch) for _ in range(setup.accumulation))
        batches = [(len(own), max(own)[0], [[length, labels, length] for length, labels in own]) for own in drawn]
        return Report(objection=None, packs=True, batches=batches)

    return [report() for _ in range(setup.ranks)]


def length_of(name: tuple[int, int, int], reports: list[Report]) -> int:
    return reports[name[0]]["batches"][name[1]][2][name[2]][0]


def shape(lengths: list[int], planner: Planner) -> tuple[int, int]:
    examples = [Example(row, 0, length) for row, length in enumerate(lengths or [1])]  # a filler has one position
    packed = planner.arrange(examples, len(examples), masked=False)
    return len(packed.rows), packed.width


def slowest(work: Work) -> int:
    return sum(map(max, zip(*work, strict=True)))


def count(setup: Setup, sizes: list[Size], hidden_size: int) -> Counts:
    generator, dispatch = random.Random(0), dispatcher(setup, hidden_size)
    planner, steps, shapes, tokens = dispatch.planner, list[tuple[Work, Work]](), set[tuple[int, int]](), 0
    for _ in range(STEPS):
        reports = draw_step(setup, sizes, generator)
        read = [[[size[0] for size in own] for _, _, own in report["batches"]] for report in reports]
        before = [[shape(batch, planner) for batch in batches] for batches in read]
        after = [
            [
                shape(
                    [length_of(name, reports) for name in each["examples"]], replace(planner, room=Room(*each["room"]))
                )
                for each in order["passes"]
            ]
            or own
            for order, own in zip(dispatch(reports), before, strict=True)
        ]
        shapes.update(*after)
        tokens += sum(sum(batch) for batches in read for batch in batches)
        old, new = ([[rows * width for rows, width in own] for own in side] for side in (before, after))
        steps.append((old, new))
    excess = (sum(map(slowest, side)) * setup.ranks / tokens for side in zip(*steps, strict=True))
    typical = sorted(steps, key=lambda step: slowest(step[0]) / slowest(step[1]))[STEPS // 2]
    return Counts(*excess, mean(len(new[0]) for _, new in steps), len(shapes), typical)


def scaling(setup: Setup, sizes: list[Size], hidden_size: int) -> Costs:
    """The medians of 21 steps. The bytes are those that a rank sends and receives."""
    generator, dispatch, samples = random.Random(0), dispatcher(setup, hidden_size), []
    for _ in range(21):
        reports = draw_step(setup, sizes, generator)
        start = time.process_time()
        orders = dispatch(reports)
        seconds = time.process_time() - start
        notes = [len(json.dumps(pair)) for pair in zip(reports, orders, strict=True)]
        moved = [BYTES_PER_TOKEN * tokens_moved(rank, order, reports) for rank, order in enumerate(orders)]
        samples.append((seconds, sum(notes) + moved[0], max(map(sum, zip(notes[1:], moved[1:], strict=True)))))
    return Costs(setup.ranks * setup.batch * setup.accumulation, *map(median, zip(*samples, strict=True)))


def tokens_moved(rank: int, order: Order, reports: list[Report]) -> int:
    received = [name for each in order["passes"] for name in each["examples"] if name[0] != rank]
    return sum(length_of(name, reports) for name in [*received, *(name for name, _ in order["sends"])])
