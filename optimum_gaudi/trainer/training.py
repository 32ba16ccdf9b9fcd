"""One call of `train`: what surrounds each epoch, each micro-batch and the pauses between steps."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING

import torch
from torch import nn

from ..batching.pipeline import BatchPipeline
from ..settings import CompileSettings
from . import upstream
from .compilation import compiling
from .metrics import Throughput
from .watchers import ShapeWatch

if TYPE_CHECKING:
    from .mixin import GaudiTrainerMixin


class TrainingRun:
    def __init__(self, trainer: "GaudiTrainerMixin", batches: BatchPipeline) -> None:
        self.trainer, self.batches = trainer, batches
        self.layout, self.device, args = batches.layout, batches.device, trainer.args
        self.throughput = Throughput(
            self.device, args.throughput_warmup_steps, args.adjust_throughput, trainer.get_tp_size()
        )
        self.shapes = ShapeWatch(self.device)
        self.filters_nan = args.logging_nan_inf_filter
        self.until_epoch_end = ExitStack()

    @contextmanager
    def epoch(self, loader: object) -> Iterator[None]:
        self.filters_nan = self.trainer.args.logging_nan_inf_filter  # a callback may have changed it
        with (
            upstream.around_step(self.trainer, "training_step", self._micro_batch),
            upstream.nan_filter(self.trainer, False),
            compiling(CompileSettings.read(self.trainer.args)),
            self.device.keep_on_host(loader),
            self.until_epoch_end,
        ):
            yield

    def _micro_batch(
        self,
        training_step: Callable[..., torch.Tensor],
        model: nn.Module,
        inputs: object,
        num_items_in_batch: object = None,
    ) -> torch.Tensor:
        trainer = self.trainer
        fp8 = trainer._gaudi.prepare(trainer).fp8
        uncompiled = trainer.args.compile_from_sec_iteration and upstream.in_first_step(trainer)
        with (
            self.batches.training(inputs, upstream.train_batch_size(trainer), upstream.foreign_code(trainer)) as batch,
            fp8.micro_batch() if fp8 else nullcontext(),
            torch.compiler.set_stance("force_eager") if uncompiled else nullcontext(),
        ):
            loss = training_step(model, batch, num_items_in_batch)
        self.shapes.note(self.batches.shape)
        if trainer.accelerator.sync_gradients:
            self.layout.finish_gradients()
        self.device.mark_step()
        return torch.where(loss.isfinite(), loss, upstream.recent_loss(trainer)) if self.filters_nan else loss

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        """Spans stock's logging, evaluation and saving."""
        control = self.trainer.control
        busy = control.should_log or control.should_evaluate or control.should_save
        self.batches.check_reads(wait=busy or control.should_training_stop)
        with self.throughput.pause() if busy else nullcontext(), upstream.nan_filter(self.trainer, self.filters_nan):
            yield
