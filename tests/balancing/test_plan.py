"""Seeded properties of the plan, on steps that no model has to run."""

import json
import random
from collections import Counter
from dataclasses import replace

import pytest

from optimum_gaudi.balancing.dealer import Cluster
from optimum_gaudi.balancing.orders import Dispatcher
from optimum_gaudi.balancing.plan import largest_room
from optimum_gaudi.balancing.sizes import MicroBatch
from optimum_gaudi.batching.buckets import Buckets
from optimum_gaudi.batching.packing import Example, Planner, Room

pytestmark = pytest.mark.host
LONGEST = 2**16


def reports_of(generator, replicas, batch, accumulation, packs=True, each=1, cut=512, median=100):
    def micro_batch():
        lengths = [[min(int(generator.lognormvariate(0, 0.8) * median) + 1, cut) for _ in range(each)] for _ in rows]
        return (
            len(rows) * each,
            max(map(max, lengths)),
            [[max(own), generator.randint(1, sum(own)), *own] for own in lengths],
        )

    rows = range(batch)
    return [
        {"objection": None, "packs": packs, "batches": [micro_batch() for _ in range(accumulation)]}
        for _ in range(replicas)
    ]


def dispatcher(
    replicas, buckets=False, hidden=576, per_node=None, parameters=10**10, tp_size=1, by_rows=False, lockstep=True
):
    planner = Planner(LONGEST, 4 * hidden, Buckets((), LONGEST) if buckets else None)
    nodes = [
        [*range(at, min(at + (per_node or replicas), replicas))] for at in range(0, replicas, per_node or replicas)
    ]
    return Dispatcher(planner, Cluster(nodes, parameters, lockstep, head_share=0.2), tp_size, by_rows)


def shape_of(dealt, reports, planner):
    """What the blocks compute."""
    sizes = [reports[replica]["batches"][number][2][place] for replica, number, place in dealt["examples"]]
    lengths = [length for size in sizes for length in size[2:]]
    if not lengths:
        return 0, 0
    if not reports[0]["packs"]:
        return (
            (dealt["filled_rows"], planner.buckets.length(max(lengths)))
            if planner.buckets
            else (len(lengths), max(lengths))
        )
    examples = [Example(row, 0, length) for row, length in enumerate(lengths)]
    packed = replace(planner, room=Room(*dealt["room"])).arrange(examples, len(examples), masked=False)
    assert max(sum(example.size for example in row) for row in packed.rows) <= packed.width
    return len(packed.rows), packed.width


