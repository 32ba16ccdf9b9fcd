"""The methods of TRL's trainers that we override. A class with the Gaudi mixin and one of TRL's gets them by itself."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers import TrainingArguments

from .. import internals, ranks
from ..batching.calls import HostCopies
from ..batching.shortcuts import Shortcuts
from ..overrides import override
from ..structure import pretrained_model
from ..trainer import upstream
from ..trainer.library import Library
from ..trainer.loaders import Loader
from ..trainer.mixin import GaudiTrainerMixin
from ..trainer.passes import other_passes
from .head import has_fused_head, labelled_only
from .loading import loading_our_way
from .options import check_options, is_admitted, settle_options
from .reference import sync_by_whole_values
from .state import load_state, roll_out_length, save_state

if TYPE_CHECKING:
    from datasets import Dataset


class Trl(Library):
    waits_for_device = True  # for its metrics

    def has_own_head(self, model: nn.Module) -> bool:
        return has_fused_head(model)

    def chunked_head(self, shortcuts: Shortcuts, copies: HostCopies) -> AbstractContextManager[None]:
        return labelled_only(shortcuts, copies)

    def holds_scales(self, trainer: GaudiTrainerMixin) -> bool | None:
        """A roll-out's reference and old log-probabilities are all taken at its first micro-batch."""
        length = roll_out_length(trainer)
        return (vars(trainer)["_step"] + 1) % length != 0 if length else None


class TrlMixin(GaudiTrainerMixin):
    _library = Trl()

    def __init__(self, *positional: Any, **keywords: Any) -> None:
        if is_admitted():  # a class that was mixed by hand with an older one goes without what that lacks
            internals.check_names({path: names for path, names in internals.TRL_NAMES.items() if path in sys.modules})
        for value in (*positional, *keywords.values()):
            if isinstance(value, TrainingArguments):
                settle_options(value)
        with loading_our_way(type(self)):
            super().__init__(*positional, **keywords)
        if "_tp_size" in vars(self):  # by which TRL counts tokens
            self._tp_size = self.get_tp_size()
        check_options(self)

    def _trl(self, name: str) -> Callable[..., Any]:
        """TRL's own method. Not each of its trainers has all of these."""
        return getattr(super(), name)

    # A reference's log-probabilities, computed ahead

    def _precompute_ref_logps(self, dataset: "Dataset", *positional: Any, **keywords: Any) -> "Dataset":
        runtime, accelerator = self._gaudi, self.accelerator
        model, layout = runtime.prepare(self).model, runtime.layout
        runtime.new_pipelines(self, packs=True)
        early = getattr(self, "ref_model", None) is None and self.model_wrapped is model
        gather = layout.gather_metrics(accelerator, accelerator.gather_for_metrics)
        with ExitStack() as stack:
            stack.enter_context(layout.running_early(model) if early else nullcontext())
            stack.enter_context(loading_our_way(type(self)))
            stack.enter_context(override(accelerator, "gather_for_metrics", gather))
            stack.enter_context(upstream.around_step(self, "compute_ref_log_probs", self._with_shortcuts))
            if hasattr(dataset, "_get_cache_file_path") and not dataset.cache_files:
                _share_cache_folder(dataset)
            computed = self._trl("_precompute_ref_logps")(dataset, *positional, **keywords)
        layout.reshard(model)
        return computed

    def _with_shortcuts(self, compute: Callable[..., object], model: nn.Module, inputs: object) -> object:
        batches, around = self._gaudi.batches, upstream.foreign_code(self)
        assert batches is not None, "_precompute_ref_logps has built it"
        with batches.following(batches.copies, 0, around, training=True), other_passes(self, batches, around, 0, True):
            return compute(model, inputs)

    # KTO's estimate of the KL divergence

    def _prepare_dataset(self, dataset: "Dataset", *positional: Any, **keywords: Any) -> "Dataset":
        """KTO pairs each prompt with another completion from its batch, which in one process is that of all ranks."""
        given = (value for value in (*positional, *keywords.values()) if isinstance(value, TrainingArguments))
        args = next(given, None) if vars(self).get("calculate_KL") else None
        with upstream.as_one_process(args) if args else nullcontext():
            return self._trl("_prepare_dataset")(dataset, *positional, **keywords)

    def _compute_kl_logps(self, model: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor | None:
        """TRL takes the mean of the ranks' means, so each must weigh as much as it has rows."""
        logps, share = self._trl("_compute_kl_logps")(model, batch), self._gaudi.share
        if logps is None or not share.uneven:
            return logps
        weight = share.row_weight * sum(map(bool, share.rows)) / len(share.rows)
        if "ref_KL_logps" in batch:
            batch["ref_KL_logps"] = batch["ref_KL_logps"] * weight
        return logps * weight

    # Roll-outs

    def _generate(self, *positional: Any, **keywords: Any) -> object:
        """Also spans a `rollout_func` and continuous batching, which need not call `generate`."""
        stock, runtime = partial(self._trl("_generate"), *positional, **keywords), self._gaudi
        if runtime.batches is None:
            return stock()
        generation = runtime.generation(self)
        with generation.plainly(), ExitStack() as stack:
            if "_dist" in vars(self) and not getattr(self, "use_transformers_continuous_batching", False):
                # `generate` gathers the weights itself, and only if they fit.
                stack.enter_context(override(vars(self)["_dist"], "fsdp_version", None))
                stack.enter_context(upstream.leaving_zero3_weights(self))
            return stock()

    # Saving and resuming

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Loader, resume_from_checkpoint: str | None
    ) -> tuple[nn.Module, Loader]:
        prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        if (inner := pretrained_model(self.model)) is not None and has_fused_head(inner):
            self._gaudi.layout.gather_with_model(self.model, inner.get_output_embeddings())
        sync_by_whole_values(self)
        if resume_from_checkpoint is not None:
            load_state(self, Path(resume_from_checkpoint))
        return prepared

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        save_state(self, Path(output_dir))


def _share_cache_folder(dataset: "Dataset") -> None:
    """For a data set in memory each process has a folder of its own, but TRL writes the file on rank 0 only."""

    def first_path(fingerprint: str) -> str:
        del vars(dataset)["_get_cache_file_path"]
        return ranks.broadcast_json("caching the reference's numbers", dataset._get_cache_file_path(fingerprint))

    vars(dataset)["_get_cache_file_path"] = first_path


def slot_above_mixin(kind: type) -> None:
    if issubclass(kind, TrlMixin):
        return
    bases = list(kind.__bases__)
    first = next(index for index, base in enumerate(bases) if issubclass(base, GaudiTrainerMixin))
    bases.insert(first if bases[first] is GaudiTrainerMixin else first + 1, TrlMixin)
    kind.__bases__ = tuple(bases)
