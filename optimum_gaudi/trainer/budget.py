"""Spends `memory_budget` on recomputing fewer blocks, and on keeping frozen weights gathered."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .. import ranks
from ..batching.calls import setting
from ..batching.known import Foreign, foreign_origin, within
from ..forwards import Forward, intercept_forward
from ..internals import checkpoint_function, recomputing, tensor_version
from ..layouts.footprints import ROOT
from ..layouts.pieces import local
from ..messages import in_units, warn_rank_zero
from ..planning.estimate import Choice, Estimate
from ..planning.plan import Job, Plan
from ..planning.rehearsal import UntraceableError
from ..planning.report import describe_choice
from . import upstream
from .fit import Fit, dataset_lengths, explain, unmet_budget
from .pass_size import Pass

if TYPE_CHECKING:
    from .training import TrainingRun


class Budget:
    """Serves one call of `train`. It plans for the largest pass that it knows of, and again if a larger one comes."""

    def __init__(self, run: "TrainingRun", fit: Fit) -> None:
        self.trainer, self.layout, self.device, self.fit = run.trainer, run.layout, run.device, fit
        self.base = fit.job(run.trainer)
        self.choice = Choice(self.base.recomputed)  # in effect on all ranks
        self.plan: Plan | None = None  # this rank's
        self.traced: list[tuple[Job, Estimate]] = []
        self.calls = 1  # of the model in a pass, which a loss of the user's may make several of
        self._inputs: object = None  # what the plan was made from
        self._frozen: object = None  # the state of the weights as they were gathered; None if none are kept
        self._said = ""

    @contextmanager
    def spending(self, size: Pass) -> Iterator[None]:
        """Spans a pass, inside the compiler's step."""
        first, calls, foreign = self.plan is None, Counter[nn.Module](), size.foreign
        if first:
            with ranks.together("planning for memory_budget"):
                self._begin(size)
        else:
            self._follow(size)
        self._agree(first)
        recomputed = self.choice.recomputed
        if first and any(code.module is None and not code.masks_padding for code in foreign):
            recomputed = self._cheapest(0, foreign).recomputed  # until it shows how often it calls the model
        before = self.device.memory().peak if self.device.has_own_memory else None
        with ExitStack() as stack:
            for number, block in enumerate(self.fit.blocks):
                stack.enter_context(intercept_forward(block, partial(self._call, block, number in recomputed, calls)))
            yield
        self.calls = max(self.calls, round(calls.total() / self._planned_calls()))
        if before is not None and (peak := self.device.memory().peak) > max(before, self.base.limit):
            self._allow_for(peak)

    def _planned_calls(self) -> int:
        moments = self.traced[0][1].timelines[0].moments
        return max(sum(moment.phase == "forward" and moment.block is not None for moment in moments), 1)

    def _call(
        self,
        block: nn.Module,
        recomputes: bool,
        calls: Counter[nn.Module],
        forward: Forward,
        /,
        *positional: object,
        **keywords: object,
    ) -> object:
        calls[block] += torch.is_grad_enabled()
        if not hasattr(block, "gradient_checkpointing"):
            return forward(*positional, **keywords)
        function = checkpoint_function(block) if block.gradient_checkpointing else self._checkpoint
        with recomputing(block, function if recomputes else None):
            return forward(*positional, **keywords)

    def _begin(self, size: Pass) -> None:
        trainer, foreign = self.trainer, size.foreign
        fp8 = trainer._gaudi.prepare(trainer).fp8
        stock = partial(checkpoint, use_reentrant=False)
        self._checkpoint = fp8.engine.adapted(stock) if fp8 else stock
        self.base = replace(self.base, others=self._others())
        try:
            if not size.inputs:
                raise UntraceableError("This trainer's batches are not the model's inputs.")
            job = self._job(size)
            longest = max(dataset_lengths(trainer), default=0) if size.is_text else 0
            if longest > job.shape.length:
                self._expect(replace(job, shape=size.shape(longest)), foreign)
            self._trace(job)
        except UntraceableError as reason:
            raise ValueError(
                f"memory_budget={self.base.settings.memory_budget!r} cannot be used, as no pass can be planned. "
                f"{reason} Drop the option, and use activation_checkpointing=True if memory is short."
            ) from reason
        if not self._plan(foreign).fits:
            raise unmet_budget(self._plan(foreign))

    def _expect(self, job: Job, foreign: list[Foreign]) -> None:
        """Plan for the data's longest row, unless that would end the run and the collator may cut the row."""
        self._trace(job)
        origin = foreign_origin(self.trainer.data_collator)
        if origin and not origin.startswith("trl.") and not (plan := self._plan(foreign)).fits:
            warn_rank_zero(
                f"memory_budget will not hold for the longest row, unless the collator cuts it. {explain(plan)}"
            )
            self.traced.pop()

    def _follow(self, size: Pass) -> None:
        """A run that has begun goes on, whatever comes."""
        fitted, foreign = self.plan is not None and self.plan.fits, size.foreign
        try:
            self._trace(self._job(size))
        except UntraceableError as reason:
            self._say(f"memory_budget keeps its plan for a pass that it cannot trace. {reason}")
        if not (plan := self._plan(foreign)).fits and fitted:
            warn_rank_zero(f"memory_budget is exceeded, and the run goes on with the least memory. {explain(plan)}")

    def _job(self, size: Pass) -> Job:
        job = size.job(self.base, self.trainer)
        if job.batch is None:
            return replace(job, shape=job.shape._replace(rows=job.shape.rows * self.calls))
        return replace(job, batch={name: torch.cat([v] * self.calls) if v.ndim else v for name, v in job.batch.items()})

    def _trace(self, job: Job) -> None:
        if not any(known.covers(job) for known, _ in self.traced):
            estimate = job.estimate()
            self.traced = [*(pair for pair in self.traced if not job.covers(pair[0])), (job, estimate)]

    def _plan(self, foreign: list[Foreign]) -> Plan:
        inputs = [id(job) for job, _ in self.traced], self.base.others, self._watched(foreign)
        if self.plan is None or inputs != self._inputs:
            estimate, choice = self._estimate(), self._cheapest(self.base.limit, foreign)
            job = max(self.traced, key=lambda pair: pair[1].peak(choice).total)[0]
            self.plan, self._inputs = (
                Plan(replace(job, others=estimate.others), estimate, choice, estimate.peak(choice)),
                inputs,
            )
        return self.plan

    def _estimate(self) -> Estimate:
        timelines = [timeline for _, estimate in self.traced for timeline in estimate.timelines]
        return self.traced[-1][1]._replace(timelines=timelines, others=self.base.others)

    def _cheapest(self, limit: int, foreign: list[Foreign]) -> Choice:
        estimate, own_step = self._estimate(), upstream.own_step(self.trainer)
        settled = self.base.settled(estimate) | {n: n in self.base.recomputed for n in self._watched(foreign)}
        return estimate.cheapest(limit, settled, may_keep=not own_step)

    def _watched(self, foreign: list[Foreign]) -> list[int]:
        """The blocks that something would notice running twice, or without gradients."""
        inner = self.trainer._gaudi.batches and self.trainer._gaudi.batches.shortcuts.inner
        if inner and self.base.rehearsal.reentrant and setting(inner, {}, "output_router_logits"):
            return list(range(len(self.fit.blocks)))
        inside = [code for code in foreign if code.module is not None or code.is_hook]
        return [number for number, block in enumerate(self.fit.blocks) if within(inside, block)]

    def _others(self) -> int:
        """Second models, or else all that the card holds beyond the trained one."""
        weights = (weight for second in self.trainer._gaudi.second_models for weight in second.model.parameters())
        own = self.base.at_rest().footprint
        unexplained = self.device.memory().in_use - own.weights - own.optimizer - own.gradients - own.buckets
        return max(sum(local(weight).nbytes for weight in weights), unexplained if self.device.has_own_memory else 0)

    def _allow_for(self, peak: int) -> None:
        assert self.plan is not None
        unseen = peak - (self.plan.peak.total - self.plan.peak.parts["margin"])
        self.base = replace(self.base, others=self.base.others + max(unseen, 0))
        warn_rank_zero(f"A pass took {in_units(peak)}, which is more than memory_budget. It is planned anew.")

    def _agree(self, first: bool) -> None:
        """Ranks that gather weights from each other must do so at the same points."""
        assert self.plan is not None
        state = [(w.requires_grad, tensor_version(w)) for w in self.fit.model.parameters() if not w.requires_grad]
        own = sorted(self.plan.choice.recomputed), self.plan.choice.kept, state == self._frozen
        everyones = (
            ranks.all_gather_json("following memory_budget", own) if first or self.layout.shards_weights else [own]
        )
        recomputed, kept, intact = zip(*everyones, strict=True)
        choice = Choice(frozenset().union(*recomputed), tuple(min(kept, key=len)))
        if choice.kept != self.choice.kept or not all(intact):
            self.layout.keep_frozen([self.fit.model if n == ROOT else self.fit.blocks[n] for n in choice.kept])
        if first or choice != self.choice:
            plan, (rows, length, _) = self.plan._replace(choice=choice), self.plan.job.shape
            for_text = f" for {rows} x {length:,} tokens" if plan.job.is_text else ""
            needs = f"{in_units(plan.estimate.peak(choice).total)} of {in_units(self.base.limit)}"
            self._say(f"memory_budget: {describe_choice(plan)}. That is planned to take {needs}{for_text}.")
        self.choice, self._frozen = choice, state

    def _say(self, message: str) -> None:
        if message != self._said:
            warn_rank_zero(message)
        self._said = message

    def release(self) -> None:
        """Drop the gathered weights, before code that needs their room or may change them. One rank may do so alone."""
        self.layout.keep_frozen([])
        self._frozen = None
