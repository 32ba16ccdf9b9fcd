"""Spends `memory_budget` on recomputing fewer blocks, and on keeping frozen weights gathered."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache, TrainerControl

from .. import ranks
from ..batching.known import find_foreign, foreign_origin, within
from ..forwards import Forward, intercept_forward
from ..fp8.transformer_engine import against_reentering, configured_outputs
from ..internals.modules import step_hooks, tensor_version
from ..internals.pretrained import Checkpoint, checkpoint_function, recomputing
from ..layouts.footprints import ROOT
from ..layouts.pieces import local
from ..messages import in_units, warn_rank_zero
from ..planning.estimate import Choice
from ..planning.plan import Plan
from ..planning.rehearsal import UntraceableError
from ..planning.report import describe_choice, describe_shape, explain
from . import upstream
from .fit import Fit, dataset_lengths, unmet_budget
from .largest_passes import LargestPasses
from .pass_size import Pass
from .recompute import NewCaches, checkpoint_with_settings

if TYPE_CHECKING:
    from .mixin import GaudiTrainerMixin

_MORE_CALLS = 7  # of the model, for which the first pass of a user's loss leaves room


class Budget:
    """Serves one call of `train`. It plans for the largest pass that it knows of, and again if a larger one comes."""

    def __init__(self, trainer: "GaudiTrainerMixin", fit: Fit) -> None:
        self.trainer, self.fit, self.layout, self.device = trainer, fit, trainer._gaudi.layout, fit.device
        self.job, self.passes = fit.job(trainer), LargestPasses()
        self.choice: Choice | None = None  # in effect on all ranks; None before the first pass
        self.others = self._other_bytes()
        self.model_calls = 1  # in one pass, of which a loss of the user's may make several
        self._block_calls, self._unknown, self._fits, self._caches = 0, False, True, NewCaches()
        self._weights: dict[nn.Module, list[int]] = {}  # the ids of each block's, as a pass with foreign code began
        self._recomputed: set[nn.Module] = set()  # so far in such a pass
        self._say_once = cache(warn_rank_zero)
        self._flags = configured_outputs(fit.model)
        self._trained = [weight.requires_grad for weight in fit.model.parameters()]
        self._frozen: object = None  # the state of the weights that are kept gathered
        fp8, stock = trainer._gaudi.prepare(trainer).fp8, partial(checkpoint, use_reentrant=False)
        self._checkpoint: Checkpoint = fp8.engine.adapted(stock) if fp8 else stock
        self._reenters = self._checkpoint is not stock

    @contextmanager
    def spending(self, coming: Pass) -> Iterator[None]:
        """Spans a pass, inside the compiler's step."""
        first = self.choice is None
        plan = self._first_plan(coming) if first else self._later_plan(coming)
        self._unknown = not all(code.masks_padding or code.is_neftune for code in coming.foreign)
        recomputed, kept = self._agree(plan, may_keep=not self._unknown)
        own_loss = any(code.module is None and not code.masks_padding for code in coming.foreign)
        if first and own_loss and not self._has_room_for_more_calls(plan):
            recomputed = plan.leanest().recomputed  # until it shows how often it calls the model
        self._block_calls, self._weights, self._recomputed, before = 0, {}, set(), self._peak()
        with ExitStack() as stack:
            for number, block in enumerate(self.fit.blocks):
                if self._unknown and self.layout.storage == "whole":
                    self._weights[block] = [*map(id, block.parameters())]
                stack.enter_context(intercept_forward(block, partial(self._call, block, number in recomputed)))
            yield
        if kept and self.trainer.accelerator.sync_gradients and self._unknown_code_follows():
            self.release()
        self.model_calls = max(self.model_calls, round(self._block_calls / max(self.passes.block_calls, 1)))
        if (peak := self._peak()) > max(before, self.job.limit) and plan.fits:
            self.others += peak - (plan.peak.total - plan.peak.parts["margin"])
            warn_rank_zero(f"A pass took {in_units(peak)}, which is more than memory_budget. It is planned anew.")

    def release(self) -> None:
        """Drop the gathered weights, before code that needs their room or may change them. One rank may do so alone."""
        self.layout.keep_frozen([])
        self._frozen = None

    def between_steps(self, control: TrainerControl) -> None:
        """Before stock logs, evaluates or saves, each of which a subclass may do in its own way."""
        own_log = control.should_log and upstream.own_methods(self.trainer, ["log"])
        if own_log or control.should_evaluate or control.should_save:
            self.release()

    def _unknown_code_follows(self) -> bool:
        """After a step's last pass. It could change a frozen weight and leave no mark, as through `.data`."""
        steps = (getattr(owner, "step", None) for owner in (self._optimizer, self.trainer.lr_scheduler))
        return upstream.acts_in_loop(self.trainer) or any(map(foreign_origin, (*steps, *step_hooks(self._optimizer))))

    def _call(
        self, block: nn.Module, recomputes: bool, forward: Forward, /, *positional: object, **keywords: object
    ) -> object:
        self._block_calls += torch.is_grad_enabled()
        if not hasattr(block, "gradient_checkpointing"):
            return forward(*positional, **keywords)
        function = checkpoint_function(block) if block.gradient_checkpointing else self._checkpoint
        if getattr(function, "keywords", {}).get("use_reentrant") and against_reentering(self._flags | keywords):
            return forward(*positional, **keywords)  # the script's own kind of checkpoint changes its gradients
        if self._unknown and torch.is_grad_enabled():
            if reason := self._against_recomputing(block, positional, keywords):
                if recomputes and not block.gradient_checkpointing:
                    self._say_once(f"memory_budget may not hold, as it cannot recompute blocks that {reason}.")
                return forward(*positional, **keywords)
            caching: dict[str, object] = {name: value for name, value in keywords.items() if isinstance(value, Cache)}
            caching |= {"use_cache": True} if caching and keywords.get("use_cache") else {}
            function = partial(checkpoint_with_settings, block, caching, function)
            self._recomputed.update([block] if recomputes else [])
        with recomputing(block, function if recomputes else None):
            return forward(*positional, **keywords)

    def _against_recomputing(
        self, block: nn.Module, positional: tuple[object, ...], keywords: dict[str, object]
    ) -> str | None:
        if within(find_foreign(block), block):  # the plan misses a hook that is attached for one call
            return "have a hook or other code of yours"
        # The script's own checkpoints drop a cache, and re-entrant ones would fill it without gradients.
        can_fill = not (block.gradient_checkpointing or self._reenters)
        caches = [value for value in keywords.values() if isinstance(value, Cache)]
        only_written = all(can_fill and self._caches.only_written_by(block, cache) for cache in caches)
        if not only_written or any(isinstance(value, Cache) for value in positional):
            return "get a key-value cache, which your code may read. If it does not, pass use_cache=False to the model"
        if self._reenters and block in self._recomputed:  # the engine hands out its saved scales in forward order
            return "run twice in FP8, with the same result. activation_checkpointing=True recomputes every call"
        if not block.training:
            return "are in eval mode"
        if block in self._weights and self._weights[block] != [*map(id, block.parameters())]:
            return "run on other weights than their own, as in functional_call"
        return None

    def _has_room_for_more_calls(self, plan: Plan) -> bool:
        one_call = plan.peak.total - plan.peak.weights - plan.peak.optimizer
        has_room = plan.peak.total + _MORE_CALLS * one_call <= self.job.limit
        return all(ranks.all_gather_json("a pass", has_room)) if self.layout.shards_weights else has_room

    def _first_plan(self, coming: Pass) -> Plan:
        with ranks.together("planning for memory_budget"):
            try:
                job = coming.job(self.job, self.trainer)
                longest = max(dataset_lengths(self.trainer), default=0) if job.is_text else 0
                if longest > job.shape.length:
                    self.passes.add(replace(job, shape=coming.shape(longest)))
                    self._doubt_longest_row(coming)
                self.passes.add(job)
            except UntraceableError as reason:
                raise ValueError(
                    f"memory_budget={self.job.settings.memory_budget!r} cannot be used, as no pass can be planned. "
                    f"{reason} Drop the option, and use activation_checkpointing=True if memory is short."
                ) from reason
            if not (plan := self._plan(coming)).fits:
                raise unmet_budget(plan)
        return plan

    def _doubt_longest_row(self, coming: Pass) -> None:
        """A collator of the user's may cut it, so it must not end the run."""
        origin = foreign_origin(self.trainer.data_collator)
        if origin and not origin.startswith("trl.") and not (plan := self._plan(coming)).fits:
            warn_rank_zero(f"memory_budget will not hold for the longest row, if that stays whole. {explain(plan)}")
            self.passes = LargestPasses()

    def _later_plan(self, coming: Pass) -> Plan:
        """A run that has begun goes on, whatever comes."""
        try:
            self._follow_freezing()
            self.passes.add(coming.job(self.job, self.trainer, self.model_calls))
        except UntraceableError as reason:
            coming.batches.verdicts.say(f"memory_budget keeps its plan for a pass that it cannot trace. {reason}")
        plan = self._plan(coming)
        if self._fits and not plan.fits:
            warn_rank_zero(f"memory_budget is exceeded, and the run goes on with the least memory. {explain(plan)}")
        self._fits = plan.fits
        return plan

    def _plan(self, coming: Pass) -> Plan:
        """It leaves the blocks alone in which the user's code would notice running twice."""
        inside = [code for code in coming.foreign if code.module is not None or code.is_hook]
        return self.passes.plan(self.others, frozenset(n for n, b in enumerate(self.fit.blocks) if within(inside, b)))

    def _follow_freezing(self) -> None:
        if (trained := [weight.requires_grad for weight in self.fit.model.parameters()]) != self._trained:
            self.fit.follow_model()
            self.job, self._trained = replace(self.job, rehearsals=self.fit.rehearsals), trained
            self.passes.trace_again(self.fit.rehearsals)

    def _agree(self, plan: Plan, may_keep: bool) -> Choice:
        """Ranks that gather weights from each other must do so at the same points."""
        frozen = [tensor_version(weight) for weight in self.fit.model.parameters() if not weight.requires_grad]
        keepable = plan.choice.kept if may_keep else ()
        own, together = (sorted(plan.choice.recomputed), keepable, frozen == self._frozen), self.layout.shards_weights
        recomputed, kept, intact = zip(*(ranks.all_gather_json("a pass", own) if together else [own]), strict=True)
        choice = Choice(frozenset().union(*recomputed), tuple(min(kept, key=len)))
        if choice != self.choice or not all(intact):
            self.layout.keep_frozen([self.fit.model if n == ROOT else self.fit.blocks[n] for n in choice.kept])
        if choice != self.choice:
            needs = f"{in_units(plan.estimate.peak(choice).total)} of {in_units(self.job.limit)}"
            chosen = describe_choice(plan._replace(choice=choice))
            warn_rank_zero(f"memory_budget: {chosen}. That is planned to take {needs}{describe_shape(plan.job)}.")
        self.choice, self._frozen = choice, frozen
        return choice

    @property
    def _optimizer(self) -> object:
        """Inside accelerate's wrapper."""
        return getattr(self.trainer.optimizer, "optimizer", self.trainer.optimizer)

    def _peak(self) -> int:
        return self.device.memory().peak if self.device.has_own_memory else 0

    def _other_bytes(self) -> int:
        """Those of second models, or else all that the card holds beyond the trained one."""
        weights = (weight for second in self.trainer._gaudi.second_models for weight in second.model.parameters())
        own = self.job.rehearsal.footprint
        has_state = any(getattr(self._optimizer, "state", {}).values())
        unexplained = self.device.memory().in_use - own.before_first_step - own.moments * has_state
        return max(sum(local(weight).nbytes for weight in weights), unexplained if self.device.has_own_memory else 0)
