"""Every rank holds the whole model, and stock Trainer wraps it for DDP. One process is the same with one rank."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, nullcontext

import torch
from accelerate import Accelerator
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .. import ranks
from ..devices.base import Device
from ..fp8.frozen import hiding_frozen_matrices
from ..internals.distributed import forget_accelerate, hiding_from_ddp, ignored_by_ddp
from ..settings import LayoutSettings
from ..structure import unique_tensors
from .base import Layout
from .gradients import finish_step
from .optimizers import require_step_after_backward
from .paths import optional_weights
from .pieces import local


class Ddp(Layout):
    storage = "whole"
    shards_weights = meets_each_pass = False
    no_replay_reason = None
    _fused_clip: Callable[[], torch.Tensor] | None = None
    _weights: Mapping[str, nn.Parameter] = {}  # empty unless there are several ranks
    _in_ddp: Collection[str] = ()  # we average the gradients of the others
    _ddp_reduces = False  # whether this step has gone through DDP's forward, which a subclass may bypass

    def __init__(self, settings: LayoutSettings, device: Device) -> None:
        super().__init__(settings, device)
        self._until_wrapped = ExitStack()

    def describe(self) -> str:
        if ranks.world_size() > 1:
            return "none (DDP)"
        return "none (FSDP has nothing to share out on one rank)" if self.settings.fsdp else "none"

    def place(self, model: nn.Module) -> None:
        with hiding_frozen_matrices(model) if self.settings.fp8_frozen_weights else nullcontext():
            self.device.place(model)

    def distribute(self, model: nn.Module, placeholders: bool, accelerator: Accelerator) -> nn.Module:
        if placeholders:
            self._replicate(model)
        return model

    def before_optimizer(self, model: nn.Module, wrapped: nn.Module, accelerator: Accelerator) -> None:
        if wrapped is not model or ranks.world_size() == 1:
            return
        self._until_wrapped.close()  # in case the last run failed before its first step
        forget_accelerate(model)  # accelerate 1.16 skips DDP for a model that an earlier evaluation prepared
        self._weights = {name: w for name, w in model.named_parameters() if name not in ignored_by_ddp(model)}
        optional = {name: w for name, w in optional_weights(model, wary=True).items() if name in self._weights}
        trained = {name for name, weight in self._weights.items() if weight.requires_grad}
        # Unless DDP searches for unused weights, and some are sure to be used, it would wait for the optional ones.
        if getattr(accelerator.ddp_handler, "find_unused_parameters", False) and trained - optional.keys():
            optional = {}
        self._in_ddp = trained - optional.keys()
        if not (hidden := {weight for weight in optional.values() if weight.requires_grad}):
            return
        names = [name for name, weight in model.named_parameters(remove_duplicate=False) if weight in hidden]
        self._until_wrapped.enter_context(hiding_from_ddp(model, names))
        if self._in_ddp:
            self.load_from_rank_zero(model, {name: w for name, w in optional.items() if w in hidden})
        else:  # DDP refuses a model in which it has nothing to train
            self.load_from_rank_zero(model, unique_tensors(model))
            accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)

    def check_optimizer(self, optimizer: Optimizer) -> None:
        if hasattr(optimizer, "fused_backward"):
            require_step_after_backward("lomo")

    def after_optimizer(self, wrapped: nn.Module, parameters: list[nn.Parameter], max_norm: float) -> None:
        super().after_optimizer(wrapped, parameters, max_norm)
        self._until_wrapped.close()
        self._fused_clip = self.device.clipper(parameters, max_norm)
        if isinstance(wrapped, DistributedDataParallel):
            wrapped.register_forward_pre_hook(self._note_forward)
        elif self._in_ddp:  # accelerate averages in another way on this device
            self._weights = {}

    def _note_forward(self, wrapped: DistributedDataParallel, inputs: object) -> None:
        self._ddp_reduces |= wrapped.require_backward_grad_sync and torch.is_grad_enabled()

    def finish_gradients(self) -> None:
        left = {
            name: weight
            for name, weight in self._weights.items()
            if weight.requires_grad and not (self._ddp_reduces and name in self._in_ddp)
        }
        self._ddp_reduces = False
        if left:
            finish_step(left, (), (), self.device.torch_device)

    def clip_gradients(self, max_norm: float, stock: Callable[[], torch.Tensor]) -> torch.Tensor:
        return self._fused_clip() if self._fused_clip and max_norm > 0 else stock()

    def before_evaluation(self, model: nn.Module, accelerator: Accelerator) -> None:
        if self.device.settings.use_hpu_graphs_for_inference:  # autocast must be on before a graph is recorded
            accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)

    def gather_full(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()

    def load_full(self, name: str, target: torch.Tensor, whole: torch.Tensor) -> None:
        local(target).copy_(whole)
