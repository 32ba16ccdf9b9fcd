"""The Trainer subclasses: short hooks into stock Trainer's own loop."""

from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate.data_loader import DataLoaderShard
from accelerate.utils import TorchDynamoPlugin, send_to_device
from torch import nn
from transformers import Seq2SeqTrainer, Trainer

from . import ranks
from .checkpoints.hooks import CheckpointHooks
from .checkpoints.preemption import Preemption
from .compilation import compiler_settings
from .device_events import DeviceEvents
from .devices import device_for
from .overrides import environment, override
from .prepare import Prepared, choose_layout, prepare
from .sharding.layout import ShardedLayout
from .sharding.mesh import gather_once_per_copy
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
        with ExitStack() as self._while_constructing:
            super().__init__(*positional, **keywords)
        self._preemption = Preemption()
        if self.args.enable_jit_checkpoint:
            self.add_callback(self._preemption)
        self._events = DeviceEvents(self._device)
        self.add_callback(self._events)
        if isinstance(self._layout, ShardedLayout) and (self.optimizer is not None or self.lr_scheduler is not None):
            raise ValueError(
                "`optimizers` cannot be used with sharding, which replaces the parameters that they hold. "
                "Pass `optimizer_cls_and_kwargs`, or override `create_optimizer`."
            )

    # Set-up

    def create_accelerator_and_postprocess(self) -> None:
        adopt(self.args)
        self._device = device_for(self.args)
        self._layout = choose_layout(self.args, self._device)
        with environment("ACCELERATE_USE_FSDP", "false"):
            super().create_accelerator_and_postprocess()
        self._layout.attach(self.accelerator)
        if not hasattr(self, "callback_handler"):  # the rest of stock's constructor would set up its own versions
            for option in ("fsdp", "enable_jit_checkpoint"):
                self._while_constructing.enter_context(override(self.args, option, False))

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        # Sharding and compiling are done in `prepare`.
        settings = super()._build_accelerator_args(**kwargs)
        settings |= {"fsdp_plugin": None, "dynamo_plugin": TorchDynamoPlugin(backend="no")}
        if self.args.fp8 and self.args.activation_checkpointing and self.args.ddp_find_unused_parameters is None:
            # The search cannot see into the re-entrant checkpoints that Intel's engine needs.
            settings["kwargs_handlers"][0].find_unused_parameters = False
        return settings

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if not self._layout.sharded:
            self._device.place(model)

    def _prepare_model(self) -> Prepared:
        """Transform the model at its first use, so that a script can change it until then."""
        if self._prepared is None or self._prepared.model is not self.model:
            self._prepared = prepare(self.model, self.args, self._device, self._layout, self.accelerator)
            if isinstance(self._layout, ShardedLayout):
                self.model_wrapped = self._prepared.root
        return self._prepared

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> nn.Module:
        if isinstance(self._layout, ShardedLayout):
            return self._prepare_model().root
        return super()._wrap_model(model, training, dataloader)

    def get_tp_size(self) -> int:
        return max(self._layout.model_parallel_ranks, super().get_tp_size())

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        if fp8 := self._prepare_model().fp8:
            fp8.engine.adapt_checkpointing(self.model)
        self._layout.settle(self.model)
        if not self._layout.sharded and self.model_wrapped is self.model and ranks.world_size() > 1:
            # An earlier evaluation marked the model as prepared, and accelerate would then skip DDP.
            vars(self.model).pop("_is_accelerate_prepared", None)
        model, loader = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        self._throughput = Throughput(
            self._device, self.args.throughput_warmup_steps, self.args.adjust_throughput, self.get_tp_size()
        )
        self._clipper = None if self._layout.sharded else self._device.clipper(self._trainable())
        return model, loader

    def _trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def create_optimizer(self, *positional: Any, **keywords: Any) -> Any:
        chosen = self.optimizer_cls_and_kwargs
        if chosen is None and self.optimizer is None and self.args.optim in ("adamw_torch", "adamw_torch_fused"):
            stock = self.get_optimizer_cls_and_kwargs(self.args, self.model)
            chosen = self._device.adamw(stock, self._trainable(), self._layout.sharded)
        with override(self, "optimizer_cls_and_kwargs", chosen):
            return super().create_optimizer(*positional, **keywords)

    # One step

    def _run_epoch(self, model: nn.Module, epoch: int, train_dataloader: Any, **keywords: Any) -> None:
        self._filters_nan, step = self.args.logging_nan_inf_filter, self.training_step
        with ExitStack() as stack:
            # Around the outermost `training_step`, so that a subclass's own step runs in FP8 too.
            stack.enter_context(override(self, "training_step", lambda *a, **k: self._micro_batch(step, *a, **k)))
            # Stock's filter makes the host wait for every loss; `_micro_batch` filters on the device.
            stack.enter_context(override(self.args, "logging_nan_inf_filter", False))
            if isinstance(train_dataloader, DataLoaderShard):  # batches stay on the host until we have looked at them
                stack.enter_context(override(train_dataloader, "device", None))
            stack.enter_context(compiler_settings(self.args))
            super()._run_epoch(model=model, epoch=epoch, train_dataloader=train_dataloader, **keywords)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        batches, num_items = super().get_batch_samples(epoch_iterator, num_batches, device)
        if self._throughput is not None:
            self._throughput.begin_step(batches)
        stock_step = not self._overrides("training_step", "compute_loss", "_prepare_inputs")
        contexts = [self._device.training_on(batch) if stock_step else nullcontext for batch in batches]
        non_blocking = self.args.non_blocking_data_copy or self.accelerator.non_blocking
        batches = [send_to_device(batch, device, non_blocking) for batch in batches]
        self._batch_contexts = dict(zip(map(id, batches), contexts, strict=True))
        return batches, num_items

    def _overrides(self, *methods: str) -> list[str]:
        """Those of Trainer's methods that a subclass replaces."""
        theirs = [cls for cls in type(self).__mro__ if not cls.__module__.startswith(("transformers.", __package__))]
        return [name for name in methods if any(name in vars(cls) for cls in theirs)]

    def _micro_batch(self, step: Any, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        with ExitStack() as stack:
            if fp8 := self._prepare_model().fp8:
                stack.enter_context(fp8.micro_batch())
            if self.args.compile_from_sec_iteration and self.state.global_step == self._initial_global_step:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self._batch_contexts.pop(id(inputs), nullcontext)())
            loss = step(model, inputs, num_items_in_batch)
        if isinstance(self._layout, ShardedLayout) and self.accelerator.sync_gradients:
            self._layout.finish_gradients()
        self._device.mark_step()
        if self._filters_nan:
            recent = self._tr_loss / (1 + self.state.global_step - self._globalstep_last_logged)
            loss = torch.where(loss.isfinite(), loss, recent)
        return loss

    def compute_loss_context_manager(self) -> Any:
        stack = ExitStack()
        if self.args.pipelining_fwd_bwd and self.model.training:
            stack.callback(self._device.mark_step)
        stack.enter_context(super().compute_loss_context_manager())
        return stack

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
        return self._clipper() if self._clipper else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        if grad_norm is None and isinstance(self._layout, ShardedLayout):
            return self._layout.clip_gradients(0)
        return super()._get_grad_norm(model, grad_norm)

    # Evaluation and logs

    def evaluation_loop(self, dataloader: Any, *positional: Any, **keywords: Any) -> Any:
        self._prepare_model()
        if self.gather_function == self.accelerator.gather:  # Seq2SeqTrainer's choice keeps the last batch's filler
            self.gather_function = self.accelerator.gather_for_metrics
        if self._layout.model_parallel_ranks > 1:
            self.gather_function = partial(gather_once_per_copy, self.accelerator, self._layout.model_parallel_ranks)
        if self.args.use_hpu_graphs_for_inference and not self._layout.sharded:
            # Autocast must be in place before a graph records the forward pass.
            self.accelerator.prepare_model(self.model, device_placement=False, evaluation_mode=True)
        with compiler_settings(self.args), self._device.evaluating(self.model, self._layout.sharded):
            output = super().evaluation_loop(dataloader, *positional, **keywords)
        self._layout.settle(self.model)
        self._events.evaluation.finish()
        return output

    def prediction_step(self, model: nn.Module, inputs: Any, *positional: Any, **keywords: Any) -> Any:
        self._events.evaluation.before_step()
        output = super().prediction_step(model, inputs, *positional, **keywords)
        self._device.mark_step()
        return output

    def _maybe_log_save_evaluate(self, *positional: Any, **keywords: Any) -> None:
        busy = self.control.should_log or self.control.should_evaluate or self.control.should_save
        pause = self._throughput.pause() if busy and self._throughput else nullcontext()
        with pause, override(self.args, "logging_nan_inf_filter", self._filters_nan):
            super()._maybe_log_save_evaluate(*positional, **keywords)
        self._exit_if_preempted()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._throughput is not None and "train_runtime" in logs:
            logs.update(self._throughput.final_rates())
            self._throughput = None
        elif self._throughput is not None and start_time is not None:
            logs.update(self._throughput.token_rate("tokens_per_second"))
        logs.update(zip(_MEMORY_KEYS, (round(size / 2**30, 2) for size in self._device.memory()), strict=True))
        logs.update(self._device.counters())
        super().log(logs, start_time)


class GaudiTrainer(GaudiTrainerMixin, Trainer):
    """`transformers.Trainer` for Intel Gaudi, with FP8 and sharding for any model."""


class GaudiSeq2SeqTrainer(GaudiTrainerMixin, Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer` for Intel Gaudi, with FP8 and sharding for any model."""
