"""The methods of TRL's trainers that we override. A class with the Gaudi mixin and one of TRL's gets them by itself."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers import TrainingArguments

from ...balancing.examples import Form
from ...batching.calls import HostCopies
from ...batching.known import Foreign
from ...batching.shortcuts import Shortcuts
from ...overrides import override
from .. import upstream
from ..library import Library, PassMetrics
from ..loaders import Loader
from ..mixin import GaudiTrainerMixin
from ..passes import other_passes
from . import balancing
from . import upstream as trl
from .head import has_fused_head, labelled_only
from .loading import loading_our_way
from .options import check_options, settle_options
from .reference import sync_by_whole_values
from .state import load_state, save_state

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
        length = trl.roll_out_length(trainer)
        return (trl.roll_out(trainer)[0] + 1) % length != 0 if length else None

    def form(self, trainer: GaudiTrainerMixin) -> Form:
        return balancing.form_of(trainer)

    def against_balancing(self, trainer: GaudiTrainerMixin, around: list[Foreign]) -> Iterable[str]:
        return balancing.obstacles(trainer, around, has_fused_head(trainer.model))

    def pass_metrics(self, trainer: GaudiTrainerMixin, micro_batches: int) -> PassMetrics:
        return balancing.TrlMetrics(trainer, micro_batches)


class TrlMixin(GaudiTrainerMixin):
    _library = Trl()

    def __init__(self, *positional: Any, **keywords: Any) -> None:
        trl.check_private_names()
        for value in (*positional, *keywords.values()):
            if isinstance(value, TrainingArguments):
                settle_options(value)
        with loading_our_way(self):
            super().__init__(*positional, **keywords)
        trl.count_tokens_once(self)
        check_options(self)

    def _trl(self, name: str) -> Callable[..., Any]:
        """TRL's own method. Not each of its trainers has all of these."""
        return getattr(super(), name)

    # A reference's log-probabilities, computed ahead

    def _precompute_ref_logps(self, dataset: "Dataset", *positional: Any, **keywords: Any) -> "Dataset":
        runtime, accelerator = self._gaudi, self.accelerator
        model, layout = runtime.prepare(self).model, runtime.layout
        early = self.model_wrapped is model
        gather = layout.gather_metrics(accelerator, accelerator.gather_for_metrics)
        with ExitStack() as stack:
            stack.enter_context(layout.running_early(model) if early else nullcontext())
            if runtime.batches is None:
                runtime.new_pipelines(self, packs=True)
            stack.enter_context(loading_our_way(self))
            stack.enter_context(override(accelerator, "gather_for_metrics", gather))
            stack.enter_context(upstream.around_step(self, "compute_ref_log_probs", self._with_shortcuts))
            trl.share_cache_folder(dataset)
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
            if getattr(self, "use_vllm", False):
                return stock()
            if not getattr(self, "use_transformers_continuous_batching", False):
                stack.enter_context(trl.leaving_fsdp1_weights(self))
            if not generation.gathers():
                stack.enter_context(upstream.leaving_zero3_weights(self))
            return stock()

    # Saving and resuming

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Loader, resume_from_checkpoint: str | None
    ) -> tuple[nn.Module, Loader]:
        prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        sync_by_whole_values(self)
        if resume_from_checkpoint is not None:
            load_state(self, Path(resume_from_checkpoint))
        return prepared

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        save_state(self, Path(output_dir))


def slot_above_mixin(kind: type) -> None:
    if issubclass(kind, TrlMixin):
        return
    bases = list(kind.__bases__)
    first = next(index for index, base in enumerate(bases) if issubclass(base, GaudiTrainerMixin))
    bases.insert(first if bases[first] is GaudiTrainerMixin else first + 1, TrlMixin)
    kind.__bases__ = tuple(bases)
