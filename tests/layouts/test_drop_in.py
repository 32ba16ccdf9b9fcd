"""Every kind of model under every layout equals stock or is refused, as the table in docs/sharding.md says.

`python -m tests.layouts.table` rewrites that table.
"""

import time

import pytest

from ..support.marks import slow
from .cells import CELLS, CRASHES, DIFFERS, EQUAL, REFUSED, STOCK_CANNOT, Cell, Matrix, Outcome, advice
from .script import WHOLE_BATCHES
from .table import END, PAGE, START, entries_on, with_table

# On the simulated HPU, kernels and buckets change the rounding, and bitsandbytes has no kernels.
pytestmark = pytest.mark.host
ON_PAGE = entries_on(PAGE.read_text())
SAMPLE = {"llava-full-fsdp2", "mixtral-lora-fsdp1", "qlora-lora-fsdp2"}  # without DeepSpeed, they share one launch


@pytest.fixture(scope="module")
def matrix(job, on_layout, tmp_path_factory):
    return Matrix(job, on_layout, tmp_path_factory.mktemp("cells"))


@pytest.mark.parametrize("cell", [cell if str(cell) in SAMPLE else slow(cell) for cell in CELLS], ids=str)
def test_a_cell_equals_stock_or_is_refused_as_the_table_says(matrix, cell):
    outcome = matrix.run(cell)
    assert outcome.verdict not in (DIFFERS, CRASHES), outcome.detail
    assert outcome.entry == ON_PAGE.get(cell), "run `python -m tests.layouts.table`"
    if outcome.verdict == REFUSED:
        assert (EQUAL, None) in [ON_PAGE[other] for other in advice(cell, outcome.detail)], outcome.detail


@pytest.mark.slow
def test_a_run_that_is_a_little_off_differs(job, on_layout, tmp_path):
    matrix, cell = Matrix(job, on_layout, tmp_path, sizes=WHOLE_BATCHES), Cell("llama", "full", "ddp")
    assert matrix.run(cell) == Outcome(EQUAL)
    for fault, seen in [
        ({"adam_beta1": 0.89}, "the saved weights differ"),
        ({"weight_decay": 0.48}, "the saved weights differ"),
        ({"include_num_input_tokens_seen": "all"}, "log[0].num_input_tokens_seen is 144, not"),
        ({"ignore_data_skip": True}, "after resuming, the weights differ"),
    ]:
        outcome = matrix.run(cell, **fault)
        assert outcome.verdict == DIFFERS, fault
        assert seen in outcome.detail


def _hang(job):
    time.sleep(60)


@pytest.mark.slow
def test_a_hang_is_a_failure(job, on_layout, tmp_path):
    def hanging(name, function, job, *args, deadline):
        return on_layout(name, _hang, job, deadline=deadline)

    outcome = Matrix(job, hanging, tmp_path, deadline=1).run(Cell("llama", "full", "ddp"))
    assert outcome.verdict == CRASHES
    assert "still running after 1 s" in outcome.detail


def test_the_table_reads_back_as_it_was_written():
    outcomes = {cell: Outcome(EQUAL if cell.stock_trains else STOCK_CANNOT) for cell in CELLS}
    outcomes[Cell("mixtral", "lora", "zero3")] = Outcome(REFUSED, "ZeRO-3 cannot cut mlp.experts. Use FSDP2.")
    page = with_table(f"Before\n{START}\nold\n{END}\nAfter", outcomes)
    assert entries_on(page) == {cell: outcome.entry for cell, outcome in outcomes.items()}
    assert page.endswith(f'|\n\n1. "ZeRO-3 cannot cut mlp.experts."\n\n{END}\nAfter')
