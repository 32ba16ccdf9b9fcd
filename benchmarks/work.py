"""Time, memory and positions computed, beside stock Trainer and TRL. SmolLM2-135M, LoRA, fp32, batch 8, 512 tokens.

    python benchmarks/work.py [instructions.jsonl]

Each route of benchmarks/routes.py runs in its own process on one thread, on the same batches. Times are CPU seconds
of all of train(), start-up included. Exits with 1 if a limit is missed.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple, TypedDict

HERE = Path(__file__).resolve().parent
SIMULATOR = HERE.parent / "tests" / "simulator" / "site"
# Arguments of routes.py. The longest come first, so that no worker is left alone with one at the end.
JOBS = (
    "dpo",
    "even-dpo",
    "dpo --ours",
    "even-dpo --ours",
    "sft",
    "plain",
    "full-length",
    "full-length --ours",
    "sft --ours",
    "padding-free",
    "flattening",
    "positions",
    "plain --ours",
    "long-rows",
    "fp8",
    "reference",
)
CHARTED = {
    "Stock, padded": "plain",
    "TRL, padding_free": "padding-free",
    "Stock, flattened": "flattening",
    "optimum_gaudi": "plain --ours",
}


class Timing(TypedDict):
    seconds: float
    start_up: float
    steps: list[float]
    losses: list[float]
    peak: float


Counts = dict[str, dict[str, dict[str, float]]]  # by loss, then by side, then "positions" or "shapes"


class Figure(NamedTuple):
    name: str
    value: float
    sign: str
    limit: float

    @property
    def holds(self) -> bool:
        return self.value >= self.limit if self.sign == ">=" else self.value <= self.limit


def run(job: str, options: argparse.Namespace) -> str | None:
    """The job's JSON, or None if it fails: the other figures are still worth their minutes."""
    # FP8's first step measures, in full precision, so its second is the first that counts.
    steps = 2 if job.startswith(("full-length", "fp8")) else options.steps
    command = [sys.executable, str(HERE / "routes.py"), *job.split(), f"--steps={steps}"]
    command += [f"--{name}={value}" for name in ("data", "model") if (value := getattr(options, name))]
    if job == "reference":
        command[1:1] = ["-m", "optimum_gaudi.cli.spawn", "--world_size=2"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "CUDA_VISIBLE_DEVICES": ""}
    if job == "long-rows":
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SIMULATOR), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        print(f"{job} failed with exit code {done.returncode}:\n{done.stderr}", file=sys.stderr)
        return None
    result = done.stdout.splitlines()[-1]
    print(f"{job}: {result}", file=sys.stderr)
    return result


def worst(values: Iterable[float]) -> float:
    """The largest. It is NaN, which misses each limit, if one is NaN or there are none."""
    return max(values, key=lambda value: (math.isnan(value), value), default=math.nan)


