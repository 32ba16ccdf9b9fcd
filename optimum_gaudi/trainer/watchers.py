"""What watches a run from the side: the profiler, the count of batch shapes, and SIGTERM."""

import signal
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import TrainerCallback

from .. import ranks
from ..devices.base import Device
from ..messages import warn_rank_zero
from ..training_args import GaudiArgumentsMixin

_MANY_COMPILATIONS = 16


class Trace:
    """Profiles `steps` steps after the first `warmup` ones, once, into a Chrome trace."""

    def __init__(self, device: Device, args: GaudiArgumentsMixin, phase: str, warmup: int, steps: int) -> None:
        self.device, self.args, self.phase, self.warmup, self.steps = device, args, phase, warmup, steps
        self.done = 0
        self.profiler: torch.profiler.profile | None = None

    def before_step(self) -> None:
        if self.steps and self.done == self.warmup and self.profiler is None:
            kinds = torch.profiler.ProfilerActivity
            self.profiler = torch.profiler.profile(
                activities={kinds.CPU, getattr(kinds, self.device.torch_device.type.upper(), kinds.CPU)},
                record_shapes=self.args.profiling_record_shapes,
                with_stack=self.args.profiling_with_stack,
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
            path = Path(self.args.output_dir) / "profile" / f"{self.phase}-rank{ranks.rank()}.json"
            path.parent.mkdir(parents=True, exist_ok=True)
            self.profiler.export_chrome_trace(str(path))
            warn_rank_zero(f"The profiler's trace is in {path}.")
        elif self.steps:
            warn_rank_zero(
                f"No {self.phase} trace was written: its {self.done} step(s) ended within {self.warmup} of warm-up."
            )
        self.profiler, self.steps = None, 0


class StepEvents(TrainerCallback):
    """Launches a lazy device's work and drives the traces, at the moments for which stock has no method."""

    def __init__(self, device: Device, args: GaudiArgumentsMixin) -> None:
        self.device, self.in_epoch = device, False
        self.training = Trace(device, args, "train", 0, 0)
        self.evaluation = Trace(device, args, "eval", args.profiling_warmup_steps_eval, args.profiling_steps_eval)

    def on_train_begin(self, args: GaudiArgumentsMixin, *_: object, **__: object) -> None:  # type: ignore[override]
        self.training = Trace(self.device, args, "train", args.profiling_warmup_steps, args.profiling_steps)

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.training.before_step()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.device.mark_step()
        self.training.after_step()

    def on_epoch_begin(self, *_: object, **__: object) -> None:
        self.in_epoch = True

    def on_epoch_end(self, *_: object, **__: object) -> None:
        self.in_epoch = False

    def on_train_end(self, *_: object, **__: object) -> None:
        self.training.finish()

    def on_prediction_step(self, *_: object, **__: object) -> None:
        # Stock has just appended to its results, in a new shape each time. On a lazy device, a mark before and one
        # after keep that out of the model's graph.
        self.device.mark_step()
        self.evaluation.after_step()


class ShapeWatch:
    """Says once that a run keeps compiling."""

    def __init__(self, device: Device) -> None:
        self.device, self.watching = device, device.compiles_per_shape or device.settings.torch_compile
        self.shapes: set[object] = set()
        self.compilations: set[float] = set()  # the totals seen after a step: one for each step that compiled

    def note(self, shape: object) -> None:
        if not self.watching:
            return
        self.shapes.add(shape)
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
        self.restore_handler()  # `auto_find_batch_size` begins again
        self._earlier_handler = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "signalled", True))

    def on_step_end(self, *_: object, **__: object) -> None:
        self.due = any(ranks.all_gather_json("the end of a step", self.signalled))

    def exit_if_due(self) -> None:
        # Returning from `train` would let the script export and report a half-trained model as finished.
        if self.due:
            raise SystemExit(128 + signal.SIGTERM)

    def restore_handler(self) -> None:
        if self._earlier_handler is not None:
            signal.signal(signal.SIGTERM, self._earlier_handler)
            self._earlier_handler = None
