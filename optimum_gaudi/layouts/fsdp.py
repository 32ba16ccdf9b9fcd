"""What both versions of FSDP have in common: each rank holds a `Piece` of each parameter.

We shard the model ourselves. accelerate 1.16's FSDP falls back to DDP on CPU ranks, and reads weights on every rank.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from accelerate import Accelerator, ParallelismConfig
from torch import nn
from torch.optim import Optimizer

from .. import ranks
from ..devices.base import Device
from ..internals import synchronize_generation
from ..loading.host_memory import releasing_freed_memory
from ..loading.transfer import agree_on_model, warn_of_private_copies
from ..settings import LayoutSettings
from ..settings.fsdp import FsdpOptions
from ..structure import pretrained_model, unique_tensors
from .base import Gather, Layout
from .mesh import build_mesh, gather_once_per_copy, position
from .optimizers import require_elementwise
from .pieces import Piece, local
from .wrapping import find_units


class Fsdp(Layout):
    storage = "shards"

    def __init__(self, settings: LayoutSettings, device: Device, options: FsdpOptions) -> None:
        super().__init__(settings, device)
        self.options, self.tp_size = options, settings.tensor_parallel_size
        self.mesh = build_mesh(device.torch_device.type, options.hybrid, self.tp_size)
        self.low_precision = torch.bfloat16 if settings.mixed_precision == "bf16" else None
        self.units: list[nn.Module] = []
        self.parameters: dict[str, torch.Tensor] = {}
        self.pieces: dict[str, Piece] = {}  # a parameter with no entry is whole on every rank

    @abstractmethod
    def shard(self, model: nn.Module, dtypes: dict[str, torch.dtype]) -> nn.Module:
        """Replace the parameters by unset pieces with these dtypes, fill in `pieces`, and return the root."""

    @property
    def trainable(self) -> dict[str, torch.Tensor]:
        return {name: parameter for name, parameter in self.parameters.items() if parameter.requires_grad}

    @staticmethod
    def kept_whole(model: nn.Module) -> set[str]:
        """Parameters that are not sharded: scalars, and PEFT's prompt encoders, which it runs when saving."""
        return {name for name, w in model.named_parameters() if w.ndim == 0 or name.startswith("prompt_encoder.")}

    def describe(self) -> str:
        kinds = Counter(type(unit).__name__.removeprefix("FSDP") for unit in self.units)
        wrapped = ", ".join(f"{number} x {kind}" for kind, number in kinds.items()) or "the model as one unit"
        (shards, _), (copies, _) = position(self.mesh, "dp_shard"), position(self.mesh, "dp_replicate")
        nodes = f" on each of {copies} nodes" if copies > 1 else ""
        return f"FSDP{self.options.version} over {shards} ranks{nodes}, wrapping {wrapped}"

    def attach(self, accelerator: Accelerator) -> None:
        accelerator.state.device_mesh = self.mesh  # type: ignore[assignment]
        if (size := self.settings.context_parallel_size) > 1:  # weights are still sharded over all the ranks
            config = ParallelismConfig(dp_shard_size=self.mesh.size() // size, cp_size=size)
            accelerator.state.parallelism_config = config
            accelerator.state.device_mesh = config.get_device_mesh(self.device.torch_device.type)

    def check_ready_made_optimizer(self) -> None:
        raise ValueError(
            "`optimizers` cannot be used with sharding, which replaces the parameters that they hold. "
            "Pass `optimizer_cls_and_kwargs`, or override `create_optimizer`."
        )

    def plan(self, model: nn.Module) -> None:
        self.units, self.pieces = find_units(model, self.options), {}
        if (inner := pretrained_model(model)) is not None:
            synchronize_generation(inner)

    @releasing_freed_memory()
    def distribute(self, model: nn.Module, placeholders: bool, accelerator: Accelerator) -> nn.Module:
        # This adds autocast, and keeps accelerate from wrapping the model for DDP later.
        accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
        dtypes, sources = agree_on_model(model), unique_tensors(model)
        self.state_keys = list(model.state_dict())
        warn_of_private_copies(model)
        if self.settings.mixed_precision != "no":  # fp32 master weights, made piece by piece as the values arrive
            dtypes |= {name: torch.float32 for name in dtypes if sources[name].requires_grad}
        root = self.shard(model, dtypes)
        self.parameters = _parameters(model)
        for method in filter(partial(hasattr, model), ("save_pretrained", "merge_and_unload")):
            setattr(model, method, partial(_only_with_whole_weights, method, getattr(model, method)))
        self.load_from_rank_zero(model, sources)
        return root

    def wrap(self, root: Callable[[], nn.Module], stock: Callable[[], nn.Module]) -> nn.Module:
        return root()

    def before_optimizer(self, model: nn.Module, wrapped: nn.Module) -> None:
        self.reshard(model)
        now = _parameters(model)
        if changed := [name for name in now | self.parameters if now.get(name) is not self.parameters.get(name)]:
            raise ValueError(
                f"'{changed[0]}' was added, replaced or removed after the model had been sharded, so the ranks would "
                "not train it together. Change the model before the trainer's first train, evaluate or predict."
            )

    def check_optimizer(self, optimizer: Optimizer) -> None:
        held = (parameter for group in optimizer.param_groups for parameter in group["params"])
        if not set(self.parameters.values()).issuperset(held):
            raise ValueError(
                f"This {type(optimizer).__name__} holds parameters that are not the sharded model's, so fsdp would "
                "not train them. Build it in `create_optimizer` from `self.model`, or train without fsdp."
            )
        require_elementwise(optimizer, f"FSDP{self.options.version}")

    def gather_metrics(self, accelerator: Accelerator, stock: Gather) -> Gather:
        return partial(gather_once_per_copy, accelerator, self.tp_size) if self.tp_size > 1 else stock

    def full_shape(self, name: str, tensor: torch.Tensor) -> torch.Size:
        return self.pieces[name].shape if name in self.pieces else tensor.shape

    def gather_full(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name not in self.pieces:
            return tensor.detach()
        return self.pieces[name].gather(local(tensor), self.device.torch_device)

    def load_full(self, name: str, target: torch.Tensor, whole: torch.Tensor) -> None:
        if local(target).numel():
            local(target).copy_(self.pieces[name].cut(whole) if name in self.pieces else whole)

    def finish_gradients(self) -> None:
        """Average the gradients that the sharding engine does not see."""
        whole = [parameter for name, parameter in self.trainable.items() if name not in self.pieces]
        for parameter in whole:
            if parameter.grad is None:  # unused, but perhaps on this rank only
                parameter.grad = torch.zeros_like(parameter)
        sum_over_ranks([p.grad.div_(ranks.world_size()) for p in whole if p.grad is not None], self.device.torch_device)

    def clip_gradients(self, max_norm: float, stock: Callable[[], torch.Tensor]) -> torch.Tensor:
        """With one sum over ranks and no read by the host. Stock would take this rank's pieces for the model."""
        gradients = {name: local(p.grad) for name, p in self.trainable.items() if p.grad is not None}
        counted = [
            gradient
            for name, gradient in gradients.items()
            if gradient.numel() and (self.pieces[name].owner if name in self.pieces else ranks.rank() == 0)
        ]
        device = self.device.torch_device
        norms = [torch.linalg.vector_norm(gradient, dtype=torch.float32).to(device) for gradient in counted]
        norm = torch.stack([torch.zeros((), device=device), *norms]).square().sum()
        dist.all_reduce(norm)
        norm = norm.sqrt()
        if max_norm > 0:
            factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
            for gradient in gradients.values():
                gradient.mul_(factor.to(gradient.device))
        return norm


def _parameters(model: nn.Module) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor in unique_tensors(model).items() if isinstance(tensor, nn.Parameter)}


def _only_with_whole_weights(
    name: str, method: Callable[..., object], *positional: object, **keywords: object
) -> object:
    if keywords.get("state_dict") is None:
        raise RuntimeError(
            f"{name} cannot work on this model, since each rank holds only a piece of its weights. Call "
            "trainer.save_model(folder) on every rank, and load that folder to merge or upload it."
        )
    return method(*positional, **keywords)


def sum_over_ranks(tensors: list[torch.Tensor], device: torch.device, group: dist.ProcessGroup | None = None) -> None:
    """In place, in one collective."""
    if not any(tensor.numel() for tensor in tensors):
        return
    flat = torch.cat([tensor.flatten().float() for tensor in tensors]).to(device)
    dist.all_reduce(flat, group=group)
    for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(total.view(tensor.shape))
