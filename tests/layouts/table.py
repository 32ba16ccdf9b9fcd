"""Runs every kind of model under every layout, and rewrites the table in docs/sharding.md."""

import argparse
import os
import re
import sys
import tempfile
import time
from contextlib import closing
from functools import cache
from pathlib import Path

if __name__ == "__main__":  # before torch is imported, and not for the tests that import this file
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "USE_TORCH_XLA": "0"}
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}

from ..support.layouts import Launches
from ..support.models import save_tiny
from ..support.runs import Job
from .cells import (
    CELLS,
    COLUMNS,
    CRASHES,
    DEADLINE,
    DIFFERS,
    EQUAL,
    MODELS,
    MODES,
    REFUSED,
    Cell,
    Matrix,
    advice,
)
from .script import SHORT_BATCHES, WHOLE_BATCHES

PAGE = Path(__file__).parents[2] / "docs" / "sharding.md"
START, END = "<!-- models and layouts: start -->", "<!-- models and layouts: end -->"
_TABLE = re.compile(f"(?<={START}).*?(?={END})", re.DOTALL)


def render(outcomes):
    notes = {}

    def entry(outcome):
        verdict, reason = outcome.entry
        return f"{verdict} ({notes.setdefault(reason, len(notes) + 1)})" if reason else verdict

    header = ["Model", "Trained", *(name for name, _ in COLUMNS.values())]
    rows = [header, ["---"] * len(header)]
    for kind, (name, _) in MODELS.items():
        for mode, trained in MODES.items():
            rows.append([name, trained, *(entry(outcomes[Cell(kind, mode, layout)]) for layout in COLUMNS)])
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    reasons = "\n".join(f'{number}. "{sentence}"' for sentence, number in notes.items())
    return f"{table}\n\n{reasons}".strip()


def with_table(page, outcomes):
    return _TABLE.sub(lambda _: f"\n\n{render(outcomes)}\n\n", page)


def entries_on(page):
    """What the page says of each cell that it has, in the form of `Outcome.entry`."""
    table = found[0] if (found := _TABLE.search(page)) else ""
    header, *rows = [row.split(" | ") for row in re.findall(r"^\| (.*) \|$", table, re.MULTILINE)] or [[]]
    said = {(*row[:2], column): text for row in rows for column, text in zip(header, row, strict=True)}
    reasons = dict(re.findall(r'^(\d+)\. "(.*)"$', table, re.MULTILINE))
    entries = {}
    for cell in CELLS:
        if text := said.get((MODELS[cell.kind][0], MODES[cell.mode], COLUMNS[cell.layout][0])):
            verdict, _, note = text.removesuffix(")").partition(" (")
            entries[cell] = verdict, reasons.get(note)
    return entries


def run(cells, deadline, sizes, verbose):
    with tempfile.TemporaryDirectory() as folder, closing(Launches(keep=True)) as launches:
        saved = cache(lambda kind: save_tiny(kind, Path(folder, kind)))
        matrix = Matrix(lambda kind, lora: Job(kind, saved(kind), lora), launches.run, folder, deadline, sizes)
        outcomes = {}
        for cell in cells:
            start = time.monotonic()
            outcome = outcomes[cell] = matrix.run(cell)
            detail = outcome.detail if verbose else outcome.detail.partition("\n")[0][:600]
            print(f"{cell!s:20} {time.monotonic() - start:3.0f} s  {outcome.verdict}  {detail}".strip(), flush=True)
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Only a run of the whole matrix writes it.")
    parser.add_argument("--kinds", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--layouts", nargs="+", choices=COLUMNS, default=COLUMNS)
    parser.add_argument("--deadline", type=float, default=DEADLINE, help="seconds after which a run counts as hung")
    parser.add_argument("--verbose", action="store_true", help="print every difference, and whole tracebacks")
    parser.add_argument("--whole-batches", action="store_true", help="see what differs even with no short batch")
    options = parser.parse_args()
    cells = [c for c in CELLS if c.kind in options.kinds and c.mode in options.modes and c.layout in options.layouts]
    sizes = WHOLE_BATCHES if options.whole_batches else SHORT_BATCHES
    outcomes = run(cells, options.deadline, sizes, options.verbose)
    if failed := [cell for cell in cells if outcomes[cell].verdict in (DIFFERS, CRASHES)]:
        sys.exit(f"{len(failed)} of {len(cells)} cells differ or crash, so nothing was written.")
    if cells != CELLS or options.whole_batches:
        return
    for cell, outcome in outcomes.items():
        if outcome.verdict == REFUSED and all(outcomes[c].verdict != EQUAL for c in advice(cell, outcome.detail)):
            sys.exit(f"The refusal of {cell} names no layout that works, so nothing was written.")
    page = PAGE.read_text()
    if not _TABLE.search(page):
        sys.exit(f"{PAGE} needs the lines {START} and {END}.")
    PAGE.write_text(with_table(page, outcomes))


if __name__ == "__main__":
    main()
