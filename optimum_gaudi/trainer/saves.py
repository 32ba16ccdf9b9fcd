"""A run's checkpoints, from the claim on their folder to the last write, which may end steps after it began."""

import copy
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from transformers import TrainerControl, TrainerState, TrainingArguments

from .. import job, ranks
from ..checkpoints.background import Action, Snapshots, in_background
from ..checkpoints.claim import Claim
from ..checkpoints.folders import recover
from ..checkpoints.staging import Staging
from ..messages import logger, warn_rank_zero
from ..overrides import override
from . import upstream
from .async_plan import names_in_callbacks, plan_async_save
from .checkpointing import Checkpointer
from .resume import STOPS
from .run_names import name_run

if TYPE_CHECKING:
    from .mixin import GaudiTrainerMixin


@dataclass
class Pending:
    """A save whose thread may still be at work."""

    staging: Staging
    outcome: Future[None]
    state: TrainerState | None  # as it was saved, until the callbacks and the Hub have heard of the checkpoint


class Saves:
    def __init__(self) -> None:
        self.run: str | None = None  # names this call of `train` in every start of its job
        self.later: dict[str, Snapshots] = {}  # during a save, its parts that go to the thread
        self._claims: dict[Path, Claim] = {}
        self._snapshots = Snapshots()
        self._pending: Pending | None = None
        self._in_loop = False
        self._said: set[str] = set()

    def begin(self, trainer: "GaudiTrainerMixin", reads_folder: bool) -> None:
        args, searching = trainer.args, trainer.hp_search_backend is not None
        saves = args.save_strategy != "no" or args.enable_jit_checkpoint
        # A search may choose other values when it starts again, and each of its trials has a folder of its own.
        resumable = not (searching or args.save_only_model)
        self.run = ranks.broadcast_json("naming the run", name_run(trainer) if resumable else None)
        if (saves or reads_folder or job.restarts()) and not searching:
            self._claim(trainer, Path(args.output_dir))
        if job.may_restart() and not (resumable and saves):
            reason = "is part of a search" if searching else "saves the model only" if saves else "saves no checkpoints"
            warn_rank_zero(f"This run {reason}, so after a restart it would begin again.")

    def before_event(self, trainer: "GaudiTrainerMixin", event: str) -> None:
        """A callback that looks into the output folder finds it at rest, and one that trains on finds it free."""
        if event == "on_train_end":
            self.end()
        elif event in ("on_save", "on_epoch_end") and self._pending:
            used = names_in_callbacks(trainer, event).values()
            if any("output_dir" in names for names in used):
                self.join()

    def _claim(self, trainer: "GaudiTrainerMixin", folder: Path) -> Claim:
        if folder not in self._claims:
            first_on_node = trainer.args.local_process_index <= 0  # accelerate leaves it at -1 on some XLA devices
            self._claims[folder] = claim = Claim(folder, first_on_node)
            with ranks.together("finishing an earlier save"):
                if claim.owner:
                    recover(folder)
            if claim.file_systems > 1 and not trainer.args.save_on_each_node:
                warn_rank_zero(f"The nodes do not share {folder}. To resume from it, set save_on_each_node=True.")
        return self._claims[folder]

    @contextmanager
    def in_loop(self, trainer: "GaudiTrainerMixin") -> Iterator[None]:
        """Spans the place where stock's loop saves. A script that calls for a checkpoint itself gets it at once."""
        on_save = partial(self._on_save, trainer.callback_handler.on_save)
        with override(self, "_in_loop", True), upstream.around_on_save(trainer, on_save):
            yield

    def save(self, trainer: "GaudiTrainerMixin", trial: object, stock: Action) -> None:
        """Stock's own save, into a folder that gets its name only when it is whole."""
        args, state, runtime = trainer.args, trainer.state, trainer._gaudi
        self.wait(trainer)
        with ExitStack() as stack:
            if runtime.training is None:
                stack.callback(self.end)
            parts = self._parts_for_later(trainer)
            claim = self._claim(trainer, upstream.run_dir(trainer, trial))
            staging = Staging(claim, state.global_step, args.should_save)
            with staging.explaining_failure():
                staging.open()
                with override(self, "later", dict.fromkeys(parts or (), self._snapshots)):
                    facts = Checkpointer(trainer).save_files(staging, stock)
                staging.take_in_strays()
                commit = partial(_commit, staging, facts, args.save_total_limit, state.best_model_checkpoint)
                if parts is None:
                    commit(flush=False)
            if parts is None:
                self._pending = Pending(staging, in_background(partial(_finish, staging)), None)
                if args.push_to_hub:
                    upstream.upload(trainer, staging.final, state)
            else:
                outcome = in_background(partial(_finish, staging, self._snapshots.writes, partial(commit, flush=True)))
                self._pending = Pending(staging, outcome, _copy(state))
            if runtime.training is None or runtime.preemption.due:
                self.wait(trainer)
        if runtime.preemption.due:
            upstream.finish_uploads(trainer)
            warn_rank_zero(f"Stopping on SIGTERM. Go on from {staging.final} with resume_from_checkpoint=True.")

    def _parts_for_later(self, trainer: "GaudiTrainerMixin") -> list[str] | None:
        """None for a save that blocks."""
        if not (trainer.args.async_save and self._in_loop) or trainer._gaudi.preemption.due:
            return None
        parts, remarks = plan_async_save(trainer)
        for remark in sorted(set(remarks) - self._said):
            self._said.add(remark)
            warn_rank_zero(remark)
        self._snapshots.recycle()
        # A script may have a callback on one rank only.
        everyones = ranks.all_gather_json("planning a save", parts)
        agreed = [part for part in parts or () if all(part in (theirs or ()) for theirs in everyones)]
        return None if None in everyones else agreed

    def _on_save(
        self,
        stock: Callable[..., TrainerControl],
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
    ) -> TrainerControl:
        if self._pending and self._pending.state:  # `wait` will tell the callbacks
            control.should_save = False
            return control
        control = stock(args, state, control)
        if self._pending:
            _amend(self._pending.staging, state, control)
        return control

    def poll(self, trainer: "GaudiTrainerMixin") -> None:
        """At the end of a step. All ranks take note of a finished save at the same one, since callbacks may meet."""
        if self._pending and all(ranks.all_gather_json("the end of a save", self._pending.outcome.done())):
            self.wait(trainer)

    def wait(self, trainer: "GaudiTrainerMixin") -> None:
        """Until the latest save has ended. It raises that save's error."""
        if (pending := self._pending) is None:
            return
        job.report(doing=f"the writing of {pending.staging.final.name}", slow=True)
        self.join()
        self._pending = None
        pending.outcome.result()
        if pending.state:
            if trainer.args.push_to_hub:
                upstream.upload(trainer, pending.staging.final, pending.state)
            trainer.control = trainer.callback_handler.call_event(
                "on_save", trainer.args, pending.state, trainer.control
            )
            pending.staging.amend({})

    def join(self) -> BaseException | None:
        """Likewise, but it needs no other rank's main thread, and returns the error."""
        return self._pending.outcome.exception() if self._pending else None

    def end(self) -> None:
        """Also after an error, when a checkpoint that is on its way is worth the wait."""
        try:
            if error := self.join():
                logger.warning(f"[optimum_gaudi] {error}")
        finally:
            self._pending, self._snapshots = None, Snapshots()
            while self._claims:
                self._claims.popitem()[1].release()


def _commit(staging: Staging, facts: dict[str, object], limit: int | None, best: str | None, flush: bool) -> None:
    staging.commit(facts, limit, best, flush)
    job.report(saved=f"{facts.get('run')} {staging.final}")


def _finish(staging: Staging, writes: list[Action] | None = None, commit: Action | None = None) -> None:
    with staging.explaining_failure():
        if commit:
            with ranks.together("writing in the background"):
                for write in writes or ():
                    write()
            commit()
        staging.finish()


def _amend(staging: Staging, state: TrainerState, control: TrainerControl) -> None:
    stops = ["should_epoch_stop"] * control.should_epoch_stop
    if control.should_training_stop and state.global_step < state.max_steps:
        stops.append("should_training_stop")
    staging.amend({STOPS: stops} if stops else {})


def _copy(state: TrainerState) -> TrainerState:
    saved = copy.copy(state)
    saved.log_history = list(state.log_history)
    return saved