def random_step(seed):
    generator = random.Random(seed)
    replicas, each = generator.choice([1, 2, 3, 8, 17]), generator.choice([1, 1, 2])
    cut, batch, accumulation = (generator.choice(values) for values in ([20, 512, 9000], [1, 1, 2, 3, 8], [1, 2, 5, 8]))
    reports = reports_of(generator, replicas, batch, accumulation, generator.random() < 0.7, each, cut, cut // 5)
    if each == 1 and generator.random() < 0.4:  # a short last batch, with some replicas left out
        for report in reports[1:]:
            rows, width, examples = report["batches"][-1]
            report["batches"][-1] = (max(kept := generator.randrange(rows), 1), width, examples[:kept])
    options = {"per_node": generator.choice([None, 2, 4]), "parameters": generator.choice([10, 10**11])}
    options["lockstep"] = generator.random() < 0.5
    return reports, dispatcher(
        replicas, generator.random() < 0.5, generator.choice([32, 4096]), by_rows=each == 2, **options
    )


@pytest.fixture(scope="module")
def plans():
    steps = [(reports, dispatch, dispatch(reports)) for reports, dispatch in map(random_step, range(400))]
    dealt = [step for step in steps if step[2][0]["passes"]]
    assert len(dealt) > 250
    return dealt


def test_every_example_runs_once_and_is_sent_to_where_it_runs(plans):
    for reports, _, orders in plans:
        read = [
            (replica, number, place)
            for replica, report in enumerate(reports)
            for number, (_, _, examples) in enumerate(report["batches"])
            for place in range(len(examples))
        ]
        runs = [
            (name, at) for at, order in enumerate(orders) for dealt in order["passes"] for name in dealt["examples"]
        ]
        assert Counter(name for name, _ in runs) == Counter(read)
        sent = [(name, receiver, at) for at, order in enumerate(orders) for name, receiver in order["sends"]]
        assert sorted(sent) == sorted((name, at, name[0]) for name, at in runs if name[0] != at)


def test_all_ranks_run_as_many_passes_and_no_more_than_before(plans):
    for reports, _, orders in plans:
        (count,) = {len(order["passes"]) for order in orders}
        assert count <= len(reports[0]["batches"])
        assert all(any(order["passes"][at]["examples"] for order in orders) for at in range(count))


def test_no_pass_has_more_positions_or_attention_than_the_largest_micro_batch(plans):
    for reports, dispatch, orders in plans:
        planner, shapes = dispatch.planner, [batch[:2] for report in reports for batch in report["batches"]]
        rounded = [(rows, planner.buckets.length(width) if planner.buckets else width) for rows, width in shapes]
        positions = max(rows * width for rows, width in rounded)
        cost = max(rows * width * (planner.attention_width + width) for rows, width in rounded)
        for dealt in (dealt for order in orders for dealt in order["passes"]):
            rows, width = shape_of(dealt, reports, planner)
            assert rows * width <= positions and rows * width * (planner.attention_width + width) <= cost
            assert len(dealt["examples"]) <= dealt["filled_rows"] <= 8 * max(rows for rows, _ in shapes)


def test_each_example_keeps_its_weight(plans):
    for reports, dispatch, orders in plans:
        for dealt in (dealt for order in orders for dealt in order["passes"]):
            count, before = len(dealt["examples"]), len(reports[0]["batches"][0][2])
            assert dealt["weight"] == (count / before if dispatch.by_rows else min(count, 1))


def test_any_process_makes_the_same_plan_from_the_reports_and_a_replicas_ranks_get_one_order(plans):
    for reports, dispatch, orders in plans[::4]:
        sent = json.loads(json.dumps([report for report in reports for _ in range(2)]))
        again = replace(dispatch, tp_size=2)(sent)
        assert json.dumps(again[::2]) == json.dumps(again[1::2]) == json.dumps(orders)


@pytest.mark.parametrize(
    ("replicas", "batch", "accumulation", "buckets", "excess", "passes"),
    [(8, 1, 8, False, 1.1, 3), (8, 1, 8, True, 1.25, 3), (8, 8, 1, False, 1.1, 1), (64, 2, 4, False, 1.1, 2)],
)
def test_the_slowest_rank_does_little_more_than_an_even_share(replicas, batch, accumulation, buckets, excess, passes):
    generator, dispatch = random.Random(0), dispatcher(replicas, buckets)
    slowest, even, counts, shapes = 0, 0, [], set()
    for _ in range(20):
        reports = reports_of(generator, replicas, batch, accumulation, median=90)
        dealt = [[shape_of(each, reports, dispatch.planner) for each in order["passes"]] for order in dispatch(reports)]
        slowest += sum(max(rows * width for rows, width in shares) for shares in zip(*dealt, strict=True))
        even += sum(size[0] for report in reports for _, _, sizes in report["batches"] for size in sizes) / replicas
        counts.append(len(dealt[0]))
        shapes.update(*dealt)
    assert 1 <= slowest / even <= excess and sum(counts) / len(counts) <= passes
    assert not buckets or len(shapes - {(0, 0)}) <= 4


def test_the_limit_is_taken_after_buckets_have_rounded_each_micro_batch():
    step = [[MicroBatch(3, 31, []), MicroBatch(1, 36, [])]]
    assert largest_room(step, dispatcher(1, buckets=True).planner) == Room(1, 64)


def test_a_long_row_counts_for_more_than_its_tokens():
    batches = [(3, 3000, [[3000, 1, 3000], [1000, 1, 1000], [1000, 1, 1000]]), (3, 1000, [[1000, 1, 1000]] * 3)]
    reports = [{"objection": None, "packs": True, "batches": [batch]} for batch in batches]
    shares = [order["passes"][0]["examples"] for order in dispatcher(2, hidden=256)(reports)]
    assert [(0, 0, 0)] in shares


@pytest.mark.parametrize(("parameters", "crosses"), [(10**7, False), (10**10, True)])
def test_examples_leave_their_node_only_where_that_pays(parameters, crosses):
    orders = dispatcher(64, per_node=8, parameters=parameters)(reports_of(random.Random(0), 64, 2, 4))
    moves = [(sender // 8, receiver // 8) for sender, order in enumerate(orders) for _, receiver in order["sends"]]
    assert moves and any(sender != receiver for sender, receiver in moves) == crosses


def test_what_a_rank_sends_and_gets_does_not_grow_with_the_ranks():
    def most_bytes(replicas):
        reports = reports_of(random.Random(0), replicas, 2, 4)
        return max(len(json.dumps(pair)) for pair in zip(reports, dispatcher(replicas)(reports), strict=True))

    assert most_bytes(512) < 1.5 * most_bytes(64)


@pytest.mark.parametrize("change", [{"objection": "a hook"}, {"batches": []}], ids=["objects", "has run out of data"])
def test_one_rank_can_keep_a_step_as_it_is(change):
    reports = reports_of(random.Random(0), 4, 1, 8)
    reports[3] |= change
    assert dispatcher(4)(reports) == [{"objection": change.get("objection"), "passes": [], "sends": []}] * 4


def test_ranks_that_meet_once_a_step_get_even_sums_of_tokens_and_labels():
    generator, dispatch, slowest, even = random.Random(0), dispatcher(2, hidden=10**6, lockstep=False), 0, 0
    for _ in range(50):
        reports = reports_of(generator, 2, 1, 8)
        names = [[name for dealt in order["passes"] for name in dealt["examples"]] for order in dispatch(reports)]
        sizes = [[reports[replica]["batches"][number][2][0] for replica, number, _ in own] for own in names]
        work = [sum(length + 0.2 * labels for _, labels, length in own) for own in sizes]
        slowest, even = slowest + max(work), even + sum(work) / 2
    assert slowest / even < 1.02
