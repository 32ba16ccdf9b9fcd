"""Every rank holds the whole model, and stock Trainer wraps it for DDP. One process is the same with one rank."""

from collections.abc import Callable

import torch
from accelerate import Accelerator
from torch import nn

from .. import ranks
from ..devices.base import OptimizerChoice
from ..internals import forget_accelerate
from .base import Layout
from .pieces import local


class Ddp(Layout):
    storage = "whole"
    no_replay_reason = None
    _fused_clip: Callable[[], torch.Tensor] | None = None

    def describe(self) -> str:
        if ranks.world_size() > 1:
            return "none (DDP)"
        return "none (FSDP has nothing to share out on one rank)" if self.settings.fsdp else "none"

    def place(self, model: nn.Module) -> None:
        self.device.place(model)

    def distribute(self, model: nn.Module, placeholders: bool, accelerator: Accelerator) -> nn.Module:
        if placeholders:
            self._replicate(model)
        return model

    def before_optimizer(self, model: nn.Module, wrapped: nn.Module) -> None:
        if wrapped is model and ranks.world_size() > 1:
            forget_accelerate(model)  # accelerate 1.16 skips DDP for a model that an earlier evaluation prepared

    def adamw(self, stock: OptimizerChoice, parameters: list[nn.Parameter]) -> OptimizerChoice:
        return self.device.adamw(stock, parameters, whole=True)

    def after_optimizer(self, parameters: list[nn.Parameter], max_norm: float) -> None:
        super().after_optimizer(parameters, max_norm)
        self._fused_clip = self.device.clipper(parameters, max_norm)

    def clip_gradients(self, max_norm: float, stock: Callable[[], torch.Tensor]) -> torch.Tensor:
        return self._fused_clip() if self._fused_clip and max_norm > 0 else stock()

    def before_evaluation(self, model: nn.Module, accelerator: Accelerator) -> None:
        if self.device.settings.use_hpu_graphs_for_inference:  # autocast must be on before a graph is recorded
            accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)

    def gather_full(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()

    def load_full(self, name: str, target: torch.Tensor, whole: torch.Tensor) -> None:
        local(target).copy_(whole)
