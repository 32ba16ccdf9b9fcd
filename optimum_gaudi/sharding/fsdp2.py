"""PyTorch's FSDP2 (`fully_shard`), on any device that has a process group."""

from collections import Counter
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)

from .. import ranks
from ..devices import Device
from ..structure import first_names, named_tensors, pretrained_model, replace_tensors, restore_ties, unique_tensors
from .layout import ShardedLayout
from .options import FsdpOptions
from .pieces import Piece, chunk_span


class Fsdp2(ShardedLayout):
    def __init__(self, args: Any, device: Device, options: FsdpOptions) -> None:
        super().__init__(args, device)
        self.options = options
        self.plain_rows = True
        self.units: list[nn.Module] = []
        self.mesh = init_device_mesh(device.torch_device.type, (ranks.world_size(),), mesh_dim_names=("dp_shard",))

    def describe(self) -> str:
        kinds = Counter(type(unit).__name__.removeprefix("FSDP") for unit in self.units)
        wrapped = ", ".join(f"{number} x {kind}" for kind, number in kinds.items()) or "the model as one unit"
        return f"FSDP2 over {ranks.world_size()} ranks, wrapping {wrapped}; weights sent from rank 0"

    def shard(self, model: nn.Module, dtypes: dict[str, torch.dtype]) -> nn.Module:
        device, tensors = self.device.torch_device, unique_tensors(model)
        whole = kept_whole(model)
        replace_tensors(
            model,
            {
                name: torch.empty(tensor.shape, dtype=dtypes.get(name, tensor.dtype), device="meta")
                for name, tensor in tensors.items()
            },
        )
        self.units = self.options.units(model)
        parameters = dict(model.named_parameters())
        self.pieces = {name: self.piece(parameter) for name, parameter in parameters.items() if name not in whole}
        settings = {
            "mesh": self.mesh,
            "mp_policy": self._precision(),
            "offload_policy": CPUOffloadPolicy(device.type != "cpu") if self.options.cpu_offload else OffloadPolicy(),
            "ignored_params": {parameters[name] for name in whole},
        }
        for unit in self.units:
            fully_shard(unit, reshard_after_forward=self.options.reshard_after_forward, **settings)
        # The root's weights (embeddings, head) are needed again as soon as backward starts.
        fully_shard(model, reshard_after_forward=False, **settings)
        for unit in (*self.units, model):
            unit.set_force_sum_reduction_for_comms(True)  # hccl has no AVG
        self._allocate(model)
        if hasattr(model, "generate"):
            register_fsdp_forward_method(model, "generate")
        if (inner := pretrained_model(model)) is not None:
            inner._is_fsdp_managed_module = True  # makes `generate` keep the ranks in step
        return model

    def piece(self, parameter: torch.Tensor) -> Piece:
        return Piece(parameter.shape, chunk_span(len(parameter), ranks.world_size(), ranks.rank()))

    def _precision(self) -> MixedPrecisionPolicy:
        dtype = low_precision(self.args)
        # Inputs are left to autocast, so that rotary tables and masks keep their precision.
        return MixedPrecisionPolicy(dtype, torch.float32 if dtype else None, cast_forward_inputs=False)

    def _allocate(self, model: nn.Module) -> None:
        device = self.device.torch_device
        unsharded = {name: tensor for name, tensor in unique_tensors(model).items() if name not in self.pieces}
        ties = first_names(named_tensors(model))
        model.to_empty(device="cpu" if self.options.cpu_offload else device)
        restore_ties(model, ties)
        replace_tensors(model, {name: torch.empty_like(tensor, device=device) for name, tensor in unsharded.items()})

    def settle(self, model: nn.Module) -> None:
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


def low_precision(args: Any) -> torch.dtype | None:
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(args.mixed_precision)


def kept_whole(model: nn.Module) -> set[str]:
    """Parameters that are not sharded: scalars, and PEFT's prompt encoders, which it runs when saving."""
    return {name for name, weight in model.named_parameters() if weight.ndim == 0 or name.startswith("prompt_encoder.")}
