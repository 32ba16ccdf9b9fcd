"""What we add to stock's logs: rates, memory and the device's counters."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from transformers.trainer_pt_utils import find_batch_size

from .. import ranks
from ..balancing.plan import slowest
from ..devices.base import Device
from ..messages import warn_rank_zero

_MEMORY_KEYS = ("memory_allocated (GB)", "max_memory_allocated (GB)", "total_memory_available (GB)")
Objective = Callable[[dict[str, float]], float]


def device_metrics(device: Device) -> dict[str, float]:
    gibibytes = (round(size / 2**30, 2) for size in device.memory())
    return dict(zip(_MEMORY_KEYS, gibibytes, strict=True)) | device.counters()


def without_keys(keys: frozenset[str], objective: Objective, metrics: dict[str, float]) -> float:
    return objective({key: value for key, value in metrics.items() if key not in keys})


def count_tokens(batch: object) -> torch.Tensor | int:
    """The input tokens of a batch, padding left out."""
    if not isinstance(batch, Mapping) or not isinstance(tokens := batch.get("input_ids"), torch.Tensor):
        return 0
    mask = batch.get("attention_mask")
    return mask.count_nonzero() if isinstance(mask, torch.Tensor) and mask.shape == tokens.shape else tokens.numel()


class Throughput:
    """Rates that leave out warm-up steps and, on request, the time spent logging, evaluating and saving.

    It counts the steps of one call of `train`, so a resumed run warms up again.
    """

    def __init__(self, device: Device, warmup_steps: int, skip_pauses: bool, tp_size: int) -> None:
        self.device, self.warmup_steps, self.skip_pauses, self.tp_size = device, warmup_steps, skip_pauses, tp_size
        self.warm = False
        self.start, self.steps, self.samples = time.perf_counter(), 0, 0
        self.tokens: torch.Tensor | int = 0  # a tensor until a rate is asked for, so that no step waits for it
        self.tokens_per_second = self.samples_per_second = 0.0  # of all ranks, at the latest `sum_over_ranks`

    def begin_step(self, batches: list[object]) -> None:
        # Restarting here, not after the last warm-up step, leaves a run that ends in warm-up its whole-run rates.
        if not batches:
            return
        if not self.warm and self.steps >= self.warmup_steps:
            self.warm = True
            if self.steps:
                self.device.synchronize()
                self.start, self.steps, self.samples, self.tokens = time.perf_counter(), 0, 0, 0
        self.steps += 1
        self.samples += sum(find_batch_size(batch) or 0 for batch in batches)
        self.tokens += sum(map(count_tokens, batches))

    @contextmanager
    def pause(self) -> Iterator[None]:
        if not self.skip_pauses:
            yield
            return
        self.device.synchronize()  # queued work belongs to training
        began = time.perf_counter()
        yield
        self.start += time.perf_counter() - began

    def _seconds(self) -> float:
        return max(time.perf_counter() - self.start, 1e-9)

    def sum_over_ranks(self) -> None:
        counts = ranks.all_gather_json("log", (int(self.tokens), self.samples))
        rates = [round(sum(column) / self.tp_size / self._seconds(), 3) for column in zip(*counts, strict=True)]
        self.tokens_per_second, self.samples_per_second = rates

    def token_rate(self, key: str) -> dict[str, float]:
        return {key: self.tokens_per_second} if self.tokens_per_second else {}

    def final_rates(self) -> dict[str, float]:
        """What replaces stock Trainer's whole-run rates. The run time stays the true one."""
        if self.warmup_steps and not self.warm:
            warn_rank_zero(
                f"throughput_warmup_steps={self.warmup_steps} leaves nothing of this run's {self.steps} step(s), "
                "so the rates include warm-up."
            )
        rates = self.token_rate("train_tokens_per_second")
        if self.warmup_steps or self.skip_pauses:
            rates["train_steps_per_second"] = round(self.steps / self._seconds(), 3)
            rates["train_samples_per_second"] = self.samples_per_second
        return rates


class Imbalance:
    """By what share the slowest rank's positions exceeded the mean of the ranks', wherever they wait for each other."""

    def __init__(self, meets_each_pass: bool) -> None:
        self.meets_each_pass = meets_each_pass
        self.steps: list[list[int]] = []  # this rank's positions in each pass, since the latest `sum_over_ranks`
        self.latest, self.whole_run = (0.0, 0.0), (0.0, 0.0)  # the slowest's, and the mean

    def note(self, positions: int, begins_step: bool) -> None:
        if begins_step or not self.steps:
            self.steps.append([])
        self.steps[-1].append(positions)

    def sum_over_ranks(self) -> None:
        everyones, self.steps = ranks.all_gather_json("log", self.steps), []
        most = sum(slowest(step, self.meets_each_pass) for step in zip(*everyones, strict=False))
        mean = sum(sum(step) for steps in everyones for step in steps) / len(everyones)
        self.latest, self.whole_run = (most, mean), (self.whole_run[0] + most, self.whole_run[1] + mean)

    def latest_share(self) -> dict[str, float]:
        return _excess("rank_imbalance", *self.latest)

    def final_share(self) -> dict[str, float]:
        return _excess("train_rank_imbalance", *self.whole_run)


def _excess(key: str, most: float, mean: float) -> dict[str, float]:
    return {key: round(most / mean - 1, 4)} if mean else {}
