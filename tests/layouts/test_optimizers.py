"""Every value of `optim` under every layout does what the table in docs/optimizers.md says.

`python -m tests.layouts.optimizer_table` rewrites that table.
"""

import re
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

import pytest

from .cells import EQUAL, REFUSED
from .optimizer_table import LAYOUTS, VALUES, WIDE, Row, arguments, entries_on_page, entry

pytestmark = [pytest.mark.slow, pytest.mark.host]


@pytest.fixture(scope="module")
def row(job, on_layout, tmp_path_factory):
    wanted = re.findall(r"^[\w-]+", (Path(__file__).parents[1] / "optimizers.txt").read_text(), re.MULTILINE)
    if missing := [name for name in wanted if not any(distributions(name=name))]:
        pytest.skip(f"{', '.join(missing)} missing: pip install --no-deps -r tests/optimizers.txt")
    folder = tmp_path_factory.mktemp("optimizers")
    return cache(lambda optim: Row(job(config=WIDE, **arguments(optim)), on_layout, folder))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("optim", VALUES)
def test_a_cell_does_what_the_table_says(row, optim, layout):
    outcome, table = row(optim).outcome(layout), entries_on_page()
    assert entry(outcome) == table[optim, layout], outcome.detail
    if outcome.verdict == REFUSED:
        advised = "one" if "in one process" in outcome.detail else "ddp"
        assert advised == "one" or "DDP" in outcome.detail
        assert table[optim, advised][0] == EQUAL
