"""One call of `train`: what surrounds each epoch, each micro-batch and the pauses between steps."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import nn

from .. import job
from ..batching.known import find_foreign
from ..batching.pipeline import BatchPipeline
from ..overrides import override
from ..planning.plan import Job
from . import upstream
from .account import Account
from .balance_rules import BalanceRules
from .balancing import Balancer, DealtPass
from .budget import Budget
from .fit import Fit
from .library import PassMetrics
from .loaders import Loader, Stream
from .metrics import Imbalance, Throughput
from .pass_size import Pass
from .passes import other_passes
from .randomness import HostRandom
from .reader import Reader
from .replicas import Replicas
from .resume import Postponed
from .shares import Count, Share
from .totals import Totals
from .watchers import ShapeWatch

if TYPE_CHECKING:
    from .mixin import GaudiTrainerMixin

_COMPILING_STEPS = 2  # the second as well, with `compile_from_sec_iteration` or once the optimizer has its state


class TrainingRun:
    def __init__(self, trainer: "GaudiTrainerMixin", batches: BatchPipeline, loader: Loader, fit: Fit) -> None:
        self.trainer, self.batches, self.fit = trainer, batches, fit
        self.layout, self.device, args = batches.layout, batches.device, trainer.args
        self.throughput = Throughput(
            self.device, args.throughput_warmup_steps, args.adjust_throughput, trainer.get_tp_size()
        )
        self.shapes = ShapeWatch(self.device)
        self.filters_nan = args.logging_nan_inf_filter
        self.until_epoch_end = ExitStack()
        self.replicas, self.totals = Replicas(trainer, loader), Totals(trainer.model, trainer._gaudi.parameter_count)
        self.shares: list[Share] = []  # of the step's batches that are still to run
        random = HostRandom(collator=trainer.data_collator, dataset=trainer.train_dataset, loader=self.replicas.loader)
        self.reader = Reader(self.replicas.loader, random, trainer._gaudi.epoch_length, self.layout.context)
        self.within_step = False  # whether a micro-batch has run since the last optimizer step
        self.postponed: Postponed | None = None  # after SIGTERM
        self.replicas.warn_of_repeats("the weights")
        self.imbalance = Imbalance(self.layout.meets_each_pass)
        rules = BalanceRules(trainer, batches.shortcuts, self.replicas)
        self.balancer = Balancer(rules, batches) if rules.allow_run() else None
        self._to_deal: tuple[list[object], Count] | None = None  # a step's batches, until its first one runs
        self._dealt: list[DealtPass] = []  # the passes that are still to run
        self._metrics = PassMetrics()
        self.budget = None if args.memory_budget is None else Budget(trainer, fit)
        self.account = Account(self.device, fit.flops())
        self.is_ending = self.has_ended = self._has_logged_end = False
        self.final_metrics: dict[str, float] = {}
        self._latest: Pass | None = None

    @contextmanager
    def epoch(self, loader: object) -> Iterator[None]:
        self.filters_nan = self.trainer.args.logging_nan_inf_filter  # a callback may have changed it
        with (
            upstream.around_step(self.trainer, "training_step", self._micro_batch),
            upstream.around_step(self.trainer, "floating_point_ops", self.totals.flos),
            self.replicas.dealing(),
            upstream.nan_filter(self.trainer, False),
            self.device.keep_on_host(loader),
            self.until_epoch_end,
        ):
            yield

    def resume(self, loader: Loader, batches: int, stock: Callable[[int], Loader]) -> Loader:
        """A loader that goes on after the first batches of this epoch."""
        if not (batches := self.reader.to_skip(batches)):
            return loader
        if isinstance(loader, Stream):  # accelerate would build a plain one in its place
            self.until_epoch_end.enter_context(override(loader, "skip_batches", batches))
        else:
            self.replicas.running = loader = stock(batches)
            self.until_epoch_end.enter_context(self.device.keep_on_host(loader))
        return loader

    def take_step(
        self, stock: Callable[[Iterator[object]], tuple[list[object], Count]], source: Iterator[object]
    ) -> tuple[list[object], Count]:
        """An optimizer step's batches, and the count of their labels."""
        self._report_step(slow=not self.reader.position.batches)  # workers start, and shuffle buffers fill
        batches, count, self.shares = self.replicas.take_step(
            stock, self.account.waiting_for(self.reader.batches(source))
        )
        self.within_step, self._to_deal, self._dealt = False, (batches, count), []
        counted = [*map(Share.counted, self.shares, batches)]
        self.throughput.begin_step(counted)
        self.account.note_step(counted)
        return batches, count

    def _report_step(self, slow: bool = False) -> None:
        step = self.trainer.state.global_step + 1
        job.report(doing=f"step {step}", step=step, slow=slow or upstream.steps_run(self.trainer) < _COMPILING_STEPS)

    def _micro_batch(
        self,
        training_step: Callable[..., torch.Tensor],
        model: nn.Module,
        inputs: object,
        num_items_in_batch: Count = None,
    ) -> torch.Tensor:
        trainer = self.trainer
        self._report_step()
        self._deal()
        self.totals.share = share = self.shares.pop(0) if self.shares else Share([], self.replicas.tp_size)
        step = partial(self._pass, training_step, model, num_items_in_batch)
        if not self._dealt:
            return step(inputs, share, upstream.train_batch_size(trainer))
        if len(self.shares) >= len(self._dealt):
            return torch.zeros((), device=trainer.args.device)
        dealt = self._dealt.pop(0)
        with self.batches.within(dealt.room):
            loss = step(dealt.batch, dealt.share, dealt.filled_rows, dealt)
        if not self._dealt:
            self._metrics.finish()
        return loss

    def _deal(self) -> None:
        """Only now, since a callback's `on_step_begin` may have changed what is allowed."""
        step, self._to_deal = self._to_deal, None
        if self.trainer.control.should_training_stop or self.trainer.control.should_epoch_stop:
            return  # stock runs the first micro-batch alone then, and keeps its gradient
        if step and self.balancer and (dealt := self.balancer.deal(step[0], self.shares, step[1])):
            self._dealt, self._metrics = dealt, self.trainer._library.pass_metrics(self.trainer, len(self.shares))

    def _pass(
        self,
        training_step: Callable[..., torch.Tensor],
        model: nn.Module,
        count: Count,
        inputs: object,
        share: Share,
        rows: int,
        dealt: DealtPass | None = None,
    ) -> torch.Tensor:
        trainer = self.trainer
        prepared, around = trainer._gaudi.prepare(trainer), upstream.foreign_code(trainer)
        foreign = around + find_foreign(prepared.model)
        fp8, compiler = prepared.fp8, prepared.compiler
        unknown = not all(code.masks_padding for code in foreign)  # those that do are transformers' and TRL's
        waits = trainer.args.compile_from_sec_iteration and not upstream.steps_run(trainer)
        # Code such as SAM's changes the weights between two passes.
        same_weights = None if unknown or upstream.acts_between_micro_batches(trainer) else self.within_step
        first, self.within_step = not self.within_step, True
        if first and prepared.frozen:
            prepared.frozen.require_frozen()

        measuring = self._metrics.of_pass(dealt) if dealt else nullcontext()
        self._latest = Pass(self.batches, inputs, rows, dealt.room if dealt else None, foreign)

        def step(count: Count) -> torch.Tensor:
            with measuring:
                return training_step(model, batch, count)

        with (
            compiler.step(waits or bool(fp8 and not fp8.measured), unknown) if compiler else nullcontext(),
            self.budget.spending(self._latest) if self.budget else nullcontext(),
            self.batches.training(inputs, rows, foreign) as batch,
            other_passes(trainer, self.batches, around, rows, training=True) if around else nullcontext(),
            fp8.micro_batch(same_weights, trainer._library.holds_scales(trainer)) if fp8 else nullcontext(),
            trainer._gaudi.telling_kernels("training"),
        ):
            loss = self.replicas.training_step(step, model, share, count)
        self.shapes.note(self.batches.shape)
        choice = self.budget.choice if self.budget else None
        self.account.note_pass(self.batches.positions, choice.recomputed if choice else self.fit.recomputed())
        if self.replicas.count > 1:
            self.imbalance.note(self.batches.positions if share.row_weight else 0, first)
        if trainer.accelerator.sync_gradients:
            self.layout.finish_gradients()
        self.device.mark_step()
        return torch.where(loss.isfinite(), loss, upstream.recent_loss(trainer)) if self.filters_nan else loss

    def figures(self, logs: dict[str, float], start_time: float | None) -> dict[str, float]:
        """For the entry that stock is about to log. One rank may ask alone."""
        if self._has_logged_end:
            return {}
        # An evaluation with the prefix "train" has that key too.
        if self.has_ended and "train_runtime" in logs:
            self._has_logged_end = True
            return self.final_metrics
        rate = {} if start_time is None else self.throughput.token_rate("tokens_per_second")
        return rate | (self.imbalance.latest_share() if "loss" in logs else {})

    def close(self) -> None:
        """Every rank must call this, after the last `sum_over_ranks`."""
        rates = self.throughput.final_rates() | self.imbalance.final_share()
        self.is_ending, self.has_ended, self.final_metrics = False, True, rates | self.account.close(self)

    def latest_job(self) -> Job | None:
        """For the planner. None before the first pass, and if the batches are not the model's inputs."""
        if self._latest is None or not self._latest.inputs:
            return None
        return self._latest.job(self.fit.job(self.trainer), self.trainer)

    def counting_tokens(self, batch: object) -> AbstractContextManager[None]:
        accelerator, gather = self.trainer.accelerator, self.trainer.accelerator.gather
        padding = self.trainer.args.include_num_input_tokens_seen != "non_padding"
        return override(accelerator, "gather", lambda count: gather(self.totals.tokens(count, batch, padding)))

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        """Spans stock's logging, evaluation and saving."""
        trainer, control, runtime = self.trainer, self.trainer.control, self.trainer._gaudi
        runtime.saves.poll(trainer)
        if not (runtime.events.in_epoch or control.should_training_stop):
            self.reader.position.ended = True
        if runtime.preemption.due:  # a scheduler may not wait for an evaluation, so the resumed run makes up for it
            self.postponed = Postponed(control.should_evaluate, control.should_save)
            control.should_evaluate, control.should_save = False, True
        busy = control.should_log or control.should_evaluate or control.should_save
        last = control.should_training_stop or control.should_epoch_stop or self.reader.position.ended
        if control.should_evaluate or control.should_save or last:
            job.report(doing=f"the evaluation, save or callbacks after step {trainer.state.global_step}", slow=True)
        if self.budget:
            self.budget.between_steps(control)
        self.batches.check_reads(wait=busy or control.should_training_stop)
        with (
            self.throughput.pause() if busy else nullcontext(),
            upstream.nan_filter(trainer, self.filters_nan),
            runtime.saves.in_loop(trainer),
        ):
            yield
