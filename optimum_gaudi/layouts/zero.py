"""DeepSpeed ZeRO. Stock Trainer builds its engine; this brings the weights to it and reads them back."""

import os

import torch
from accelerate import Accelerator
from accelerate.utils import DeepSpeedPlugin
from torch import nn
from torch.optim import Optimizer

from .. import ranks
from ..devices.base import Device
from ..internals import DEEPSPEED_NAMES, check_names, disable_deepspeed_op, is_zero3_parameter, whole_shape
from ..loading.host_memory import releasing_freed_memory
from ..loading.transfer import agree_on_model, warn_of_private_copies
from ..settings import LayoutSettings
from ..structure import find_blocks, unique_tensors
from .base import Layout
from .optimizers import require_elementwise
from .pieces import local


def check_launch() -> None:
    if "LOCAL_RANK" not in os.environ:
        raise RuntimeError(
            "deepspeed is set, but this process was not started by a launcher, so it has no rank. "
            "Start it with: gaudi-spawn --world_size N script.py"
        )


def connect_on_cpu() -> None:
    """accelerate 1.16 connects CPU ranks without telling DeepSpeed, whose ZeRO-3 then sees a job of one rank."""
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    import deepspeed

    # DeepSpeed 0.20 compiles this optional speed-up on first use, and an interrupted build hangs every later run.
    disable_deepspeed_op("deepspeed_shm_comm")
    deepspeed.init_distributed("gloo")


class Zero(Layout):
    storage = "deepspeed"

    def __init__(self, settings: LayoutSettings, device: Device, plugin: DeepSpeedPlugin) -> None:
        super().__init__(settings, device)
        check_names(DEEPSPEED_NAMES)
        self.plugin = plugin

    def describe(self) -> str:
        return f"DeepSpeed ZeRO-{self.plugin.zero_stage} over {ranks.world_size()} ranks"

    @releasing_freed_memory()
    def distribute(self, model: nn.Module, placeholders: bool, accelerator: Accelerator) -> nn.Module:
        self.state_keys = list(model.state_dict())
        if self.plugin.zero_stage == 3:
            self._partition(model)
        elif placeholders:
            self._replicate(model)
        return model

    def _partition(self, model: nn.Module) -> None:
        import deepspeed

        dtypes = agree_on_model(model)
        warn_of_private_copies(model)
        if self.settings.use_zero3_leaf_promotion:
            deepspeed.utils.set_z3_leaf_modules(model, list({type(block) for block in find_blocks(model)}))
        # One parameter at a time: to the device, broadcast from rank 0, partitioned.
        config, first = self.plugin.hf_ds_config, None
        for name, weight in model.named_parameters():
            if is_zero3_parameter(weight):
                continue
            dtype = self._dtype() if weight.is_floating_point() else dtypes[name]
            weight.data = weight.data.to(self.device.torch_device, dtype, copy=True)
            if first is None:
                first = weight
                deepspeed.zero.Init(module=nn.ParameterList([first]), config_dict_or_path=config.config, dtype=dtype)
            else:
                first.convert_to_zero_parameters([weight])  # type: ignore[attr-defined]
        self.device.place(model)
        self.load_from_rank_zero(model, {name: t for name, t in unique_tensors(model).items() if name not in dtypes})

    def _dtype(self) -> torch.dtype:
        config = self.plugin.hf_ds_config
        formats = {"bf16": torch.bfloat16, "fp16": torch.float16}
        return next((dtype for name, dtype in formats.items() if config.is_true(f"{name}.enabled")), torch.float32)

    def check_optimizer(self, optimizer: Optimizer) -> None:
        if self.plugin.zero_stage:
            require_elementwise(optimizer, f"ZeRO-{self.plugin.zero_stage}")

    def after_optimizer(self, parameters: list[nn.Parameter], max_norm: float) -> None:
        """DeepSpeed keeps fp32 copies of its own, so weights of 16 bits need no warning."""

    def load_full(self, name: str, target: torch.Tensor, whole: torch.Tensor) -> None:
        import deepspeed

        with deepspeed.zero.GatheredParameters([target], modifier_rank=0):
            local(target).copy_(whole)

    def gather_full(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        import deepspeed

        with deepspeed.zero.GatheredParameters([tensor]):
            return tensor.detach().clone()

    def full_shape(self, name: str, tensor: torch.Tensor) -> torch.Size:
        return whole_shape(tensor)
