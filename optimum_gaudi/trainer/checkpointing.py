"""Joins stock Trainer's saving and loading to the parts in `checkpoints/`."""

import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import PreTrainedModel

from .. import job, ranks
from ..checkpoints.background import Action
from ..checkpoints.damage import verify
from ..checkpoints.export import export_later, exporting
from ..checkpoints.folders import newest_whole, require_whole
from ..checkpoints.fp8_state import load_fp8_state, save_fp8_state
from ..checkpoints.manifest import MANIFEST, STATE, read_manifest
from ..checkpoints.staging import Staging
from ..checkpoints.stores import SCHEDULER, Trained, store_for
from ..messages import warn_rank_zero
from ..overrides import override
from . import upstream
from .resume import save_run_state
from .run_names import is_same_run

if TYPE_CHECKING:
    from .mixin import GaudiTrainerMixin

Wanted = str | os.PathLike[str] | bool | None
_ROUNDING = "frozen_rounding"
_READS = "padding_reads"
_NO_WEIGHTS = re.compile(r"^(optimizer|scheduler|global_step|latest)|_state[._]")


class Checkpointer:
    """Made for one call, so it keeps no state."""

    def __init__(self, trainer: "GaudiTrainerMixin") -> None:
        self.trainer, self.runtime, self.args = trainer, trainer._gaudi, trainer.args
        self.store = store_for(self.runtime.layout)

    def save_files(self, staging: Staging, stock: Action) -> dict[str, object]:
        """Stock's `_save_checkpoint`, and the run's state. Returns what the manifest says of the run."""
        trainer, state, runtime = self.trainer, self.trainer.state, self.runtime
        run, earlier_best = runtime.training, state.best_model_checkpoint
        # The unbroken run would have no such checkpoint, so it cannot be the best one.
        unscheduled = bool(run and run.postponed and not run.postponed.save)
        with ranks.together("saving a checkpoint"):
            with upstream.saving_into(trainer, staging.root, staging.start_checksums), self._ahead(staging):
                stock()
            if state.best_global_step:  # stock looked for it in the staging folder
                best = staging.final.with_name(f"checkpoint-{state.best_global_step}")
                saved = (best / STATE).exists() and not read_manifest(best).get("unscheduled")
                eligible = not unscheduled if best == staging.final else saved
                state.best_model_checkpoint = str(best) if eligible else earlier_best
                if self.args.should_save:
                    state.save_to_json(str(staging.folder / STATE))
            if run and not self.args.save_only_model:
                save_run_state(trainer, run, staging.folder)
        verdict = runtime.batches and runtime.batches.reads_verdict()
        verdicts = ranks.all_gather_json("saving what the loss reads", verdict)
        batch = trainer.get_total_train_batch_size(self.args)
        facts: dict[str, object] = {"step": state.global_step, "ranks": ranks.world_size(), "global_batch_size": batch}
        optional = {
            "run": runtime.saves.run,
            "unscheduled": unscheduled,
            _READS: any(verdicts) and verdicts,
            _ROUNDING: self._rounding(),
        }
        return facts | {key: value for key, value in optional.items() if value}

    def _rounding(self) -> dict[str, float] | None:
        frozen = self.runtime.prepare(self.trainer).frozen
        return frozen.rounding if frozen else None

    def _ahead(self, staging: Staging) -> AbstractContextManager[None]:
        """Writing the optimizer beside the model makes up for the time that checksums take."""
        optimizer, writes = self.trainer.optimizer, self.args.should_save and not self.args.save_only_model
        own = any(upstream.own_saving(self.trainer, part) for part in ("model", "optimizer", "checkpoint"))
        if optimizer is None or not writes or own or self.runtime.saves.later:
            return nullcontext()
        return self.store.writing_ahead(optimizer, staging, upstream.saving_empty_optimizer(self.trainer))

    def save_model(self, output_dir: str | None, upload: bool, write: Callable[..., None], stock: Action) -> None:
        """`write` is stock's step from a state dict to files."""
        trainer, args, layout = self.trainer, self.args, self.runtime.layout
        folder = Path(output_dir or args.output_dir)

        def gather_and_save() -> None:
            ranks.barrier("save_model")
            gathered = exporting(self.runtime.prepare(trainer).model, layout, folder, keep=args.should_save)
            with gathered as state_dict, ranks.together("writing the model"):
                write(output_dir, state_dict=state_dict)
            if args.push_to_hub and upload:
                trainer.push_to_hub(commit_message="Model save", revision=args.hub_revision)

        if later := self.runtime.saves.later.get("model"):
            model = cast(PreTrainedModel, trainer.model)
            later.writes.append(export_later(model, layout, folder, args.should_save, later))
            with override(model, "save_pretrained", lambda *_, **__: None):
                write(output_dir, state_dict={})
        else:
            self.store.save_model(gather_and_save, stock)

    def save_optimizer(self, folder: Path, stock: Action) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        later = self.runtime.saves.later.get("optimizer")
        self.store.save_optimizer(self._trained(), folder, self.args.should_save, later, stock)
        if fp8 := self.runtime.prepare(self.trainer).fp8:
            save_fp8_state(fp8, self.runtime.layout.tp_size, folder)

    def choose(self, wanted: Wanted) -> str | None:
        """The checkpoint that `resume_from_checkpoint` means, once it is known to be whole and to fit this run."""
        if (folder := self._own_after_restart() or self._asked_for(wanted)) is None:
            return None
        self.store.check(folder)
        batch = self.trainer.get_total_train_batch_size(self.args)
        if (
            saved := read_manifest(folder).get("global_batch_size", batch)
        ) != batch and not self.args.auto_find_batch_size:
            warn_rank_zero(
                f"{folder} was saved with {saved} examples per step, and this run has {batch}, so it goes on from "
                "another place in the data. Change the batch size or accumulation to match."
            )
        own_rng = folder / (f"rng_state_{ranks.rank()}.pth" if ranks.world_size() > 1 else "rng_state.pth")
        if not all(ranks.all_gather_json("resuming", own_rng.exists())) and (folder / SCHEDULER).exists():
            warn_rank_zero(
                f"{folder} has no random state for some of this job's ranks, so dropout will not repeat the first run."
            )
        warn_rank_zero(f"Resuming from {folder}.")
        return str(folder)

    def _own_after_restart(self) -> Path | None:
        if not job.restarts() or (run := self.runtime.saves.run) is None:
            return None
        if (folder := newest_whole(Path(self.args.output_dir), partial(is_same_run, ours=run))) is None:
            warn_rank_zero(
                f"This job has no whole checkpoint of this run in {self.args.output_dir}, so the run starts as it did "
                "the first time."
            )
        return folder

    def _asked_for(self, wanted: Wanted) -> Path | None:
        if not isinstance(wanted, bool):
            return require_whole(wanted) if wanted else None
        if wanted and (folder := newest_whole(Path(self.args.output_dir))) is None:
            raise ValueError(
                f"No valid checkpoint found in output directory ({self.args.output_dir}). Check output_dir, or start a "
                "new run by leaving out resume_from_checkpoint."
            )
        return folder if wanted else None

    def load_best_model(self, stock: Action) -> None:
        folder = Path(str(self.trainer.state.best_model_checkpoint))
        shared = all(ranks.all_gather_json("looking for the best model", folder.is_dir()))
        if shared and (damage := verify(folder, lambda name: not _NO_WEIGHTS.search(name))):
            raise ValueError(
                f"The best model, {folder}, cannot be loaded: {damage}. The newest checkpoint is still there. If you "
                f"changed that file on purpose, delete {MANIFEST} from the folder."
            )
        self.load_model(folder, stock)

    def load_model(self, folder: Path, stock: Action) -> None:
        if read_manifest(folder).get(_ROUNDING) != self._rounding():
            warn_rank_zero(
                f"{folder} was trained on a base that was rounded otherwise than this run's, so losses will differ. "
                "To repeat that run, give this one its fp8_frozen_weights, its exclude_modules and its kind of card."
            )
        self.store.load_model(self.trainer.model, folder, stock)

    def load_optimizer(self, folder: Path, stock: Action) -> None:
        decayed = partial(self.trainer.get_decay_parameter_names, self.trainer.model)
        self.store.load_optimizer(self._trained(), folder, decayed, stock)
        if fp8 := self.runtime.prepare(self.trainer).fp8:
            load_fp8_state(fp8, self.args.fp8_config, self.runtime.layout.tp_size, folder)

    def load_shortcuts(self, folder: Path) -> None:
        verdicts = read_manifest(folder).get(_READS)
        if self.runtime.batches is not None and isinstance(verdicts, list) and len(verdicts) == ranks.world_size():
            self.runtime.batches.earlier_verdict = verdicts[ranks.rank()]

    def _trained(self) -> Trained:
        trainer = self.trainer  # stock has built both before it saves or loads them
        optimizer, scheduler = cast(Optimizer, trainer.optimizer), cast(LRScheduler, trainer.lr_scheduler)
        return Trained(trainer.model, trainer.model_wrapped, optimizer, scheduler)


def as_meant(wanted: Wanted) -> Wanted:
    """`resume_from_checkpoint`, which may be as it was typed on a command line."""
    typed = isinstance(wanted, str) and not Path(wanted).exists()
    return {"true": True, "false": False}.get(str(wanted).lower(), wanted) if typed else wanted
