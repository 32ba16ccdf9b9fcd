"""One launch of benchmarks/balance.py: batch 1 x 8 on each of two ranks. Prints each route's steps as JSON.

gaudi-spawn --world_size 2 benchmarks/balance_routes.py fsdp off on
"""

import argparse
import json
import os
import random
import sys
import time
from contextlib import AbstractContextManager, redirect_stdout
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import routes
import rows
import torch
import transformers as hf
from datasets import disable_progress_bars

from optimum_gaudi.trainer.balance_rules import BalanceRules
from optimum_gaudi.trainer.balancing import Balancer

ROUTES = {
    "on": {},
    "off": {"balance_steps": False},
    "stock": {},
    "stock-rebalance": {"train_sampling_strategy": "batch_rebalance"},
    "stock-by-length": {"train_sampling_strategy": "group_by_length"},
    # Fewer passes under stock: a rank's examples of a step in one row. That takes more memory than batch 1.
    "stock-flattened": {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1},
}
STEPS, PER_STEP = 8, 16


class Clock(hf.TrainerCallback):
    """Wall time, since waiting for the other rank is what is measured."""

    def __init__(self) -> None:
        self.marks: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        self.marks.append(time.perf_counter())


def clocked(owner: type, name: str, spent: list[float]) -> AbstractContextManager[object]:
    """Adds the seconds of each call of a method to `spent`."""
    method = getattr(owner, name)

    def call(*given: object) -> object:
        start = time.perf_counter()
        result = method(*given)
        spent.append(time.perf_counter() - start)
        return result

    return patch.object(owner, name, call)


def timed(launch: str, route: str, name: str, examples: list[rows.Example]) -> dict[str, list[float]]:
    """One epoch, so that every sampler trains on the same rows. The first step's time includes the start-up."""
    tokenizer = hf.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "ddp_find_unused_parameters": False}
    settings |= ROUTES[route] | ({} if launch == "ddp" else {"fsdp": True})
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    kind = "flattening" if route == "stock-flattened" else "plain"
    trainer = routes.build(kind, not route.startswith("stock"), model, tokenizer, examples, **settings)
    trainer.add_callback(clock := Clock())
    torch.distributed.barrier()
    clock.on_step_end()
    spent: list[float] = []
    with clocked(BalanceRules, "allow_run", spent), clocked(Balancer, "deal", spent):
        trainer.train()
    return {
        "seconds": [after - before for before, after in pairwise(clock.marks)],
        "overhead": [sum(spent) / (clock.marks[-1] - clock.marks[0])],
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("launch", choices=["fsdp", "ddp", "full-length"])
    parser.add_argument("routes", nargs="+", choices=ROUTES)
    parser.add_argument("--data", type=Path, nargs="*", default=[])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    options = parser.parse_args()
    torch.set_num_threads(1)
    disable_progress_bars()
    examples = rows.load(options.data, hf.AutoTokenizer.from_pretrained(options.model))
    examples = random.Random(0).sample(examples, STEPS * PER_STEP)
    if options.launch == "full-length":
        examples = rows.full_length(examples)[:PER_STEP]
    results: dict[str, dict[str, list[float]]] = {}
    with redirect_stdout(sys.stderr):  # the trainers' logs, which leaves stdout to the result
        timed(options.launch, "on", options.model, examples[:2])  # a process's first run imports and allocates
        for route in options.routes:
            found = timed(options.launch, route, options.model, examples)
            results[route] = found | {"seconds": results.get(route, {}).get("seconds", []) + found["seconds"]}
    if os.environ["RANK"] == "0":
        print(json.dumps(results))


if __name__ == "__main__":
    main()
