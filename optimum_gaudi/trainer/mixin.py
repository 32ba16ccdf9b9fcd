"""Every method of stock Trainer that we override. Each hands its work to the `Runtime` or one of its parts."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer
from transformers import TrainingArguments
from transformers.trainer_utils import BestRun, EvalLoopOutput, TrainOutput, default_compute_objective, has_length

from .. import ranks
from ..settings.gaudi_config import GaudiConfig
from ..training_args import GaudiArgumentsMixin, add_gaudi_fields
from . import upstream
from .checkpointing import Checkpointer, as_meant
from .constructor import classes_below, resolve_gaudi_config, take_gaudi_config
from .fit import Fit, advising
from .library import Library
from .loaders import Loader, adapt_loader, even_shard
from .metrics import Objective, device_metrics, without_keys
from .replicas import Prediction
from .resume import Resume
from .runtime import Runtime, build_layout
from .second_models import keep_off_device
from .shares import Count, mean_over_ranks
from .stock_loss import slot_above_trainer

if TYPE_CHECKING:  # the mixin is always combined with a Trainer class
    from transformers import Trainer as _Trainer
else:
    _Trainer = object


class GaudiTrainerMixin(_Trainer):
    """Adds the Gaudi behaviour to any `Trainer` subclass: `class T(GaudiTrainerMixin, SFTTrainer)`.

    Put it before the trainer class. Its constructor takes what that class takes, and `gaudi_config` and `tokenizer`.
    docs/api.md says which methods a subclass may override, and which calls every rank must make.
    """

    args: GaudiArgumentsMixin
    model: nn.Module
    model_wrapped: nn.Module
    gaudi_config: GaudiConfig | None
    _gaudi: Runtime
    _library = Library()

    def __init_subclass__(cls, **keywords: object) -> None:
        super().__init_subclass__(**keywords)
        slot_above_trainer(cls)
        if any(kind.__module__.startswith("trl.") for kind in cls.__mro__):
            from .post_training.mixin import slot_above_mixin

            slot_above_mixin(cls)

    def __init__(self, *positional: Any, **keywords: Any) -> None:
        upstream.check_trainer()
        self.gaudi_config, positional = take_gaudi_config(classes_below(self, GaudiTrainerMixin), positional, keywords)
        with upstream.constructing(self):
            super().__init__(*positional, **keywords)
        self._gaudi.constructed = True
        if self.args.enable_jit_checkpoint:
            self.add_callback(self._gaudi.preemption)
        self.add_callback(self._gaudi.events)
        if self.optimizer is not None or self.lr_scheduler is not None:
            self._gaudi.layout.check_ready_made_optimizer()

    @property
    def tokenizer(self) -> Any:
        """The old name of `processing_class`."""
        return vars(self).get("tokenizer", self.processing_class)

    @tokenizer.setter
    def tokenizer(self, value: Any) -> None:
        if "tokenizer" not in vars(self) and hasattr(self, "_gaudi") and self._gaudi.constructed:
            self.processing_class = value
        else:  # another class's constructor keeps an attribute of its own by this name
            vars(self)["tokenizer"] = value

    # Set-up

    def create_accelerator_and_postprocess(self) -> None:
        """Stock's constructor calls this first, which is the earliest that a subclass's arguments are final."""
        add_gaudi_fields(self.args)
        self.gaudi_config = resolve_gaudi_config(self.gaudi_config, self.args.gaudi_config_name)
        if hasattr(self, "_gaudi"):  # a hyperparameter search calls this again for each trial
            self._gaudi.layout = build_layout(self.args, self.gaudi_config)
        else:
            self._gaudi = Runtime(self.args, self.gaudi_config)
        with upstream.without_accelerate_fsdp():
            super().create_accelerator_and_postprocess()
        self._gaudi.layout.attach(self.accelerator)
        keep_off_device(self.accelerator, self._gaudi.layout)

    def _build_accelerator_args(self, **keywords: object) -> dict[str, object]:
        return upstream.adapt_accelerator_args(
            super()._build_accelerator_args(**keywords), self.args, self._gaudi.device
        )

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        is_second = vars(self).get("model", model) is not model
        with advising(self._gaudi.device, lambda: None if is_second else Fit(model, self._gaudi.device).job(self)):
            (self._gaudi.device if is_second else self._gaudi.layout).place(model)

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Loader | None = None) -> nn.Module:
        stock = partial(super()._wrap_model, model, training, dataloader)
        return self._gaudi.layout.wrap(lambda: self._gaudi.prepare(self).root, stock)

    def get_tp_size(self) -> int:
        """The number of ranks that work on the same batch."""
        return max(self._gaudi.layout.tp_size, super().get_tp_size())

    def create_optimizer(self, *positional: Any, **keywords: Any) -> Optimizer:
        """As stock's, with the form of AdamW that suits the device."""
        with upstream.choosing_optimizer(self, self._gaudi.choose_optimizer(self)):
            return self._gaudi.build_optimizer(self, super().create_optimizer, *positional, **keywords)

    def _get_dataloader(self, *positional: Any, **keywords: Any) -> Loader:
        with upstream.preparing_loaders(self, partial(adapt_loader, ranks.rank() // self.get_tp_size())):
            return super()._get_dataloader(*positional, **keywords)

    # Training

    def train(
        self, resume_from_checkpoint: str | os.PathLike[str] | bool | None = None, *positional: Any, **keywords: Any
    ) -> TrainOutput:
        """As stock's. `resume_from_checkpoint=True` takes the newest whole checkpoint. Call it on every rank."""
        wanted = as_meant(resume_from_checkpoint)
        with self._gaudi.running(self, reads_folder=wanted is True):
            return super().train(Checkpointer(self).choose(wanted), *positional, **keywords)

    def _inner_training_loop(self, batch_size: int | None = None, *positional: Any, **keywords: Any) -> TrainOutput:
        with self._gaudi.attempt(self, batch_size or 0) if self.args.auto_find_batch_size else nullcontext():
            return super()._inner_training_loop(batch_size, *positional, **keywords)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Loader) -> Any:
        if shard := even_shard(dataloader):
            shard.even_batches = True  # every rank must count the same steps; no example counts twice either way
        self._gaudi.epoch_length = len(dataloader) if has_length(dataloader) else None
        return super().set_initial_training_values(args, dataloader)

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: str | None,
        trial: Any,
    ) -> tuple[int, int]:
        start = super()._init_training_state(
            max_steps, num_update_steps_per_epoch, num_train_epochs, resume_from_checkpoint, trial
        )
        self._gaudi.resume = resume = (
            Resume(self, Path(resume_from_checkpoint), *start) if resume_from_checkpoint else None
        )
        return resume.start if resume else start

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Loader, resume_from_checkpoint: str | None
    ) -> tuple[nn.Module, Loader]:
        self._gaudi.before_optimizer(self)
        with upstream.around_step(self, "create_optimizer", partial(self._gaudi.checked_optimizer, self)):
            model, loader = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        loader = self._gaudi.begin_training(self, loader)
        if resume_from_checkpoint is not None:
            Checkpointer(self).load_shortcuts(Path(resume_from_checkpoint))
        return model, loader

    def _run_epoch(self, model: nn.Module, epoch: int, train_dataloader: Loader, **keywords: Any) -> None:  # type: ignore[override]
        assert self._gaudi.training is not None, "stock calls _prepare_for_training first"
        stock = partial(super()._run_epoch, model=model, epoch=epoch, train_dataloader=train_dataloader, **keywords)
        with self._gaudi.training.epoch(train_dataloader):
            if resume := self._gaudi.take_resume():
                resume.run_epoch(
                    self._gaudi.training, partial(upstream.log_save_evaluate, self, model, epoch, keywords), stock
                )
            else:
                self._gaudi.training.reader.begin_epoch(epoch)
                stock()

    def get_resumed_dataloader(self, dataloader: Loader, num_batches: int) -> Loader:
        stock = partial(super().get_resumed_dataloader, dataloader)
        return run.resume(dataloader, num_batches, stock) if (run := self._gaudi.training) else stock(num_batches)

    def get_batch_samples(
        self, epoch_iterator: Iterator[object], num_batches: int, device: torch.device
    ) -> tuple[list[object], Count]:
        stock = super().get_batch_samples
        if run := self._gaudi.training:
            batches, count = run.take_step(lambda source: stock(source, num_batches, device), epoch_iterator)
        else:
            batches, count = stock(epoch_iterator, num_batches, device)
        return self._gaudi.begin_step(batches), count

    def _get_num_items_in_batch(self, batch_samples: list[object], device: torch.device) -> Count:
        with upstream.counting_alone(self):
            return super()._get_num_items_in_batch(batch_samples, device)

    def compute_loss_context_manager(self) -> ExitStack:
        stack = ExitStack()
        if self.args.pipelining_fwd_bwd and self.model.training:
            stack.callback(self._gaudi.device.mark_step)
        stack.enter_context(super().compute_loss_context_manager())
        return stack

    def _track_num_input_tokens(self, inputs: object) -> None:
        with run.counting_tokens(inputs) if (run := self._gaudi.training) else nullcontext():
            super()._track_num_input_tokens(inputs)

    def _clip_grad_norm(self, model: nn.Module) -> torch.Tensor:
        return self._gaudi.layout.clip_gradients(self.args.max_grad_norm, partial(super()._clip_grad_norm, model))

    def _get_grad_norm(self, model: nn.Module, grad_norm: torch.Tensor | None = None) -> torch.Tensor:
        stock = partial(super()._get_grad_norm, model, grad_norm)
        return self._gaudi.layout.clip_gradients(0, stock) if grad_norm is None else stock()

    def _maybe_log_save_evaluate(self, *positional: Any, **keywords: Any) -> None:
        with run.between_steps() if (run := self._gaudi.training) else nullcontext():
            super()._maybe_log_save_evaluate(*positional, **keywords)
        self._gaudi.preemption.exit_if_due()

    def store_flos(self) -> None:
        """Stock sums over the ranks here before it logs, so this is where we do."""
        if run := self._gaudi.training:
            run.throughput.sum_over_ranks()
            run.imbalance.sum_over_ranks()
            self.current_flos += run.totals.padding_flos()
            if run.is_ending:
                run.close()
        super().store_flos()

    def _finalize_training(self, *positional: Any, **keywords: Any) -> TrainOutput:
        with self._gaudi.timing("saving"):
            self._gaudi.saves.wait(self)
        if run := self._gaudi.training:
            run.is_ending = True
        if resume := self._gaudi.take_resume():  # no epoch was left, but the script may go on
            resume.restore()
        if ranks.world_size() > 1:  # stock adds only this rank's loss for the steps since its last log
            self._tr_loss.copy_(mean_over_ranks(self._tr_loss))
        output = super()._finalize_training(*positional, **keywords)
        if run:  # a subclass's `log` may have passed on a copy
            output.metrics.update(run.final_metrics)
        return output

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """As stock's, with rates, the ranks' imbalance and memory added."""
        if run := self._gaudi.training:
            logs.update(run.figures(logs, start_time))
        logs.update(device_metrics(self._gaudi.device))
        super().log(logs, start_time)

    def hyperparameter_search(  # type: ignore[override, unused-ignore]
        self,
        hp_space: Callable[..., dict[str, float]] | None = None,
        compute_objective: Objective | None = None,
        *positional: Any,
        **keywords: Any,
    ) -> BestRun | list[BestRun]:
        """As stock's. The objective gets stock's metrics, without the figures that `log` adds."""
        ours = frozenset(device_metrics(self._gaudi.device))
        objective = partial(without_keys, ours, compute_objective or default_compute_objective)
        return super().hyperparameter_search(hp_space, objective, *positional, **keywords)

    # Evaluation

    def evaluation_loop(self, dataloader: Loader, *positional: Any, **keywords: Any) -> EvalLoopOutput:
        with self._gaudi.timing("evaluation"), self._gaudi.evaluating(self, dataloader) as replicas:
            output = super().evaluation_loop(replicas.loader, *positional, **keywords)
        # Stock counts a stream's examples on this rank only.
        return output if replicas.loader is dataloader else output._replace(num_samples=replicas.examples)

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], *positional: Any, **keywords: Any
    ) -> Prediction:
        return self._gaudi.predict(self, partial(super().prediction_step, model, inputs, *positional, **keywords))

    # Saving and resuming

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write whole weights that stock transformers and PEFT load, under any layout. Call it on every rank."""
        stock = partial(super().save_model, output_dir, _internal_call)
        Checkpointer(self).save_model(output_dir, not _internal_call, self._save, stock)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, torch.Tensor] | None = None) -> None:
        super()._save(output_dir, state_dict)
        if self.gaudi_config is not None and self.args.should_save:
            self.gaudi_config.save_pretrained(output_dir or self.args.output_dir)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        with self._gaudi.timing("saving"):
            self._gaudi.saves.save(self, trial, partial(super()._save_checkpoint, model, trial))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        Checkpointer(self).save_optimizer(Path(output_dir), partial(super()._save_optimizer_and_scheduler, output_dir))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        self._gaudi.prepare(self)
        stock = partial(super()._load_from_checkpoint, resume_from_checkpoint, model)
        Checkpointer(self).load_model(Path(resume_from_checkpoint), stock)

    def _load_best_model(self) -> None:
        Checkpointer(self).load_best_model(super()._load_best_model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            stock = partial(super()._load_optimizer_and_scheduler, checkpoint)
            Checkpointer(self).load_optimizer(Path(checkpoint), stock)
