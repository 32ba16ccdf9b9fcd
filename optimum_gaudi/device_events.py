"""The callback that launches a lazy device's work and writes profiler traces."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from . import ranks
from .devices import Device
from .messages import say

_MANY_COMPILATIONS = 16


class Trace:
    """Profiles `steps` steps after the first `warmup` ones, once, into a Chrome trace."""

    def __init__(self, device: Device, phase: str, warmup: int, steps: int) -> None:
        self.device, self.phase, self.warmup, self.steps = device, phase, warmup, steps
        self.done = 0
        self.profiler: Any = None

    def before_step(self) -> None:
        if self.steps and self.done == self.warmup and self.profiler is None:
            self.profiler = torch.profiler.profile(
                activities=self.device.profiler_activities(),
                record_shapes=self.device.args.profiling_record_shapes,
                with_stack=self.device.args.profiling_with_stack,
            )
            self.profiler.start()

    def after_step(self) -> None:
        self.done += 1
        if self.done == self.warmup + self.steps:
            self.finish()

    def finish(self) -> None:
        if self.profiler is not None:
            self.device.synchronize()
            self.profiler.stop()
            path = Path(self.device.args.output_dir) / "profile" / f"{self.phase}-rank{ranks.rank()}.json"
            path.parent.mkdir(parents=True, exist_ok=True)
            self.profiler.export_chrome_trace(str(path))
            say(f"The profiler's trace is in {path}.")
        elif self.steps:
            say(f"No {self.phase} trace was written: its {self.done} step(s) ended within {self.warmup} of warm-up.")
        self.profiler, self.steps = None, 0


class DeviceEvents(TrainerCallback):
    def __init__(self, device: Device) -> None:
        self.device, args = device, device.args
        self.evaluation = Trace(device, "eval", args.profiling_warmup_steps_eval, args.profiling_steps_eval)

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        self.shapes: set[Any] = set()
        self.compilations: set[float] = set()  # the totals seen after a step: one for each step that compiled
        self.watching = self.device.compiles_per_shape or args.torch_compile
        self.training = Trace(self.device, "train", args.profiling_warmup_steps, args.profiling_steps)

    def note_shapes(self, inputs: Any) -> None:
        if not self.watching:
            return
        if isinstance(inputs, Mapping):
            self.shapes.add(tuple(getattr(value, "shape", None) for value in inputs.values()))
        self.compilations.add(self.device.counters().get("graph_compilations", 0))
        if max(len(self.shapes), len(self.compilations)) > _MANY_COMPILATIONS:
            self.watching = False
            say(
                f"The device keeps compiling: {len(self.shapes)} batch shapes so far, and each new one stalls it. Set "
                "shape_buckets to a few lengths, such as [256, 1024], or pad batches to one length in the collator."
            )

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.training.before_step()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.device.mark_step()
        self.training.after_step()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.training.finish()

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        self.device.mark_step()
        self.evaluation.after_step()
