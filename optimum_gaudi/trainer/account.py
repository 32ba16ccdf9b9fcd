"""Where the time of one call of `train` went, and how much of its work was of no use."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

from .. import ranks
from ..devices.base import Device
from ..messages import warn_rank_zero
from ..planning.flops import Flops, row_lengths

if TYPE_CHECKING:
    from .training import TrainingRun

T = TypeVar("T")
_ACTIVITIES = {
    "data": "waiting for data",
    "compiling": "compiling",
    "steps": "steps",
    "evaluation": "evaluation",
    "saving": "saving",
}
_WORTH_NAMING = 0.02  # of the run's time


class Account:
    """It reads the host's clock, and waits for the device only before an evaluation or a save."""

    def __init__(self, device: Device, flops: Flops) -> None:
        self.device, self.flops = device, flops
        self.seconds = dict.fromkeys(_ACTIVITIES, 0.0)
        self.lengths = Counter[int]()  # of the rows that this rank has read
        self.positions = self.passes = self.recomputed = 0  # the last in operations per token, summed over the passes
        self._activity, self._since, self._compiled = "steps", time.perf_counter(), self.device.compiling_seconds()

    def _turn_to(self, activity: str) -> None:
        now, compiled = time.perf_counter(), self.device.compiling_seconds()
        compiling = min(max(compiled - self._compiled, 0), now - self._since)
        self.seconds["compiling"] += compiling
        self.seconds[self._activity] += now - self._since - compiling
        self._activity, self._since, self._compiled = activity, now, compiled

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        if activity != "data":
            self.device.synchronize()  # queued work belongs to the steps
        before = self._activity
        self._turn_to(activity)
        try:
            yield
        finally:
            self._turn_to(before)

    def waiting_for(self, batches: Iterator[T]) -> Iterator[T]:
        while True:
            with self.timing("data"):
                found = list(islice(batches, 1))
            if not found:
                return
            yield found.pop()

    def note_step(self, batches: Iterable[object]) -> None:
        self.lengths.update(length for batch in batches for length in row_lengths(batch))

    def note_pass(self, positions: int, recomputed: Collection[int]) -> None:
        self.positions, self.passes = self.positions + positions, self.passes + 1
        self.recomputed += sum(self.flops.forward_by_block[block] for block in recomputed)

    def close(self, run: "TrainingRun") -> dict[str, float]:
        """Says the account, and returns it as metrics. Every rank must call this, after the last `sum_over_ranks`."""
        self._turn_to("steps")
        tokens = sum(length * rows for length, rows in self.lengths.items())
        own = self.seconds | {"tokens": tokens, "positions": self.positions, "flops": self.flops.of_rows(self.lengths)}
        everyones = ranks.all_gather_json("the end of training", own)
        mean = {name: sum(theirs[name] for theirs in everyones) / len(everyones) for name in own}
        if not self.passes:
            return {}
        again, (most, even) = self.recomputed / self.passes, run.imbalance.whole_run
        shares = {
            "padding": max(1 - mean["tokens"] / mean["positions"], 0) if mean["positions"] else 0.0,
            "recompute": again / (again + self.flops.per_token) if again else 0.0,
            "imbalance": 1 - even / most if most else 0.0,
        }
        rates = self._rates(run, mean["flops"] / mean["tokens"]) if mean["tokens"] else {}
        self._say(run, rates, {name: mean[name] for name in _ACTIVITIES}, shares)
        times = {f"train_{name}_seconds": round(mean[name], 3) for name in _ACTIVITIES}
        return rates | times | {f"train_{name}_share": round(share, 4) for name, share in shares.items()}

    def _rates(self, run: "TrainingRun", flops_per_token: float) -> dict[str, float]:
        rate, card = run.throughput.tokens_per_second / self.device.count, self.device.card
        rates = {"train_tokens_per_second_per_device": round(rate, 3)}
        if card and self.flops.from_tokens:
            peak = card.fp8_flops if run.trainer.args.fp8 else card.bf16_flops
            rates["train_mfu"] = float(f"{rate * flops_per_token / peak:.4g}")
        return rates

    def _say(
        self, run: "TrainingRun", rates: dict[str, float], seconds: dict[str, float], shares: dict[str, float]
    ) -> None:
        total, lines = sum(seconds.values()), {}
        if rate := rates.get("train_tokens_per_second_per_device"):
            mfu = rates.get("train_mfu")
            lines["speed"] = f"{rate:,.0f} tokens a second on each device" + (f", {mfu:.1%} of its peak" if mfu else "")
        lines["time"] = ", ".join(f"{seconds[name]:,.1f} s {words}" for name, words in _ACTIVITIES.items())
        lines["in steps"] = ", ".join(f"{share:.0%} {name}" for name, share in shares.items())
        wasted = {name: seconds[name] for name in seconds if name != "steps"}
        wasted |= {name: share * seconds["steps"] for name, share in shares.items()}
        largest = max(wasted, key=wasted.__getitem__)
        verdict = f"No waste takes more than {_WORTH_NAMING:.0%} of the time."
        if (share := wasted[largest] / total) > _WORTH_NAMING:
            name = _ACTIVITIES.get(largest, largest)
            verdict = f"The largest waste is {name}, at {share:.0%} of the time. Try {_cure(largest, run)}."
        table = "".join(f"\n  {topic + ':':<11}{text}" for topic, text in lines.items())
        warn_rank_zero(f"Account of this run:{table}\n  {verdict}")


def _cure(waste: str, run: "TrainingRun") -> str:
    args, verdicts = run.trainer.args, run.batches.verdicts

    def turning_on(option: str) -> str | None:
        """None if it is on, or if insisting on it would be an error."""
        if getattr(args, option) is False:
            return f"leaving out --{option} False"
        return f"--{option} True" if verdicts.has_offered(option) else None

    few_shapes = len(run.shapes.shapes) <= 2 and run.device.compiles
    return {
        "data": f"--dataloader_num_workers {max(2 * args.dataloader_num_workers, 4)}",
        "compiling": "--torch_compile False for so short a run" if few_shapes else "--shape_buckets with few lengths",
        "evaluation": "a larger --eval_steps" if args.eval_strategy == "steps" else "a smaller evaluation set",
        "saving": "a larger --save_steps" if args.async_save else "--async_save True",
        "padding": turning_on("skip_padding") or "--train_sampling_strategy group_by_length",
        "recompute": "--memory_budget 0.9" if args.memory_budget is None else "a larger --memory_budget",
        "imbalance": turning_on("balance_steps") or "a larger --gradient_accumulation_steps",
    }[waste]
