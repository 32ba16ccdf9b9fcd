"""Where a model's weights live: whole on every rank, or in pieces."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .. import ranks
from ..devices import Device
from ..structure import unique_tensors
from .pieces import Piece, local
from .transfer import agree_on_model, send_from_rank_zero, warn_of_private_copies


class Layout:
    """Every rank holds the whole model; stock Trainer wraps it for DDP."""

    sharded = False
    model_parallel_ranks = 1
    row_multiple = 1  # what the rows of this process's batches should divide by

    def __init__(self, args: Any, device: Device) -> None:
        self.args, self.device = args, device
        self.state_keys: list[str] = []  # the unwrapped model's, kept by the layouts that wrap it

    def describe(self) -> str:
        if ranks.world_size() > 1:
            return "none (DDP)"
        return "none (FSDP has nothing to share out on one rank)" if self.args.fsdp else "none"

    def attach(self, accelerator: Any) -> None:
        """Tell accelerate which ranks must get the same batches."""

    def split_layers(self, model: nn.Module) -> None:
        """Decide which layers are cut across ranks. The weights stay where they are."""

    def distribute(self, model: nn.Module, placeholders: bool) -> nn.Module:
        """Put the weights where they belong, and return the module to call."""
        if placeholders:
            for name, dtype in agree_on_model(model).items():
                tensor = model.get_parameter(name)
                if tensor.dtype != dtype:
                    tensor.data = tensor.data.to(dtype)
            self.device.place(model)
            self.load(model, unique_tensors(model))
        return model

    def to_device(self, batch: Any) -> Any:
        return self.device.receive(batch)

    def probing(self, model: nn.Module) -> AbstractContextManager[torch.device]:
        """Gives the device on which to try the model out."""
        return nullcontext(self.device.torch_device)

    def check_unchanged(self, model: nn.Module) -> None:
        """Refuse a model that got other parameters after they had been spread over the ranks."""

    def finish_gradients(self) -> None:
        """Called once per optimizer step, after its last backward pass."""

    def settle(self, model: nn.Module) -> None:
        """Drop weights that an evaluation left gathered."""

    def load(self, model: nn.Module, sources: dict[str, torch.Tensor]) -> None:
        """Give every rank the values of rank 0's `sources`, which is emptied on the way."""
        self.settle(model)
        targets = unique_tensors(model)
        for name, whole in send_from_rank_zero(sources, self.device.torch_device):
            self.write(name, targets[name], whole)
            del whole  # before the next one arrives

    def write(self, name: str, target: torch.Tensor, whole: torch.Tensor) -> None:
        """Set a parameter, or a tensor laid out like it, from its whole value."""
        local(target).copy_(whole)

    def read(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """The whole value of a parameter, or of a tensor laid out like it. All ranks must call it."""
        return tensor.detach()

    def shape(self, name: str, tensor: torch.Tensor) -> torch.Size:
        return tensor.shape


class ShardedLayout(Layout):
    """Each rank holds a piece of each parameter. Parameters with no entry in `pieces` are whole on every rank."""

    sharded = True

    @property
    def plain_rows(self) -> bool:
        """Whether rank i of n holds exactly the i-th of n runs of rows."""
        return False

    def __init__(self, args: Any, device: Device) -> None:
        super().__init__(args, device)
        self.pieces: dict[str, Piece] = {}
        self.parameters: dict[str, torch.Tensor] = {}

    @property
    def trainable(self) -> dict[str, torch.Tensor]:
        return {name: parameter for name, parameter in self.parameters.items() if parameter.requires_grad}

    def distribute(self, model: nn.Module, placeholders: bool) -> nn.Module:
        dtypes, sources = agree_on_model(model), unique_tensors(model)
        self.state_keys = list(model.state_dict())
        warn_of_private_copies(model)
        if self.args.mixed_precision != "no":  # fp32 master weights, made piece by piece as the values arrive
            dtypes |= {name: torch.float32 for name in dtypes if sources[name].requires_grad}
        root = self.shard(model, dtypes)
        self.parameters = _parameters(model)
        for method in filter(partial(hasattr, model), ("save_pretrained", "merge_and_unload")):
            setattr(model, method, partial(_only_with_whole_weights, method, getattr(model, method)))
        self.load(model, sources)
        return root

    def check_unchanged(self, model: nn.Module) -> None:
        now = _parameters(model)
        if changed := [name for name in now | self.parameters if now.get(name) is not self.parameters.get(name)]:
            raise ValueError(
                f"'{changed[0]}' was added, replaced or removed after the model had been sharded, so the ranks would "
                "not train it together. Change the model before the trainer's first train, evaluate or predict."
            )

    def shard(self, model: nn.Module, dtypes: dict[str, torch.dtype]) -> nn.Module:
        """Replace the parameters by unset pieces with these dtypes, and fill in `pieces`."""
        raise NotImplementedError

    def write(self, name: str, target: torch.Tensor, whole: torch.Tensor) -> None:
        if local(target).numel():
            local(target).copy_(self.pieces[name].cut(whole) if name in self.pieces else whole)

    def read(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name not in self.pieces:
            return tensor.detach()
        return self.pieces[name].gather(local(tensor), self.device.torch_device)

    def shape(self, name: str, tensor: torch.Tensor) -> torch.Size:
        return self.pieces[name].shape if name in self.pieces else tensor.shape

    def finish_gradients(self) -> None:
        """Average the gradients that the sharding engine does not see."""
        whole = [parameter for name, parameter in self.trainable.items() if name not in self.pieces]
        for parameter in whole:
            unused = parameter.grad is None  # perhaps on this rank only
            parameter.grad = torch.zeros_like(parameter) if unused else parameter.grad.div_(ranks.world_size())
        sum_over_ranks([parameter.grad for parameter in whole], self.device.torch_device)

    def clip_gradients(self, max_norm: float) -> torch.Tensor:
        """Clip by the whole model's norm and return it, with one sum over ranks and no read by the host."""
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


def _only_with_whole_weights(name: str, method: Any, *positional: Any, **keywords: Any) -> Any:
    if keywords.get("state_dict") is None:
        raise RuntimeError(
            f"{name} cannot work on this model, since each rank holds only a piece of its weights. Call "
            "trainer.save_model(folder) on every rank, and load that folder to merge or upload it."
        )
    return method(*positional, **keywords)


def sum_over_ranks(tensors: list[torch.Tensor], device: torch.device, group: Any = None) -> None:
    """In place, in one collective."""
    if not any(tensor.numel() for tensor in tensors):
        return
    flat = torch.cat([tensor.flatten().float() for tensor in tensors]).to(device)
    dist.all_reduce(flat, group=group)
    for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(total.view(tensor.shape))
