"""The Trainer subclasses: short hooks into stock Trainer's own loop."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from transformers import Seq2SeqTrainer, Trainer

from . import ranks
from .checkpoints.hooks import CheckpointHooks
from .devices import device_for
from .overrides import override
from .prepare import Prepared, choose_layout, prepare
from .sharding.layout import ShardedLayout
from .throughput import Throughput
from .training_args import adopt

_MEMORY_KEYS = ("memory_allocated (GB)", "max_memory_allocated (GB)", "total_memory_available (GB)")


class GaudiTrainerMixin(CheckpointHooks):
    """Adds the Gaudi behaviour to any `Trainer` subclass: `class T(GaudiTrainerMixin, SFTTrainer)`."""

    model: nn.Module
    model_wrapped: nn.Module

    def __init__(self, *positional: Any, **keywords: Any) -> None:
        self._prepared: Prepared | None = None
        self._throughput: Throughput | None = None
        self._hidden_fsdp: Any = None
        try:
            super().__init__(*positional, **keywords)
        finally:
            if self._hidden_fsdp is not None:
                self.args.fsdp = self._hidden_fsdp
        if self._layout.sharded and (self.optimizer is not None or self.lr_scheduler is not None):
            raise ValueError(
                "`optimizers` cannot be used with sharding, which replaces the parameters that they hold. "
                "Pass `optimizer_cls_and_kwargs`, or override `create_optimizer`."
            )

    # Set-up

    def create_accelerator_and_postprocess(self) -> None:
        adopt(self.args)
        self._device = device_for(self.args)
        self._layout = choose_layout(self.args, self._device)
        super().create_accelerator_and_postprocess()
        # Stock's constructor would set up its own FSDP; ours puts the value back.
        self._hidden_fsdp, self.args.fsdp = self.args.fsdp, False

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        return super()._build_accelerator_args(**kwargs) | {"fsdp_plugin": None}

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if not self._layout.sharded:
            super()._move_model_to_device(model, device)

    def _prepare_model(self) -> Prepared:
        """Transform the model at its first use, so that a script can change it until then."""
        if self._prepared is None or self._prepared.model is not self.model:
            self._prepared = prepare(self.model, self.args, self._device, self._layout, self.accelerator)
            if self._layout.sharded:
                self.model_wrapped = self._prepared.root
        return self._prepared

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        self._prepare_model()
        self._layout.settle(self.model)
        if not self._layout.sharded and self.model_wrapped is self.model and ranks.world_size() > 1:
            # An earlier evaluation marked the model as prepared, and accelerate would then skip DDP.
            vars(self.model).pop("_is_accelerate_prepared", None)
        model, loader = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        self._throughput = Throughput(
            self._device, self.args.throughput_warmup_steps, self.args.adjust_throughput, self.get_tp_size()
        )
        return model, loader

    # One step

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        batches, num_items = super().get_batch_samples(epoch_iterator, num_batches, device)
        if self._throughput is not None:
            self._throughput.begin_step(batches)
        return batches, num_items

    def _run_epoch(self, *positional: Any, **keywords: Any) -> None:
        # Around the outermost `training_step`, so that a subclass's own step runs in FP8 too.
        step = self.training_step
        with override(self, "training_step", lambda *a, **k: self._micro_batch(step, *a, **k)):
            super()._run_epoch(*positional, **keywords)

    def _micro_batch(self, step: Any, *positional: Any, **keywords: Any) -> torch.Tensor:
        fp8 = self._prepare_model().fp8
        with fp8.micro_batch() if fp8 else nullcontext():
            loss = step(*positional, **keywords)
        if isinstance(self._layout, ShardedLayout) and self.accelerator.sync_gradients:
            self._layout.finish_gradients()
        return loss

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        replicas = ranks.world_size() // self.get_tp_size()
        if replicas == 1 or num_items_in_batch is None or not self.args.average_tokens_across_devices:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        # Stock multiplies the loss by the ranks, which is wrong for a loss that ignores the item count (classifiers,
        # auxiliary losses). Dividing the count has the same effect where it is used, and none where it is not.
        with override(self.args, "average_tokens_across_devices", False):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch / replicas)

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        if isinstance(self._layout, ShardedLayout):
            return self._layout.clip_gradients(self.args.max_grad_norm)
        return super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        if grad_norm is None and isinstance(self._layout, ShardedLayout):
            return self._layout.clip_gradients(0)
        return super()._get_grad_norm(model, grad_norm)

    # Evaluation and logs

    def evaluation_loop(self, dataloader: Any, *positional: Any, **keywords: Any) -> Any:
        self._prepare_model()
        if self.gather_function == self.accelerator.gather:  # Seq2SeqTrainer's choice keeps the last batch's filler
            self.gather_function = self.accelerator.gather_for_metrics
        output = super().evaluation_loop(dataloader, *positional, **keywords)
        self._layout.settle(self.model)
        return output

    def _maybe_log_save_evaluate(self, *positional: Any, **keywords: Any) -> None:
        busy = self.control.should_log or self.control.should_evaluate or self.control.should_save
        with self._throughput.pause() if busy and self._throughput else nullcontext():
            super()._maybe_log_save_evaluate(*positional, **keywords)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._throughput is not None and "train_runtime" in logs:
            logs.update(self._throughput.final_rates())
            self._throughput = None
        elif self._throughput is not None and start_time is not None:
            logs.update(self._throughput.token_rate("tokens_per_second"))
        logs.update(zip(_MEMORY_KEYS, (round(size / 2**30, 2) for size in self._device.memory()), strict=True))
        super().log(logs, start_time)


class GaudiTrainer(GaudiTrainerMixin, Trainer):
    """`transformers.Trainer` for Intel Gaudi, with FP8 and sharding for any model."""


class GaudiSeq2SeqTrainer(GaudiTrainerMixin, Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer` for Intel Gaudi, with FP8 and sharding for any model."""
