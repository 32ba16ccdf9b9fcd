"""Runs every value of `optim` under every layout, and rewrites the table in docs/optimizers.md."""

import argparse
import os
import re
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

if __name__ == "__main__":  # before torch is imported, and not for the tests that import this file
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "USE_TORCH_XLA": "0"}
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}

import torch
import transformers as hf
from transformers.training_args import OptimizerNames

from ..support.layouts import Launches
from ..support.models import save_tiny
from ..support.ranks import RanksFailed
from ..support.runs import Job, leaving_no_state
from .cells import COLUMNS, CRASHES, DIFFERS, EQUAL, REFUSED, STOCK_CANNOT, Outcome
from .script import WEIGHT_TOLERANCE, WHOLE_BATCHES, differences, learned, run_script, weight_differences

PAGE = Path(__file__).parents[2] / "docs" / "optimizers.md"
_TABLE = re.compile("(?<=<!-- table: start -->).*?(?=<!-- table: end -->)", re.DOTALL)
VALUES = sorted({name.value for name in OptimizerNames})
LAYOUTS = {"one": "One process"} | {layout: names[0] for layout, names in COLUMNS.items()}
# These round their state, take a sign, or divide by all but zero, so a gradient's last bit can move a value far.
JUMPY = re.compile("[48]bit|lion|grokadamw")
WIDE = {"intermediate_size": 128}  # smaller matrices would get no quantized state


def arguments(optim):
    settings = {"optim": optim}
    if optim.startswith(("galore", "apollo")):
        settings |= {"optim_target_modules": ["mlp"], "optim_args": "rank=4"}
    if optim in ("sgd", "lomo", "schedule_free_sgd", "schedule_free_radam"):  # else they would hardly move
        settings["learning_rate"] = 0.2
    return settings


class _Progress(hf.TrainerCallback):
    stepped = False

    def on_step_begin(self, args, state, control, **kwargs):
        self.stepped = True


def run_or_refusal(job, folder, **keywords):
    """A run, or the message of a refusal before the first step."""
    progress = _Progress()
    try:
        with leaving_no_state(), torch.compiler.set_stance("force_eager"):  # torchao would compile for each shape
            return run_script(job, folder, WHOLE_BATCHES, callbacks=[progress], **keywords)
    except ValueError as error:
        if progress.stepped or "does not go with" not in str(error):
            raise
        return str(error)


class Row:
    """One job under stock Trainer, and its outcome under each layout."""

    def __init__(self, job, on_layout, folder):
        self.job, self.on_layout, self.folder = job, on_layout, folder
        self.stock = self.stock_resumed = None
        try:
            self.stock = run_or_refusal(job, self._new_folder(), stock=True)
            self.stock_resumed = run_or_refusal(job, self._new_folder(), stock=True, resume=self.stock)
        except Exception as error:
            self.stock_error = f"{type(error).__name__}: {error}"

    def _new_folder(self):
        return Path(tempfile.mkdtemp(dir=self.folder))

    def _ours(self, layout, **keywords):
        if layout == "one":
            return [run_or_refusal(self.job, self._new_folder(), **keywords)]
        return self.on_layout(layout, run_or_refusal, self.job, self._new_folder(), deadline=90, **keywords)

    def outcome(self, layout):
        if self.stock is None:
            return Outcome(STOCK_CANNOT, self.stock_error)
        assert learned(self.job, self.stock) > 10 * WEIGHT_TOLERANCE, "stock learned too little to tell a wrong run"
        try:
            return self._compare(layout)
        except (RanksFailed, TimeoutError) as error:
            return Outcome(CRASHES, str(error))

    def _differences(self, runs, stock):
        found = list(differences(runs, stock))
        if JUMPY.search(self.job.args.get("optim", "")):
            ours, theirs = runs[0].weights(), stock.weights()
            far = [((ours[name] - w).abs() > WEIGHT_TOLERANCE).float().mean() for name, w in theirs.items()]
            found = found if max(far) > 0.01 else [text for text in found if "the saved weights differ in" not in text]
        return found

    def _compare(self, layout):
        runs = self._ours(layout)
        if refusals := [run for run in runs if isinstance(run, str)]:
            return Outcome(REFUSED if refusals == [refusals[0]] * len(runs) else CRASHES, refusals[0])
        found, note = self._differences(runs, self.stock), ""
        if self.stock_resumed is None:
            note = "Stock itself cannot resume it, so resuming is not compared."
        elif any(weight_differences(self.stock_resumed.weights(), self.stock.weights(), "", tolerance=0)):
            note = "Stock's checkpoint loses some of its state, so a resumed run equals only stock's resumed run."
        if self.stock_resumed is not None:
            resumed = self._ours(layout, resume=runs[0])
            found += [f"against stock's resumed run, {text}" for text in self._differences(resumed, self.stock_resumed)]
            if not note:
                found += weight_differences(resumed[0].weights(), runs[0].weights(), "resumed weights", tolerance=0)
        return Outcome(DIFFERS, "\n".join(found)) if found else Outcome(EQUAL, note)


