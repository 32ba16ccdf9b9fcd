"""What both versions of FSDP have in common."""

from collections import Counter
from typing import Any

import torch
from accelerate import ParallelismConfig
from torch import nn

from ..devices import Device
from ..structure import pretrained_model
from .layout import ShardedLayout
from .mesh import build_mesh, position
from .options import FsdpOptions


class FsdpLayout(ShardedLayout):
    def __init__(self, args: Any, device: Device, options: FsdpOptions) -> None:
        super().__init__(args, device)
        self.options = options
        self.units: list[nn.Module] = []
        self.model_parallel_ranks = args.tensor_parallel_size
        self.mesh = build_mesh(device.torch_device.type, options.hybrid, args.tensor_parallel_size)
        self.low_precision = torch.bfloat16 if args.mixed_precision == "bf16" else None

    def describe(self) -> str:
        kinds = Counter(type(unit).__name__.removeprefix("FSDP") for unit in self.units)
        wrapped = ", ".join(f"{number} x {kind}" for kind, number in kinds.items()) or "the model as one unit"
        (shards, _), (copies, _) = position(self.mesh, "dp_shard"), position(self.mesh, "dp_replicate")
        nodes = f" on each of {copies} nodes" if copies > 1 else ""
        return f"FSDP{self.options.version} over {shards} ranks{nodes}, wrapping {wrapped}"

    def attach(self, accelerator: Any) -> None:
        accelerator.state.device_mesh = self.mesh
        if (size := self.args.context_parallel_size) > 1:  # weights are still sharded over all the ranks
            config = ParallelismConfig(dp_shard_size=self.mesh.size() // size, cp_size=size)
            accelerator.state.parallelism_config = config
            accelerator.state.device_mesh = config.get_device_mesh(self.device.torch_device.type)

    def split_layers(self, model: nn.Module) -> None:
        self.units, self.pieces = self.options.units(model), {}
        if (inner := pretrained_model(model)) is not None:
            inner._is_fsdp_managed_module = True  # makes `generate` keep the ranks in step

    @staticmethod
    def kept_whole(model: nn.Module) -> set[str]:
        """Parameters that are not sharded: scalars, and PEFT's prompt encoders, which it runs when saving."""
        return {name for name, w in model.named_parameters() if w.ndim == 0 or name.startswith("prompt_encoder.")}
