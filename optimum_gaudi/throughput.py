"""Rates that leave out warm-up steps and, on request, the time spent logging, evaluating and saving."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from transformers.trainer_pt_utils import find_batch_size

from . import ranks
from .devices import Device
from .messages import say


def count_tokens(batch: Any) -> torch.Tensor | int:
    """The input tokens of a batch, padding left out."""
    tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(tokens, torch.Tensor):
        return 0
    mask = batch.get("attention_mask")
    return mask.count_nonzero() if isinstance(mask, torch.Tensor) and mask.shape == tokens.shape else tokens.numel()


class Throughput:
    """Counts the steps of one call of `train`, so a resumed run warms up again."""

    def __init__(self, device: Device, warmup_steps: int, skip_pauses: bool, replicas: int = 1) -> None:
        self.device, self.warmup_steps, self.skip_pauses, self.replicas = device, warmup_steps, skip_pauses, replicas
        self.warm = False
        self._restart()

    def _restart(self) -> None:
        self.start, self.steps, self.samples = time.perf_counter(), 0, 0
        self.tokens: Any = 0

    def begin_step(self, batches: list[Any]) -> None:
        # Restarting here, not after the last warm-up step, leaves a run that ends in warm-up its whole-run rates.
        if not batches:
            return
        if not self.warm and self.steps >= self.warmup_steps:
            self.warm = True
            if self.steps:
                self.device.synchronize()
                self._restart()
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

    def token_rate(self, key: str) -> dict[str, float]:
        rate = self._rate(self.tokens)
        return {key: rate} if rate else {}

    def _rate(self, count: Any) -> float:
        """Over all ranks, which must all call it."""
        return round(sum(ranks.exchange(int(count))) / self.replicas / self._seconds(), 3)

    def final_rates(self) -> dict[str, float]:
        """What replaces stock Trainer's whole-run rates. The run time stays the true one."""
        if self.warmup_steps and not self.warm:
            say(
                f"throughput_warmup_steps={self.warmup_steps} leaves nothing of this run's {self.steps} step(s), "
                "so the rates include warm-up."
            )
        rates = self.token_rate("train_tokens_per_second")
        if self.warmup_steps or self.skip_pauses:
            rates["train_steps_per_second"] = round(self.steps / self._seconds(), 3)
            rates["train_samples_per_second"] = self._rate(self.samples)
        return rates