def entry(outcome):
    """The verdict, and the note that the table gives it."""
    if outcome.verdict == REFUSED:
        return REFUSED, "I" + re.search(r": i(.*?)(?: \(\w+\))?\. Use", outcome.detail)[1] + "."
    return outcome.verdict, outcome.detail if outcome.verdict == EQUAL else ""


def render(outcomes):
    notes, rows = {}, {}
    for optim in VALUES:
        entries = [entry(outcomes[optim, layout]) for layout in LAYOUTS]
        cells = [
            f"{verdict} ({notes.setdefault(note, len(notes) + 1)})" if note else verdict for verdict, note in entries
        ]
        rows.setdefault(tuple(cells), []).append(f"`{optim}`")
    lines = [["`optim`", *LAYOUTS.values()], ["---"] * (len(LAYOUTS) + 1)]
    lines += [[", ".join(values), *cells] for cells, values in sorted(rows.items(), key=lambda row: str(row[0]))]
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return table + "\n\n" + "\n".join(f"{number}. {note}" for note, number in notes.items())


def entries_on_page():
    table = _TABLE.search(PAGE.read_text())[0]
    notes, entries = dict(re.findall(r"^(\d+)\. (.*)$", table, re.MULTILINE)), {}
    for line in re.findall(r"^\| (.*) \|$", table, re.MULTILINE)[2:]:
        values, *cells = line.split(" | ")
        for layout, cell in zip(LAYOUTS, cells, strict=True):
            verdict, _, note = cell.removesuffix(")").partition(" (")
            entries |= {(optim, layout): (verdict, notes.get(note, "")) for optim in re.findall(r"\w+", values)}
    return entries


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Only a run of the whole table writes it.")
    parser.add_argument("--optim", nargs="+", choices=VALUES, default=VALUES)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    options, outcomes = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder, closing(Launches(keep=True)) as launches:
        job = Job("llama", save_tiny("llama", Path(folder, "model"), **WIDE))
        for optim in options.optim:
            row = Row(job.but(**arguments(optim)), launches.run, folder)
            for layout in options.layouts:
                start = time.monotonic()
                outcome = outcomes[optim, layout] = row.outcome(layout)
                print(
                    f"{optim} {layout}, {time.monotonic() - start:.0f} s: {outcome.verdict}. {outcome.detail}",
                    flush=True,
                )
    if any(outcome.verdict in (DIFFERS, CRASHES) for outcome in outcomes.values()):
        sys.exit("Some cells differ or crash, so nothing was written.")
    if len(outcomes) == len(VALUES) * len(LAYOUTS):
        PAGE.write_text(_TABLE.sub(lambda _: f"\n\n{render(outcomes)}\n\n", PAGE.read_text()))


if __name__ == "__main__":
    main()
