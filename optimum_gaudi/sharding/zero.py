"""DeepSpeed ZeRO. Stock Trainer builds its engine; this brings the weights to it and reads them back."""

import os
from typing import Any

import torch
from torch import nn

from .. import ranks
from ..structure import find_blocks, unique_tensors, whole_shape
from .layout import Layout
from .transfer import agree_on_model, warn_of_private_copies


def check_launch() -> None:
    if "LOCAL_RANK" not in os.environ:
        raise RuntimeError(
            "deepspeed is set, but this process was not started by a launcher, so it has no rank. "
            "Start it with: gaudi-spawn --world_size N script.py"
        )


def connect_on_cpu() -> None:
    """accelerate connects CPU ranks without telling DeepSpeed, whose ZeRO-3 then sees a job of one rank."""
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    import deepspeed

    # An optional speed-up that is compiled on first use; an interrupted build hangs every later run.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")


class Zero(Layout):
    sharded = True

    def __init__(self, args: Any, device: Any) -> None:
        super().__init__(args, device)
        self.plugin = args.deepspeed_plugin

    def describe(self) -> str:
        return f"DeepSpeed ZeRO-{self.plugin.zero_stage} over {ranks.world_size()} ranks"

    def distribute(self, model: nn.Module, placeholders: bool) -> nn.Module:
        import deepspeed

        self.state_keys = list(model.state_dict())
        if self.plugin.zero_stage < 3:
            return super().distribute(model, placeholders)
        dtypes = agree_on_model(model)
        warn_of_private_copies(model)
        if self.args.use_zero3_leaf_promotion:
            deepspeed.utils.set_z3_leaf_modules(model, list({type(block) for block in find_blocks(model)}))
        # One parameter at a time: to the device, broadcast from rank 0, partitioned.
        config, first = self.plugin.hf_ds_config, None
        for name, weight in model.named_parameters():
            if hasattr(weight, "ds_id"):
                continue
            dtype = self._dtype() if weight.is_floating_point() else dtypes[name]
            weight.data = weight.data.to(self.device.torch_device, dtype, copy=True)
            if first is None:
                first = weight
                deepspeed.zero.Init(module=nn.ParameterList([first]), config_dict_or_path=config.config, dtype=dtype)
            else:
                first.convert_to_zero_parameters([weight])
        self.device.place(model)
        self.load(model, {name: tensor for name, tensor in unique_tensors(model).items() if name not in dtypes})
        return model

    def _dtype(self) -> torch.dtype:
        config = self.plugin.hf_ds_config
        formats = {"bf16": torch.bfloat16, "fp16": torch.float16}
        return next((dtype for name, dtype in formats.items() if config.is_true(f"{name}.enabled")), torch.float32)

    def write(self, name: str, target: torch.Tensor, whole: torch.Tensor) -> None:
        import deepspeed

        with deepspeed.zero.GatheredParameters([target], modifier_rank=0):
            super().write(name, target, whole)

    def read(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        import deepspeed

        with deepspeed.zero.GatheredParameters([tensor]):
            return tensor.detach().clone()

    def shape(self, name: str, tensor: torch.Tensor) -> torch.Size:
        return whole_shape(tensor)