def figures(timings: dict[str, Timing], counts: Counts, long_rows: dict[str, float], reference: float) -> list[Figure]:
    unknown = [math.nan] * 2
    failed = Timing(seconds=math.nan, start_up=math.nan, steps=unknown, losses=unknown, peak=math.nan)
    runs = defaultdict(lambda: failed, timings)
    stock, ours = runs["plain"], runs["plain --ours"]

    def speed(route: str, own: str | None = None) -> float:
        return runs[route]["seconds"] / runs[f"{own or route} --ours"]["seconds"]

    def gap(route: str) -> float:
        losses = zip_longest(runs[route]["losses"], runs[f"{route} --ours"]["losses"], fillvalue=math.nan)
        return worst(abs(theirs - own) for theirs, own in losses)

    def counted(side: str, what: str) -> float:
        return worst(sides[side][what] for loss, sides in counts.items() if loss != "even-dpo")

    even = counts.get("even-dpo", {"ours": {"positions": math.nan}})["ours"]["positions"]

    return [
        Figure("Speed over stock Trainer with a padding collator", speed("plain"), ">=", 2.5),
        Figure("Peak memory over stock's", ours["peak"] / stock["peak"], "<=", 0.45),
        Figure("Largest difference from stock's losses", gap("plain"), "<=", 1e-4),
        Figure("Speed of SFTTrainer with the mixins over without", speed("sft"), ">=", 1.5),
        Figure("Largest difference from SFTTrainer's losses", gap("sft"), "<=", 1e-4),
        Figure("Speed of DPOTrainer with the mixins over without", speed("dpo"), ">=", 1.5),
        Figure("Largest difference from DPOTrainer's losses", gap("dpo"), "<=", 1e-4),
        Figure("Speed of DPO on pairs with prompts as long as answers", speed("even-dpo"), ">=", 2),
        Figure("Its peak memory over TRL's", runs["even-dpo --ours"]["peak"] / runs["even-dpo"]["peak"], "<=", 0.6),
        Figure("Its largest difference from TRL's losses", gap("even-dpo"), "<=", 1e-4),
        Figure("Its positions per real token, each prompt counted once", even, "<=", 1.15),
        Figure("A rank's weights of a reference model, over its even share", reference, "<=", 1.1),
        Figure("Positions computed per real token, worst loss", counted("ours", "positions"), "<=", 1.1),
        Figure("The same with buckets", counted("buckets", "positions"), "<=", 1.25),
        Figure("Distinct shapes in an epoch with buckets, worst loss", counted("buckets", "shapes"), "<=", 6),
        Figure("Peak device memory on long rows over no shortcuts, worst", worst(long_rows.values()), "<=", 1.3),
        Figure("Speed over stock on full-length batches", speed("full-length"), ">=", 0.97),
        Figure("Seconds that the start-up checks add", ours["start_up"] - stock["start_up"], "<=", 1),
        Figure("Speed over stock with DataCollatorWithFlattening", speed("flattening", "plain"), ">=", 1.3),
        Figure("Speed over TRL with padding_free", speed("padding-free", "plain"), ">=", 1.3),
        Figure("Time of an emulated FP8 step over a plain one", runs["fp8"]["steps"][1] / ours["steps"][1], "<=", 2.5),
    ]


def print_table(head: list[str], body: Iterable[list[str]]) -> None:
    lines = [head, ["---"] * len(head), *body]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print()
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|")


def print_figures(table: list[Figure]) -> None:
    print_table(
        ["Measure", "Result", "Limit", "Verdict"],
        ([f.name, f"{f.value:.3g}", f"{f.sign} {f.limit}", "holds" if f.holds else "MISSED"] for f in table),
    )


def draw(runs: dict[str, Timing], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(1, 2, figsize=(9, 2.4), sharey=True, layout="constrained")
    columns = {
        "CPU seconds per step, with start-up": [run["seconds"] / len(run["steps"]) for run in runs.values()],
        "Peak memory, GiB": [run["peak"] for run in runs.values()],
    }
    for axis, (title, values) in zip(axes, columns.items(), strict=True):
        bars = axis.barh(list(runs), values, color=["#9aa5b1"] * 3 + ["#0068b5"])
        axis.bar_label(bars, fmt="%.1f", padding=3)
        axis.set(title=title, xticks=[], xmargin=0.12)
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    axes[0].invert_yaxis()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, metadata={"Date": None})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?", help="JSON Lines with instruction, input and output")
    parser.add_argument("--model", help="another Llama with SmolLM2's tokenizer; the limits are not meant for it")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--workers", type=int, default=2, help="routes at a time; each needs a core and up to 10 GB")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    if options.data and not options.data.is_file():
        parser.error(f"{options.data} is not a file")
    if options.steps < 2:
        parser.error("--steps must be 2 or more, since FP8 is compared in the second step")

    with ThreadPoolExecutor(options.workers) as pool:
        outputs = zip(JOBS, pool.map(partial(run, options=options), JOBS), strict=True)
        results = {job: json.loads(output) for job, output in outputs if output}
    counts: Counts = results.pop("positions", {})
    long_rows: dict[str, float] = results.pop("long-rows", {})
    reference: float = results.pop("reference", {"share": math.nan})["share"]

    cell = "{positions:.3f} in {shapes} shapes".format_map
    print_table(
        ["Positions per real token", "Stock", "Ours", "With buckets"],
        ([loss, *map(cell, sides.values())] for loss, sides in counts.items()),
    )
    print_table(["Long rows", "Peak over no shortcuts"], ([name, f"{peak:.2f}"] for name, peak in long_rows.items()))
    table = figures(results, counts, long_rows, reference)
    print_figures(table)
    if options.chart and results.keys() >= set(CHARTED.values()):
        draw({name: results[job] for name, job in CHARTED.items()}, options.chart)
    return 0 if all(figure.holds for figure in table) else 1


if __name__ == "__main__":
    raise SystemExit(main())
