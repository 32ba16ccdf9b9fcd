"""What balance_steps gains: counts on simulated ranks, and times on two real ones. SmolLM2-135M, LoRA, fp32.

    python benchmarks/balance.py [instructions.jsonl instructions-eval.jsonl]

Each timed route of benchmarks/balance_routes.py has both cores to itself. Exits with 1 if a limit is missed.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from itertools import zip_longest
from pathlib import Path

import rows
from balance_counts import Setup, count, scaling
from transformers import AutoConfig, AutoTokenizer
from work import Figure, print_figures, print_table, worst

HERE = Path(__file__).resolve().parent
# Each with its limits: for the slowest rank over an even share, and for the passes of a step.
SETUPS = {
    Setup(8, 1, 8): (1.1, 3),
    Setup(8, 1, 8, buckets=True): (1.25, 3),
    Setup(8, 8, 1): (1.1, 1),
    Setup(64, 2, 4): (1.1, 4),
}
STOCKS = ("stock-rebalance", "stock", "stock-by-length", "stock-flattened")
# Where routes differ by less than the machine's speed drifts, they run twice, in opposite orders.
LAUNCHES = {
    "fsdp": ("off", "on"),
    "ddp": ("on", *STOCKS, "stock-rebalance", "on"),
    "full-length": ("off", "on", "on", "off"),
}


def timed(launch: str, options: argparse.Namespace) -> dict[str, dict[str, list[float]]]:
    """By route: the seconds and the loss of each step. Empty if it fails, as the other figures are still of use."""
    command = [sys.executable, "-m", "optimum_gaudi.cli.spawn", "--world_size=2", str(HERE / "balance_routes.py")]
    command += [launch, *LAUNCHES[launch], f"--model={options.model}", "--data", *map(str, options.data)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        print(f"{launch} failed with exit code {done.returncode}:\n{done.stderr}", file=sys.stderr)
        return {}
    print(f"{launch}: {done.stdout.splitlines()[-1]}", file=sys.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def time_figures(options: argparse.Namespace) -> list[Figure]:
    results = {launch: timed(launch, options) for launch in LAUNCHES}

    def column(launch: str, route: str, name: str) -> list[float]:
        return results[launch].get(route, {}).get(name, [math.nan])

    def seconds(launch: str, route: str) -> float:
        return sum(column(launch, route, "seconds")) / LAUNCHES[launch].count(route)

    def gap(launch: str, route: str) -> float:
        pairs = zip_longest(column(launch, route, "losses"), column(launch, "on", "losses"), fillvalue=math.nan)
        return worst(abs(theirs - own) for theirs, own in pairs)

    print_table(
        ["Launch", "Route", "Seconds"],
        ([launch, route, f"{seconds(launch, route):.1f}"] for launch in LAUNCHES for route in results[launch]),
    )
    best = min(seconds("ddp", route) for route in STOCKS)
    full = seconds("full-length", "off") / seconds("full-length", "on")
    return [
        Figure(
            "Speed on 2 FSDP ranks over balance_steps=False", seconds("fsdp", "off") / seconds("fsdp", "on"), ">=", 1.4
        ),
        Figure("Speed on 2 DDP ranks over stock's best", best / seconds("ddp", "on"), ">=", 1.2),
        Figure("Speed on full-length rows over balance_steps=False", full, ">=", 0.98),
        # The passes are the same there, so this is the whole difference, without the machine's drift.
        Figure("Share of that run spent on balancing", column("full-length", "on", "overhead")[0], "<=", 0.02),
        Figure("Largest difference in the losses", worst([gap("fsdp", "off"), gap("ddp", "stock")]), "<=", 1e-4),
    ]


def draw(before: list[list[int]], after: list[list[int]], path: Path) -> None:
    """One step. Each pass begins when the slowest rank has finished the one before."""
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(2, 1, figsize=(9, 4.6), sharex=True, layout="constrained")
    for axis, name, work, colour in zip(
        axes, ("Without", "With"), (before, after), ("#9aa5b1", "#0068b5"), strict=True
    ):
        start = 0
        for shares in zip(*work, strict=True):
            axis.barh(range(len(work)), shares, left=start, color=colour)
            axis.axvline(start := start + max(shares), color="#323f4b", linewidth=0.6)
        axis.set(ylabel="Rank", yticks=range(len(work)), ylim=(len(work) - 0.4, -0.6))
        axis.set_title(f"{name} balancing: {len(work[0])} passes, {start:,} positions long", loc="left")
        axis.spines[["top", "right"]].set_visible(False)
    axes[1].set_xlabel("Positions computed (a count, not a time). Each line ends a pass, and white space is waiting.")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, metadata={"Date": None})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="*", help="JSON Lines with instruction, input and output")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--counts_only", action="store_true", help="leave out the timed runs")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    if missing := [path for path in options.data if not path.is_file()]:
        parser.error(f"{missing[0]} is not a file")

    examples = rows.load(options.data, AutoTokenizer.from_pretrained(options.model))
    labels = [row["labels"] for row in rows.labelled(examples)]
    sizes = [(len(own), len(own) - own.count(rows.IGNORED)) for own in labels]
    hidden = AutoConfig.from_pretrained(options.model).hidden_size
    counts = {setup: count(setup, sizes, hidden) for setup in SETUPS}
    print_table(
        ["Ranks, batch x accumulation", "Slowest, off", "Slowest, on", "Passes, on", "Shapes, on"],
        ([str(s), f"{c.before:.2f}", f"{c.after:.2f}", f"{c.passes:.2f}", str(c.shapes)] for s, c in counts.items()),
    )
    few, many = costs = [scaling(Setup(ranks, 2, 4), sizes, hidden) for ranks in (64, 512)]
    print_table(
        ["Examples", "Milliseconds to plan", "Bytes, rank 0", "Bytes, busiest other rank"],
        ([str(c.examples), f"{c.seconds * 1e3:.1f}", str(c.first_bytes), str(c.other_bytes)] for c in costs),
    )
    growth = many.examples * math.log(many.examples) / (few.examples * math.log(few.examples))
    table = [Figure(f"Slowest over an even share; {s}", counts[s].after, "<=", most) for s, (most, _) in SETUPS.items()]
    table += [Figure(f"Passes of a step; {s}", counts[s].passes, "<=", most) for s, (_, most) in SETUPS.items()]
    table += [
        Figure("Time to plan, 512 ranks over 64", many.seconds / few.seconds, "<=", round(growth, 1)),
        Figure("Rank 0's bytes, 512 ranks over 64", many.first_bytes / few.first_bytes, "<=", round(growth, 1)),
        Figure("Another rank's bytes, 512 ranks over 64", many.other_bytes / few.other_bytes, "<=", round(growth, 1)),
    ]
    table += [] if options.counts_only else time_figures(options)
    print_figures(table)
    if options.chart:
        draw(*counts[Setup(8, 1, 8)].typical, options.chart)
    return 0 if all(figure.holds for figure in table) else 1


if __name__ == "__main__":
    raise SystemExit(main())
