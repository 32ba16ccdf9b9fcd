"""The Trainer subclasses: short hooks into stock Trainer's own loop."""

import re
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate.utils import TorchDynamoPlugin
from torch import nn
from transformers import Seq2SeqTrainer, Trainer

from . import ranks
from .checkpoints.hooks import CheckpointHooks
from .checkpoints.preemption import Preemption
from .compat.constructor import resolve_gaudi_config, take_gaudi_config
from .compilation import compiler_settings
from .device_events import DeviceEvents
from .devices import device_for
from .efficiency.shortcuts import Shortcuts
from .messages import say
from .overrides import environment, override
from .prepare import Prepared, choose_layout, prepare
from .sharding.layout import ShardedLayout
from .sharding.mesh import gather_once_per_copy
from .step_hooks import StepHooks
from .throughput import Throughput
from .training_args import adopt

_MEMORY_KEYS = ("memory_allocated (GB)", "max_memory_allocated (GB)", "total_memory_available (GB)")
_NEED_WHOLE_MATRICES = re.compile("adafactor|apollo|galore|lamb$|lars$|lomo|muon|shampoo|soap", re.IGNORECASE)


class GaudiTrainerMixin(StepHooks, CheckpointHooks):
    """Adds the Gaudi behaviour to any `Trainer` subclass: `class T(GaudiTrainerMixin, SFTTrainer)`."""

    model: nn.Module
    model_wrapped: nn.Module

    def __init__(self, *positional: Any, **keywords: Any) -> None:
        self.gaudi_config, positional = take_gaudi_config(positional, keywords)
        self._prepared: Prepared | None = None
        self._throughput: Throughput | None = None
        self._shortcuts: Shortcuts | None = None
        self._evaluation_shortcuts: Shortcuts | None = None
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

    @property
    def tokenizer(self) -> Any:
        """The old name of `processing_class`."""
        return self.processing_class

    @tokenizer.setter
    def tokenizer(self, value: Any) -> None:
        self.processing_class = value

    # Set-up

    def create_accelerator_and_postprocess(self) -> None:
        adopt(self.args)
        self.gaudi_config = resolve_gaudi_config(self.gaudi_config, self.args)
        self._device = device_for(self.args)
        if self.gaudi_config is not None:
            self._device.configure(self.gaudi_config)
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
            fp8.attach(self.model)
        self._device.adapt_checkpointing(self.model)
        self._layout.settle(self.model)
        self._layout.check_unchanged(self.model)
        if not self._layout.sharded and self.model_wrapped is self.model and ranks.world_size() > 1:
            # An earlier evaluation marked the model as prepared, and accelerate would then skip DDP.
            vars(self.model).pop("_is_accelerate_prepared", None)
        model, loader = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        narrow = any(parameter.element_size() < 4 for parameter in self._trainable())
        if narrow and not self.is_deepspeed_enabled:  # DeepSpeed keeps fp32 copies of its own
            say(
                "Some trained weights have 16 bits, so small updates round away. For fp32 masters, load the model with "
                "dtype=torch.float32, or use fsdp; either way with bf16=True."
            )
        self._shortcuts = self._new_shortcuts()
        self._shortcuts.prove_for_training()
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
            optimizer = super().create_optimizer(*positional, **keywords)
        kind = type(getattr(optimizer, "optimizer", optimizer))
        if isinstance(self._layout, ShardedLayout) and _NEED_WHOLE_MATRICES.search(
            f"{kind.__module__}.{kind.__name__}"
        ):
            raise ValueError(
                f"{kind.__name__} does not go with fsdp: it works on whole matrices, and each rank holds a piece. "
                "Use an element-wise optimizer such as adamw_torch, or train without fsdp."
            )
        return optimizer

    # Evaluation and logs

    def evaluation_loop(self, dataloader: Any, *positional: Any, **keywords: Any) -> Any:
        self._prepare_model()
        if ranks.world_size() > 1 and self.gather_function == self.accelerator.gather:
            # Seq2SeqTrainer's choice keeps the examples that were repeated to fill the ranks' last batch.
            self.gather_function = self.accelerator.gather_for_metrics
        if self._layout.model_parallel_ranks > 1:
            self.gather_function = partial(gather_once_per_copy, self.accelerator, self._layout.model_parallel_ranks)
        if self.args.use_hpu_graphs_for_inference and not self._layout.sharded:
            # Autocast must be in place before a graph records the forward pass.
            self.accelerator.prepare_model(self.model, device_placement=False, evaluation_mode=True)
        if self._shortcuts is None or self._shortcuts.model is not self.model:
            self._shortcuts = self._new_shortcuts()
        self._shortcuts.begin_loop()
        # Generation has a new shape for every token, whatever its prompt's.
        padding = self._shortcuts.buckets is not None and not getattr(self.args, "predict_with_generate", False)
        with (
            override(self, "_evaluation_shortcuts", self._shortcuts if padding else None),
            self._device.keep_on_host(dataloader) if padding else nullcontext(),
            compiler_settings(self.args),
            self._device.evaluating(self.model, self._layout.sharded),
        ):
            output = super().evaluation_loop(dataloader, *positional, **keywords)
        self._layout.settle(self.model)
        self._events.evaluation.finish()
        return output

    def prediction_step(self, model: nn.Module, inputs: Any, *positional: Any, **keywords: Any) -> Any:
        self._events.evaluation.before_step()
        stock = super().prediction_step

        def predict(batch: Any) -> Any:
            return stock(model, batch, *positional, **keywords)

        if self._evaluation_shortcuts is None:
            output = predict(inputs)
        else:
            output = self._evaluation_shortcuts.prediction(inputs, self.args.eval_batch_size, self.label_names, predict)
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
