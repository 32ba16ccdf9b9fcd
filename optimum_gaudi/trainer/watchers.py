"""What watches a run from the side: the profiler, the count of batch shapes, and SIGTERM."""

import signal
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from transformers import TrainerCallback, TrainerControl

from .. import ranks
from ..devices.base import Device
from ..messages import warn_rank_zero

_MANY_COMPILATIONS = 16


class Trace:
    """Profiles `steps` steps after the first `warmup` ones, once, into a Chrome trace."""

    def __init__(self, device: Device, phase: str, warmup: int, steps: int, shapes: bool, stacks: bool) -> None:
        self.device, self.phase, self.warmup, self.steps = device, phase, warmup, steps
        self.shapes, self.stacks, self.done = shapes, stacks, 0
        self.profiler: torch.profiler.profile | None = None

    def before_step(self) -> None:
        if self.steps and self.done == self.warmup and self.profiler is None:
            kinds = torch.profiler.ProfilerActivity
            activities = {kinds.CPU, getattr(kinds, self.device.torch_device.type.upper(), kinds.CPU)}
            self.profiler = torch.profiler.profile(
                activities=activities, record_shapes=self.shapes, with_stack=self.stacks
            )
            self.profiler.start()

    def after_step(self, output_dir: str | None) -> None:
        self.done += 1
        if self.done == self.warmup + self.steps:
            self.finish(output_dir)

    def finish(self, output_dir: str | None) -> None:
        if self.profiler is not None:
            self.device.synchronize()
            self.profiler.stop()
            path = Path(output_dir or "") / "profile" / f"{self.phase}-rank{ranks.rank()}.json"
            path.parent.mkdir(parents=True, exist_ok=True)
            self.profiler.export_chrome_trace(str(path))
            warn_rank_zero(f"The profiler's trace is in {path}.")
        elif self.steps:
            warn_rank_zero(
                f"No {self.phase} trace was written: its {self.done} step(s) ended within {self.warmup} of warm-up."
            )
        self.profiler, self.steps = None, 0


class ShapeWatch:
    """Says once that a run keeps compiling."""

    def __init__(self, device: Device) -> None:
        self.device, self.watching = device, device.compiles_per_shape or device.settings.torch_compile
        self.shapes: set[tuple[torch.Size | None, ...]] = set()
        self.compilations: set[float] = set()  # the totals seen after a step: one for each step that compiled

    def note(self, inputs: object) -> None:
        if not self.watching:
            return
        if isinstance(inputs, Mapping):
            self.shapes.add(tuple(getattr(value, "shape", None) for value in inputs.values()))
        self.compilations.add(self.device.counters().get("graph_compilations", 0))
        if max(len(self.shapes), len(self.compilations)) > _MANY_COMPILATIONS:
            self.watching = False
            warn_rank_zero(
                f"The device keeps compiling: {len(self.shapes)} batch shapes so far, and each new one stalls it. Set "
                "shape_buckets to a few lengths, such as [256, 1024], or pad batches to one length in the collator."
            )


class Preemption(TrainerCallback):
    """`enable_jit_checkpoint` for several ranks: after SIGTERM they all save the same, finished step."""

    signalled = due = False
    _earlier_handler: Callable[..., object] | int | None = None

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.signalled = self.due = False
        self._earlier_handler = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "signalled", True))

    def on_step_end(self, args: object, state: object, control: TrainerControl, **_: object) -> None:
        self.due = any(ranks.all_gather_json("the end of a step", self.signalled))
        if self.due:
            control.should_save, control.should_evaluate = True, False

    def exit_if_due(self) -> None:
        # Returning from `train` would let the script export and report a half-trained model as finished.
        if self.due:
            raise SystemExit(128 + signal.SIGTERM)

    def restore_handler(self) -> None:
        if self._earlier_handler is not None:
            signal.signal(signal.SIGTERM, self._earlier_handler)
            self._earlier_handler = None
