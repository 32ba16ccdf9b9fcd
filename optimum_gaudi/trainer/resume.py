"""What a run needs beyond stock's files to go on as if it had never stopped, and the first epoch after it has."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from transformers.trainer_callback import ExportableState

from .. import ranks
from ..batching.known import foreign_origin
from ..checkpoints.manifest import STATE, read_manifest
from ..checkpoints.trees import load_tree, save_tree
from . import upstream
from .reader import Position, start_workers
from .run_names import is_same_run

if TYPE_CHECKING:
    from .mixin import GaudiTrainerMixin
    from .training import TrainingRun

STOPS = "stopped_on_save"  # in the manifest: the flags of `control` that were set once the files had been written


class Postponed(NamedTuple):
    """What was due at the step at which SIGTERM stopped a run."""

    evaluation: bool
    save: bool


def _path(folder: Path) -> Path:
    return folder / f"run_state_{ranks.rank()}.safetensors"


def _steps_setup(trainer: "GaudiTrainerMixin") -> list[int | None]:
    """While these stay the same, a number of steps means the same place in an epoch."""
    length = trainer._gaudi.epoch_length
    steps = length and ceil(length / trainer.args.gradient_accumulation_steps)
    return [trainer.get_total_train_batch_size(trainer.args), steps]


def _outside_parameters(trainer: "GaudiTrainerMixin") -> list[torch.Tensor]:
    """Those that the optimizer trains beside the model's, such as a loss's temperature. Stock saves none of them."""
    if trainer.optimizer is None or trainer._gaudi.layout.storage != "whole":
        return []
    inside = set(trainer.model.parameters())
    return [held for group in trainer.optimizer.param_groups for held in group["params"] if held not in inside]


def save_run_state(trainer: "GaudiTrainerMixin", run: "TrainingRun", folder: Path) -> None:
    position, state, control = run.reader.position, trainer.state, trainer.control
    common = {
        "step": state.global_step,
        "setup": _steps_setup(trainer),
        "ranks": [ranks.world_size(), trainer.args.gradient_accumulation_steps],
        "context": trainer.args.context_parallel_size,
        "epoch_closed": not trainer._gaudi.events.in_epoch,
        "stopped": control.should_training_stop and state.global_step < state.max_steps,
        "postponed": run.postponed,
        "place": [position.epoch, position.batches, position.ended or control.should_epoch_stop],
        "evaluation_workers": upstream.kept_evaluation_loaders(trainer),
    }
    own = {"position": vars(position), "random": run.reader.random.state(), "outside": _outside_parameters(trainer)}
    save_tree({"common": common, **own}, _path(folder))


class Resume:
    """`epoch` and `batches` are where stock would go on. It counts from the step, and knows no stream's length."""

    def __init__(self, trainer: "GaudiTrainerMixin", folder: Path, epoch: int, batches: int) -> None:
        self.trainer, self.folder, args, state = trainer, folder, trainer.args, trainer.state
        with ranks.together("reading the run's state"):
            self.own: dict[str, Any] = load_tree(_path(folder)) if _path(folder).exists() else {}
        everyones = ranks.all_gather_json("sharing the run's state", self.own.get("common"))
        if (everyones[0] or {}).get("step") != state.global_step:  # if someone has edited the step, that wins
            everyones, self.own = [None], {}
        self.common = common = everyones[0] or {}
        accumulation, ended, self.epoch_closed = args.gradient_accumulation_steps, False, True
        same_steps = ranks.broadcast_json("resuming", common.get("setup") == _steps_setup(trainer))
        if same_steps:
            (epoch, batches, _), self.epoch_closed = common["place"], common["epoch_closed"]
            batches = ceil(batches / common["ranks"][1]) * accumulation
            ended = all(theirs["place"][2] for theirs in everyones if theirs)  # ranks' own streams may differ in length
        elif trainer._gaudi.epoch_length is None and state.epoch:  # for a stream, its fraction is of `max_steps`
            epoch, earlier_max_steps = ceil(state.epoch) - 1, json.loads((folder / STATE).read_bytes())["max_steps"]
            batches = ceil(round((state.epoch - epoch) * earlier_max_steps, 4)) * accumulation
        self.batches = 0 if args.ignore_data_skip else batches
        exact = same_steps and all(everyones) and common["ranks"] == [ranks.world_size(), accumulation]
        exact = exact and common.get("context", 1) == args.context_parallel_size
        self.position = Position(**self.own["position"]) if exact and self.batches else Position(epoch, self.batches)

        manifest = ranks.broadcast_json("resuming", {key: read_manifest(folder).get(key) for key in ("run", STOPS)})
        stops = manifest[STOPS] or ()
        self.position.ended = ended or (same_steps and "should_epoch_stop" in stops)
        self.postponed = Postponed(*common["postponed"]) if common.get("postponed") else None
        # Someone who resumes by hand may want to go on after an early stop. Nobody asked for these two breaks.
        self.seamless = bool(self.postponed or is_same_run(manifest["run"], trainer._gaudi.saves.run))
        stopped = common.get("stopped") or "should_training_stop" in stops
        self.finished = state.global_step >= state.max_steps or (self.seamless and stopped)
        self.epoch_closed |= self.position.ended and not self._is_anything_due_at_epoch_end()
        self._restored = False

    def _is_anything_due_at_epoch_end(self) -> bool:
        args, callbacks = self.trainer.args, self.trainer.callback_handler.callbacks
        by_epoch = "epoch" in (args.eval_strategy, args.save_strategy)
        own = any(foreign_origin(callback.on_epoch_end) for callback in callbacks)
        return any(ranks.all_gather_json("resuming", bool(self.postponed) or by_epoch or own))

    @property
    def _at_new_epoch(self) -> bool:
        return self.position.ended and self.epoch_closed

    @property
    def start(self) -> tuple[int, int]:
        """The epoch for stock's loop to begin with, and the batches to skip in it."""
        return (self.position.epoch + 1, 0) if self._at_new_epoch else (self.position.epoch, self.batches)

    @contextmanager
    def beginning_epoch(self, run: "TrainingRun") -> Iterator[None]:
        """Spans `on_epoch_begin`, which stock calls a second time for an epoch that had begun."""
        if self._at_new_epoch:
            self.restore()
        elif self.position.before_callbacks:
            run.reader.random.set_state(self.position.before_callbacks)
        groups = self.trainer.optimizer.param_groups if self.trainer.optimizer else []
        settings = [dict(group) for group in groups]
        yield
        if not self._at_new_epoch and (self.seamless or self.position.ended):  # what it changes is in the checkpoint
            for group, saved in zip(groups, settings, strict=False):
                group.update(saved)

    def restore(self) -> None:
        if self._restored:
            return
        trainer, run, self._restored = self.trainer, self.trainer._gaudi.training, True
        assert run is not None, "stock calls _prepare_for_training first"
        run.reader.position = self.position
        # For a checkpoint that does not have it, the best guess is the state at which a new run would begin.
        self.position.epoch_starts = self.position.epoch_starts or [run.reader.random.state()]
        if trainer.args.dataloader_persistent_workers and trainer.eval_dataset is not None:
            names: list[str | None] = [*trainer.eval_dataset] if isinstance(trainer.eval_dataset, dict) else [None]
            for name in names:
                if (name or "eval") in self.common.get("evaluation_workers", ()):
                    start_workers(trainer.get_eval_dataloader(name))
        if self.own:
            run.reader.random.set_state(self.own["random"])
        upstream.load_random_state(trainer, self.folder)
        outside, saved = _outside_parameters(trainer), self.own.get("outside", [])
        if [parameter.shape for parameter in outside] == [value.shape for value in saved]:
            for parameter, value in zip(outside, saved, strict=True):
                parameter.detach().copy_(value)
        if self.seamless:
            self._restore_callbacks()

    def _restore_callbacks(self) -> None:
        """In place, since the script may hold them. An early stop then comes at the unbroken run's step."""
        callbacks = [each for each in self.trainer.callback_handler.callbacks if isinstance(each, ExportableState)]
        for name, saved in cast(dict[str, Any], self.trainer.state.stateful_callbacks).items():
            alike = [callback for callback in callbacks if type(callback).__name__ == name]
            # For several of one class, stock appends their states at each save.
            for callback, state in zip(
                alike, saved[-len(alike) :] if isinstance(saved, list) else [saved], strict=False
            ):
                for attribute, value in state.get("attributes", {}).items():
                    setattr(callback, attribute, value)

    def run_epoch(self, run: "TrainingRun", log_save_evaluate: Callable[[], None], stock: Callable[[], None]) -> None:
        """First what the saving run had not got to: a postponed evaluation, and the end of its epoch."""
        trainer, position, control = self.trainer, self.position, self.trainer.control
        self.restore()
        control.should_training_stop, control.should_log = self.finished, False
        control.should_evaluate = control.should_save = False
        if self.postponed and self.postponed.evaluation and trainer.eval_dataset is not None:
            control.should_evaluate, control.should_save = self.postponed
            log_save_evaluate()
            position.ended |= trainer.control.should_epoch_stop
        over = trainer.control.should_training_stop or position.ended
        if over and not self.epoch_closed:
            trainer.control = trainer.callback_handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
            log_save_evaluate()
        if trainer.control.should_training_stop:
            return
        if position.ended:
            run.reader.pass_epoch()
            if not self.epoch_closed:
                return
        epoch, batches = self.start
        run.reader.go_on() if batches else run.reader.begin_epoch(epoch)
        with upstream.skipping_random_state(trainer):
            stock()
