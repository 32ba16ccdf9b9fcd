"""The Trainer methods that save and resume."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import send_to_device
from torch import nn

from .. import ranks
from ..overrides import override
from ..structure import has_adapters
from .fp8_state import load_fp8_state, save_fp8_state
from .optimizer_state import load_optimizer, reads_optimizer, save_optimizer
from .weights import gather_state_dict, load_weights, weight_files

if TYPE_CHECKING:
    from transformers import Trainer as _Trainer
else:
    _Trainer = object

SCHEDULER = "scheduler.pt"


class CheckpointHooks(_Trainer):
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        layout = self._layout
        if layout.sharded:
            self._prepare_model()
        else:
            super().save_model(output_dir, _internal_call)
            return
        state_dict = gather_state_dict(self.model, layout, keep=self.args.should_save)
        with ranks.together():
            self._save(output_dir, state_dict=state_dict)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        folder = Path(output_dir)
        folder.mkdir(parents=True, exist_ok=True)
        if self.is_deepspeed_enabled:
            super()._save_optimizer_and_scheduler(output_dir)
        elif self._layout.sharded:
            save_optimizer(self.model, self.optimizer, self._layout, folder, leader=self.args.should_save)
            if self.args.should_save:
                torch.save(self.lr_scheduler.state_dict(), folder / SCHEDULER)
        else:
            on_device = self.optimizer.state_dict  # the file must open on a machine with no card
            with override(self.optimizer, "state_dict", lambda: send_to_device(on_device(), "cpu")):
                super()._save_optimizer_and_scheduler(output_dir)
        if fp8 := self._prepare_model().fp8:
            save_fp8_state(fp8, self._layout.model_parallel_ranks, folder)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        self._prepare_model()
        if self._reads_weights_itself(Path(resume_from_checkpoint)):
            load_weights(self.model, self._layout, Path(resume_from_checkpoint))
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if self._reads_weights_itself(Path(self.state.best_model_checkpoint)):
            load_weights(self.model, self._layout, Path(self.state.best_model_checkpoint))
        else:
            super()._load_best_model()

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
            load_optimizer(self.model, self.optimizer, self._layout, folder)
            self.lr_scheduler.load_state_dict(torch.load(folder / SCHEDULER, weights_only=True))
        else:
            super()._load_optimizer_and_scheduler(checkpoint)
        if fp8 := self._prepare_model().fp8:
            load_fp8_state(fp8, self._layout.model_parallel_ranks, folder)
