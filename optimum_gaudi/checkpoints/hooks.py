"""The Trainer methods that save and resume."""

import signal
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import send_to_device
from torch import nn

from .. import ranks
from ..messages import say
from ..overrides import override
from ..structure import has_adapters
from .export import exporting
from .folders import Staging, choose_checkpoint
from .fp8_state import load_fp8_state, save_fp8_state
from .manifest import read_manifest
from .optimizer_state import load_optimizer, reads_optimizer, save_optimizer
from .preemption import Preemption
from .weights import load_extra_weights, load_weights, save_extra_weights, weight_files

if TYPE_CHECKING:
    from transformers import Trainer as _Trainer
else:
    _Trainer = object

SCHEDULER = "scheduler.pt"


class CheckpointHooks(_Trainer):
    _preemption: Preemption

    @property
    def _first_on_node(self) -> bool:
        return self.args.local_process_index <= 0  # accelerate leaves it at -1 on some XLA devices

    # Saving

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not self._layout.sharded:
            super().save_model(output_dir, _internal_call)
            return
        ranks.meet("save_model")
        self._prepare_model()
        folder = Path(output_dir or self.args.output_dir)
        with exporting(self.model, self._layout, folder, keep=self.args.should_save) as state_dict, ranks.together():
            self._save(output_dir, state_dict=state_dict)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, state_dict)
        if self.gaudi_config is not None and self.args.should_save:
            self.gaudi_config.save_pretrained(output_dir or self.args.output_dir)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """Stock's own save, into a folder that gets its name only when it is whole."""
        args, save_model = self.args, self.save_model
        staging = Staging(Path(self._get_output_dir(trial)), self.state.global_step, self._first_on_node)
        with staging.writing():
            if staging.file_systems > 1 and not args.save_on_each_node:
                say(f"The nodes do not share {staging.run_dir}. To resume from it, set save_on_each_node=True.")
            with ranks.together(), ExitStack() as stack:
                stack.enter_context(override(self, "_get_output_dir", lambda trial: str(staging.root)))
                stack.enter_context(override(self, "_push_from_checkpoint", lambda folder: None))
                # Stock has a barrier next, at which a failure here would leave the other ranks waiting.
                stack.enter_context(override(self, "save_model", ranks.together()(save_model)))
                super()._save_checkpoint(model, trial)
                self._point_to_best(staging)
            batch = self.get_total_train_batch_size(args)
            staging.commit({"step": self.state.global_step, "ranks": ranks.world_size(), "global_batch_size": batch})
        if args.push_to_hub:
            self._push_from_checkpoint(str(staging.final))
        staging.remove_old(args.save_total_limit, self.state.best_model_checkpoint)
        if self._preemption.due:
            self._finish_current_push()
            say(f"Stopping on SIGTERM. Go on from {staging.final} with resume_from_checkpoint=True.")

    def _point_to_best(self, staging: Staging) -> None:
        best = staging.run_dir / f"checkpoint-{self.state.best_global_step}"
        if self.state.best_global_step and (best == staging.final or best.exists()):
            self.state.best_model_checkpoint = str(best)
            if self.args.should_save:
                self.state.save_to_json(str(staging.folder / "trainer_state.json"))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        folder = Path(output_dir)
        folder.mkdir(parents=True, exist_ok=True)
        if self.is_deepspeed_enabled:
            super()._save_optimizer_and_scheduler(output_dir)
        else:
            save_extra_weights(self.model, self._layout, folder, self.args.should_save)
            self._save_optimizer(folder)
        if fp8 := self._prepare_model().fp8:
            save_fp8_state(fp8, self._layout.model_parallel_ranks, folder)

    def _save_optimizer(self, folder: Path) -> None:
        if self._layout.sharded:
            save_optimizer(self.model, self.optimizer, self._layout, folder, leader=self.args.should_save)
            if self.args.should_save:
                torch.save(self.lr_scheduler.state_dict(), folder / SCHEDULER)
        else:
            on_device = self.optimizer.state_dict  # the file must open on a machine with no card
            with override(self.optimizer, "state_dict", lambda: send_to_device(on_device(), "cpu")):
                super()._save_optimizer_and_scheduler(str(folder))

    def _exit_if_preempted(self) -> None:
        # Returning from `train` would let the script export and report a half-trained model as finished.
        if self._preemption.due:
            raise SystemExit(128 + signal.SIGTERM)

    # Resuming

    def train(self, resume_from_checkpoint: Any = None, *positional: Any, **keywords: Any) -> Any:
        wanted = resume_from_checkpoint
        if isinstance(wanted, str) and not Path(wanted).exists():  # as typed on a command line
            wanted = {"true": True, "false": False}.get(wanted.lower(), wanted)
        folder = None
        if wanted:
            folder = choose_checkpoint(Path(self.args.output_dir), wanted, self._first_on_node)
            self._check_fit(folder)
            say(f"Resuming from {folder}.")
        try:
            return super().train(folder and str(folder), *positional, **keywords)
        finally:
            self._preemption.restore_handler()

    def _check_fit(self, folder: Path) -> None:
        manifest = read_manifest(folder)
        saved_ranks, engine_folder = manifest.get("ranks"), any(folder.glob("global_step*"))
        if engine_folder != self.is_deepspeed_enabled:
            raise ValueError(
                f"{folder} was saved {'with' if engine_folder else 'without'} DeepSpeed's state, and only the same "
                "kind of run can read its optimizer. Resume it that way, or start a new run from its weights."
            )
        if engine_folder and not self.args.deepspeed_plugin.hf_ds_config.is_true("checkpoint.load_universal"):
            saved_ranks = saved_ranks or len(list(folder.glob("global_step*/*optim_states.pt"))) or None
            if saved_ranks not in (None, ranks.world_size()):
                raise ValueError(
                    f"{folder} holds DeepSpeed's state for {saved_ranks} ranks, and this job has {ranks.world_size()}. "
                    f"Start {saved_ranks}, or convert it with `python -m deepspeed.checkpoint.ds_to_universal` and "
                    'set "checkpoint": {"load_universal": true} in the DeepSpeed config.'
                )
        if not engine_folder and not (folder / SCHEDULER).exists():
            say(f"{folder} holds the model only, so the optimizer and the schedule start afresh.")
        batch = self.get_total_train_batch_size(self.args)
        if manifest.get("global_batch_size", batch) != batch and not self.args.auto_find_batch_size:
            say(
                f"{folder} was saved with {manifest['global_batch_size']} examples per step, and this run has {batch}, "
                "so it goes on from another place in the data. Change the batch size or accumulation to match."
            )
        own_rng = folder / (f"rng_state_{ranks.rank()}.pth" if ranks.world_size() > 1 else "rng_state.pth")
        if not all(ranks.exchange(own_rng.exists())) and (folder / SCHEDULER).exists():
            say(f"{folder} has no random state for some of this job's ranks, so dropout will not repeat the first run.")

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        self._prepare_model()
        folder = Path(resume_from_checkpoint)
        if self._reads_weights_itself(folder):
            load_weights(self.model, self._layout, folder)
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)
            load_extra_weights(self.model, self._layout, folder)

    def _load_best_model(self) -> None:
        folder = Path(self.state.best_model_checkpoint)
        if self._reads_weights_itself(folder):
            load_weights(self.model, self._layout, folder)
        else:
            super()._load_best_model()
            load_extra_weights(self.model, self._layout, folder)

    def _reads_weights_itself(self, folder: Path) -> bool:
        """Stock Trainer cannot fill shards, and skips weights that transformers renames when it saves."""
        if self._layout.sharded:
            return not self.is_deepspeed_enabled
        return ranks.from_rank_zero(not has_adapters(self.model) and bool(weight_files(folder)))

    def _load_optimizer_and_scheduler(self, checkpoint: Any) -> None:
        if checkpoint is None:
            return
        folder = Path(checkpoint)
        ours = not self.is_deepspeed_enabled and (folder / SCHEDULER).exists()
        if ours and reads_optimizer(self.model, self.optimizer, self._layout, folder):
            decayed = self.get_decay_parameter_names(self.model)
            regroup = load_optimizer(self.model, self.optimizer, self._layout, folder, decayed)
            schedule = torch.load(folder / SCHEDULER, weights_only=True)
            self.lr_scheduler.load_state_dict({key: regroup(value) for key, value in schedule.items()})
        else:
            super()._load_optimizer_and_scheduler(checkpoint)
        if fp8 := self._prepare_model().fp8:
            load_fp8_state(fp8, self._layout.model_parallel_ranks, folder)
