"""Joins stock Trainer's saving and resuming to the parts in `checkpoints/`."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .. import ranks
from ..checkpoints.export import exporting
from ..checkpoints.folders import Staging, choose_checkpoint
from ..checkpoints.fp8_state import load_fp8_state, save_fp8_state
from ..checkpoints.manifest import read_manifest
from ..checkpoints.stores import SCHEDULER, Action, Trained, store_for
from ..messages import warn_rank_zero
from . import upstream

if TYPE_CHECKING:
    from .mixin import GaudiTrainerMixin

_READS = "padding_reads"


class Checkpointer:
    """Made for one call, so it keeps no state."""

    def __init__(self, trainer: "GaudiTrainerMixin") -> None:
        self.trainer, self.runtime, self.args = trainer, trainer._gaudi, trainer.args
        self.store = store_for(self.runtime.layout)
        self.first_on_node = self.args.local_process_index <= 0  # accelerate leaves it at -1 on some XLA devices

    def save_model(self, output_dir: str | None, upload: bool, write: Callable[..., None], stock: Action) -> None:
        """`write` is stock's step from a state dict to files."""
        trainer, args = self.trainer, self.args

        def gather_and_save() -> None:
            ranks.barrier("save_model")
            model, folder = self.runtime.prepare(trainer).model, Path(output_dir or args.output_dir)
            gathered = exporting(model, self.runtime.layout, folder, keep=args.should_save)
            with gathered as state_dict, ranks.together("writing the model"):
                write(output_dir, state_dict=state_dict)
            if args.push_to_hub and upload:
                trainer.push_to_hub(commit_message="Model save", revision=args.hub_revision)

        self.store.save_model(gather_and_save, stock)

    def save_checkpoint(self, trial: object, stock: Action) -> None:
        """Stock's own save, into a folder that gets its name only when it is whole."""
        trainer, args, state = self.trainer, self.args, self.trainer.state
        staging = Staging(upstream.run_dir(trainer, trial), state.global_step, self.first_on_node)
        with staging.writing():
            if staging.file_systems > 1 and not args.save_on_each_node:
                warn_rank_zero(
                    f"The nodes do not share {staging.run_dir}. To resume from it, set save_on_each_node=True."
                )
            with ranks.together("saving a checkpoint"), upstream.saving_into(trainer, staging.root):
                stock()
                best = staging.run_dir / f"checkpoint-{state.best_global_step}"  # stock looked in the staging folder
                if state.best_global_step and (best == staging.final or best.exists()):
                    state.best_model_checkpoint = str(best)
                    if args.should_save:
                        state.save_to_json(str(staging.folder / "trainer_state.json"))
            batch = trainer.get_total_train_batch_size(args)
            facts: dict[str, object] = {
                "step": state.global_step,
                "ranks": ranks.world_size(),
                "global_batch_size": batch,
            }
            batches = self.runtime.batches
            verdicts = ranks.all_gather_json("saving what the loss reads", batches and batches.reads_verdict())
            staging.commit(facts | ({_READS: verdicts} if any(verdicts) else {}))
        if args.push_to_hub:
            upstream.upload(trainer, staging.final)
        staging.remove_old(args.save_total_limit, state.best_model_checkpoint)
        if self.runtime.preemption.due:
            upstream.finish_uploads(trainer)
            warn_rank_zero(f"Stopping on SIGTERM. Go on from {staging.final} with resume_from_checkpoint=True.")

    def save_optimizer(self, folder: Path, stock: Action) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.store.save_optimizer(self._trained(), folder, self.args.should_save, stock)
        if fp8 := self.runtime.prepare(self.trainer).fp8:
            save_fp8_state(fp8, self.runtime.layout.tp_size, folder)

    def choose(self, wanted: str | os.PathLike[str] | bool | None) -> str | None:
        """The checkpoint that `resume_from_checkpoint` means, once it is known to be whole and to fit this run."""
        if isinstance(wanted, str) and not Path(wanted).exists():  # as typed on a command line
            wanted = {"true": True, "false": False}.get(wanted.lower(), wanted)
        if not wanted:
            return None
        folder = choose_checkpoint(Path(self.args.output_dir), wanted, self.first_on_node)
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

    def load_model(self, folder: Path, stock: Action) -> None:
        self.store.load_model(self.trainer.model, folder, stock)

    def load_optimizer(self, folder: Path, stock: Action) -> None:
        decayed = partial(self.trainer.get_decay_parameter_names, self.trainer.model)
        self.store.load_optimizer(self._trained(), folder, decayed, stock)
        if fp8 := self.runtime.prepare(self.trainer).fp8:
            load_fp8_state(fp8, self.runtime.layout.tp_size, folder)

    def load_shortcuts(self, folder: Path) -> None:
        verdicts = read_manifest(folder).get(_READS)
        if self.runtime.batches is not None and isinstance(verdicts, list) and len(verdicts) == ranks.world_size():
            self.runtime.batches.earlier_verdict = verdicts[ranks.rank()]

    def _trained(self) -> Trained:
        trainer = self.trainer  # stock has built both before it saves or loads them
        return Trained(trainer.model, cast(Optimizer, trainer.optimizer), cast(LRScheduler, trainer.lr_scheduler))
