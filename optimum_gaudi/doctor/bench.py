"""Times a few training steps of a small Llama through GaudiTrainer, in one of the modes of `gaudi-doctor --bench`."""

import logging
import math
import time
from collections.abc import Callable
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest import SkipTest

import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainerCallback, TrainerControl, TrainerState

from ..devices.hpu_checks import expect
from ..messages import logger
from ..trainer import GaudiTrainer
from ..training_args import GaudiTrainingArguments
from . import bridge
from .runner import Findings


class Size(NamedTuple):
    layers: int
    hidden: int
    vocabulary: int
    rows: int
    length: int
    warmup_steps: int
    timed_steps: int


# FP8 scales change at intervals. Warm-up has to compile such a step, and the timed steps have to pay for theirs.
ON_A_CARD = Size(layers=8, hidden=2048, vocabulary=32000, rows=2, length=2048, warmup_steps=20, timed_steps=32)
ON_THE_SIMULATOR = Size(layers=2, hidden=64, vocabulary=128, rows=2, length=32, warmup_steps=3, timed_steps=3)


class _Clock(TrainerCallback):
    """Waits for the card only around the timed steps, so that they overlap as they do in a real run."""

    def __init__(self, size: Size, progress: Callable[[], None]) -> None:
        self.size, self.progress, self.times = size, progress, [time.perf_counter()]

    def on_step_begin(self, _: object, state: TrainerState, *__: object, **___: object) -> None:  # type: ignore[override]
        self.progress()
        if state.global_step == self.size.warmup_steps:
            self._read()

    def on_step_end(self, _: object, state: TrainerState, control: TrainerControl, **__: object) -> None:  # type: ignore[override]
        # A logged loss is the mean since the last entry, so the last step needs an entry just before it.
        control.should_log = state.global_step in (self.size.warmup_steps, state.max_steps - 1, state.max_steps)
        if state.global_step == state.max_steps:
            self._read()

    def _read(self) -> None:
        bridge.module("core").mark_step()
        bridge.hpu().synchronize()
        self.times.append(time.perf_counter())


class _Lines(logging.Handler):
    def __init__(self, lines: list[str], progress: Callable[[], None]) -> None:
        super().__init__()
        self.lines, self.progress = lines, progress

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage().removeprefix("[optimum_gaudi] "))
        self.progress()


def _trainer(mode: str, size: Size, folder: str) -> GaudiTrainer:
    steps = size.warmup_steps + size.timed_steps
    config = LlamaConfig(
        num_hidden_layers=size.layers,
        hidden_size=size.hidden,
        intermediate_size=4 * size.hidden,
        num_attention_heads=16,
        num_key_value_heads=4,
        vocab_size=size.vocabulary,
        use_cache=False,
    )
    # Every mode gets the same weights and rows, and the rows use few tokens, so the losses fall and can be compared.
    model = LlamaForCausalLM(config)
    rows = torch.randint(size.vocabulary // 8, (steps * size.rows, size.length))
    arguments = GaudiTrainingArguments(
        folder,
        use_habana=True,
        bf16=True,
        torch_compile=mode != "eager",
        fp8=mode == "fp8",
        max_steps=steps,
        per_device_train_batch_size=size.rows,
        learning_rate=1e-4,
        logging_strategy="no",
        logging_nan_inf_filter=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    return GaudiTrainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])


def measure(mode: str, findings: Findings, progress: Callable[[], None]) -> None:
    """Adds the mode's figures and log to the findings. `progress` saves them, and shows that the run is alive."""
    if mode != "eager":
        bridge.skip_unless_mode("eager", "gaudi-doctor --bench")
    if mode == "fp8" and findings.card == "GAUDI":
        raise SkipTest("first-generation Gaudi has no FP8")
    size = ON_THE_SIMULATOR if findings.simulated else ON_A_CARD
    logger.addHandler(_Lines(findings.logs.setdefault(mode, []), progress))
    with TemporaryDirectory() as folder:
        trainer = _trainer(mode, size, folder)
        trainer.add_callback(clock := _Clock(size, progress))
        trainer.train()
    start, warm, end = clock.times
    warmed_up, _, last = (entry for entry in trainer.state.log_history if "loss" in entry)
    expect(math.isfinite(last["loss"]), f"the loss is {last['loss']}")
    figures = findings.figures[mode] = size._asdict() | {
        "warmup_seconds": round(warm - start, 2),
        "step_seconds": round((end - warm) / size.timed_steps, 4),
        "tokens_per_second": round(size.timed_steps * size.rows * size.length / (end - warm)),
        "peak_memory_gib": last["max_memory_allocated (GB)"],
        "final_loss": round(last["loss"], 4),
    }
    if "cpu_fallbacks" in last:  # a release may lack a metric
        figures["cpu_fallbacks"] = last["cpu_fallbacks"]
    if "graph_compilations" in last:
        figures["graph_compilations"] = last["graph_compilations"]
        figures["late_compilations"] = last["graph_compilations"] - warmed_up["graph_compilations"]
