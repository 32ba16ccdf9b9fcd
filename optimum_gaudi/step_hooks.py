"""The Trainer methods that make up one training step."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from . import ranks
from .compilation import compiler_settings
from .efficiency.shortcuts import Shortcuts, Step
from .overrides import override
from .sharding.layout import ShardedLayout

if TYPE_CHECKING:
    from transformers import Trainer as _Trainer
else:
    _Trainer = object


class StepHooks(_Trainer):
    def _new_shortcuts(self) -> Shortcuts:
        theirs = [cls for cls in type(self).__mro__ if not cls.__module__.startswith(("transformers.", __package__))]
        methods = ("compute_loss", "training_step", "prediction_step", "_prepare_inputs")
        replaced = [name for name in methods if any(name in vars(cls) for cls in theirs)]
        replaced += [name for name in ("compute_loss", "prediction_step") if name in vars(self)]
        obstacles = {
            f"this trainer has its own {', '.join(replaced)}": replaced,
            "this trainer has a compute_loss_func": self.compute_loss_func,
            "NEFTune's noise depends on a batch's width": self.args.neftune_noise_alpha,
            "context parallelism cuts up each row": self.get_cp_size() * self.get_sp_size() > 1,
            "DataParallel cuts up each batch": self.args.n_gpu > 1,
        }
        obstacle = next((reason for reason, present in obstacles.items() if present), None)
        return Shortcuts(self.model, self._prepare_model().root, self._device, self._layout, obstacle)

    def _run_epoch(self, model: nn.Module, epoch: int, train_dataloader: Any, **keywords: Any) -> None:
        self._filters_nan, step = self.args.logging_nan_inf_filter, self.training_step
        with (
            # Around the outermost `training_step`, so that a subclass's own step runs in FP8 too.
            override(self, "training_step", lambda *a, **k: self._micro_batch(step, *a, **k)),
            # Stock's filter makes the host wait for every loss; `_micro_batch` filters on the device.
            override(self.args, "logging_nan_inf_filter", False),
            compiler_settings(self.args),
            self._device.keep_on_host(train_dataloader),
            ExitStack() as self._while_in_epoch,
        ):
            super()._run_epoch(model=model, epoch=epoch, train_dataloader=train_dataloader, **keywords)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        resumed = super().get_resumed_dataloader(dataloader, num_batches)
        if self.is_in_train:
            self._while_in_epoch.enter_context(self._device.keep_on_host(resumed))
        return resumed

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        batches, num_items = super().get_batch_samples(epoch_iterator, num_batches, device)
        if self._throughput is not None:
            self._throughput.begin_step(batches)
        if self._shortcuts is None or self._shortcuts.obstacle:  # a subclass expects its batches on the device
            batches = [self._device.receive(batch) for batch in batches]
        return batches, num_items

    def _micro_batch(self, step: Any, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """Stock's loop keeps the user's batch, and counts its tokens. Only the model sees the reshaped one."""
        shortcuts = self._shortcuts
        work = Step(inputs) if shortcuts.obstacle else shortcuts.training_step(inputs, self._train_batch_size)
        self._events.note_shapes(work.inputs)
        with ExitStack() as stack:
            if fp8 := self._prepare_model().fp8:
                stack.enter_context(fp8.micro_batch())
            if self.args.compile_from_sec_iteration and self.state.global_step == self._initial_global_step:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if not shortcuts.obstacle:
                stack.enter_context(self._device.training_on(work.inputs))
            stack.enter_context(work.context)
            loss = step(model, shortcuts.on_device(work.inputs), num_items_in_batch)
        if self.accelerator.sync_gradients:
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
            return super().compute_loss(
                model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch
            )
        # Stock multiplies the loss by the ranks, which is wrong for a loss that ignores the item count (classifiers,
        # auxiliary losses). Dividing the count has the same effect where it is used, and none where it is not.
        with override(self.args, "average_tokens_across_devices", False):
            share = num_items_in_batch / replicas
            return super().compute_loss(model, inputs, return_outputs=return_outputs, num_items_in_batch=share)

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        if isinstance(self._layout, ShardedLayout):
            return self._layout.clip_gradients(self.args.max_grad_norm)
        return self._clipper() if self._clipper else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        if grad_norm is None and isinstance(self._layout, ShardedLayout):
            return self._layout.clip_gradients(0)
        return super()._get_grad_norm(model, grad_norm)
