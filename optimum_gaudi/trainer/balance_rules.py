"""When a step's examples may be dealt out anew: what is known to notice that, and the checks by numbers."""

from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING, cast

import torch
from accelerate.utils import send_to_device
from torch import nn
from transformers import PreTrainedModel

from .. import ranks
from ..batching.buckets import Batch
from ..batching.calls import UnsuitableError, setting
from ..batching.known import Foreign, find_foreign, foreign_origin
from ..batching.probe import UnprovenError, on_all_ranks, require
from ..batching.proofs import prove_sum
from ..batching.shortcuts import Shortcuts
from ..generators import keeping_random_state
from ..internals.modules import BatchNorm, gradient_hooks
from ..messages import in_one_line
from . import upstream
from .replicas import Replicas
from .shares import Count

if TYPE_CHECKING:
    from .mixin import GaudiTrainerMixin

OPTION = "balance_steps"
_IN_16_BITS = 0.03  # the trainer's own loss is tried as it runs, so perhaps under autocast


class BalanceRules:
    def __init__(self, trainer: "GaudiTrainerMixin", shortcuts: Shortcuts, replicas: Replicas) -> None:
        self.trainer, self.shortcuts, self.replicas, self.verdicts = trainer, shortcuts, replicas, shortcuts.verdicts
        self.by_tokens = not trainer._library.form(trainer).by_rows
        self.draws = False  # whether the probe saw a pass draw random numbers

    def allow_run(self) -> bool:
        """Every rank must ask, as training begins."""
        if self.verdicts.settings.balance_steps is False:
            return False
        if self.replicas.count == 1 and self.trainer.args.gradient_accumulation_steps == 1:
            if self.verdicts.insists(OPTION):
                self.verdicts.say(f"{OPTION} has no effect, as a step is one micro-batch on one replica.")
            return False
        if not self._agree():
            return False
        try:
            self._prove()
        except UnprovenError as reason:
            self.verdicts.refuse(OPTION, str(reason))
            return False
        return not self.draws or self._agree()

    def check_step(self, count: Count) -> None:
        """Raises UnsuitableError, on this rank. A script can add hooks and callbacks at any time."""
        certain, possible = self._obstacles()
        if count is None and self.by_tokens:
            certain.append("the trainer counts no labels in its batches")
        if reasons := certain + ([] if self.verdicts.insists(OPTION) else possible):
            raise UnsuitableError(reasons[0])

    def _agree(self) -> bool:
        everyones = ranks.all_gather_json("what balancing would change", [kind[:1] for kind in self._obstacles()])
        certain, possible = ([*chain(*kind)] for kind in zip(*everyones, strict=True))
        if certain:
            self.verdicts.refuse(OPTION, certain[0])
        elif possible and self.verdicts.insists(OPTION):
            self.verdicts.say(f"{OPTION} is on as asked, although {possible[0]}.")
        elif possible:
            self.verdicts.fall_back(OPTION, f"{possible[0]} ({OPTION}=True insists)")
        return not certain and (not possible or self.verdicts.insists(OPTION))

    def _obstacles(self) -> tuple[list[str], list[str]]:
        """What would change the result or stop the run, and what might. Whoever insists accepts the latter."""
        trainer = self.trainer
        around = [code for code in upstream.foreign_code(trainer) if not code.is_label_smoothing]
        models = [trainer.model, *(second.model for second in trainer._gaudi.second_models)]
        foreign = around + [code for model in models for code in find_foreign(model)]
        certain = [*trainer._library.against_balancing(trainer, around), *self._certain(foreign)]
        return certain, [*self._possible(foreign)]

    def _certain(self, foreign: list[Foreign]) -> Iterator[str]:
        trainer, shortcuts, inner = self.trainer, self.shortcuts, self.shortcuts.inner
        if inner is None or shortcuts.decoder is None or not inner.can_generate():
            yield "the model is not a causal language model of transformers, whose loss is a sum over tokens"
            return
        yield from filter(None, (shortcuts.disabled_reason, self.replicas.needs_equal_rows))
        for name in upstream.own_methods(trainer, upstream.STEP_METHODS):
            yield f"this trainer has its own {name}"
        if setting(inner, {}, "output_router_logits"):
            yield "a router's auxiliary loss depends on its batch"
        if any(isinstance(module, BatchNorm) for module in shortcuts.decoder.modules()):
            yield "the model keeps statistics of its batches"
        if shortcuts.limits.block and not shortcuts.packer:
            yield "the model works in blocks that depend on a batch's width"
        if any(code.is_neftune for code in foreign):
            yield "NEFTune's noise depends on a batch's width"
        if trainer.args.use_hpu_graphs_for_training:
            yield "an HPU graph replays one sequence of passes"
        if self.by_tokens and not (trainer.model_accepts_loss_kwargs or trainer.compute_loss_func):
            yield "the loss takes no num_items_in_batch, so it is a mean over each micro-batch"
        if self.by_tokens and self.replicas.count > 1 and not trainer.args.average_tokens_across_devices:
            yield "average_tokens_across_devices=False has each replica take its own mean"

    def _possible(self, foreign: list[Foreign]) -> Iterator[str]:
        trainer, device = self.trainer, self.shortcuts.device
        yield from (f"{code.description}, which would see other batches" for code in foreign if not code.masks_padding)
        for name in upstream.own_methods(trainer, ["compute_loss_context_manager"]):
            yield f"this trainer has its own {name}, which would see other passes"
        if upstream.acts_between_micro_batches(trainer):
            yield "a callback watches micro-batches in on_substep_end"
        for name, weight in trainer.model.named_parameters():
            if any(map(foreign_origin, gradient_hooks(weight))):
                yield f"{name} has a hook on its gradient, which would see other passes"
        if self.shortcuts.padder is None:  # buckets change dropout's masks anyway
            if self.draws or any(isinstance(module, nn.Dropout) and module.p for module in trainer.model.modules()):
                yield "dropout would draw other masks"
            if device.compiles_per_shape or device.compiles:
                yield "without shape_buckets, each pass would be compiled anew"
        if (fp8 := trainer._gaudi.prepare(trainer).fp8) and fp8.keeps_micro_batches:
            yield "FP8 would round otherwise than in the run that this one resumes"

    def _prove(self) -> None:
        around, inside = upstream.foreign_code(self.trainer), find_foreign(self.trainer.model)
        self.draws = self.shortcuts.prove_sum(inside)
        if not on_all_ranks(all(code.masks_padding for code in around + inside)) and self.by_tokens:
            with self.shortcuts.probe.running(False, inside):
                prove_sum(cast(PreTrainedModel, self.shortcuts.inner), self._trainers_loss, _IN_16_BITS)

    def _trainers_loss(self, batch: Batch, count: torch.Tensor) -> torch.Tensor:
        trainer, probe = self.trainer, self.shortcuts.probe
        state, loss, failure = probe.device.random_state(), torch.zeros(()), ""
        batch, count = send_to_device((batch, count), probe.torch_device)
        try:
            with keeping_random_state():
                loss = cast(torch.Tensor, trainer.compute_loss(trainer.model_wrapped, batch, num_items_in_batch=count))
        except Exception as error:
            failure = f" ({in_one_line(error)})"
        probe.device.set_random_state(state)
        require(not failure, f"the loss cannot be tried on a small batch without gradients{failure}")
        return loss.float().cpu()
