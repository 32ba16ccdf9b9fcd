"""What both versions of FSDP have in common: each rank holds a `Piece` of each parameter.

We shard the model ourselves. accelerate 1.16's FSDP falls back to DDP on CPU ranks, and reads weights on every rank.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.optim import Optimizer

from .. import ranks
from ..devices.base import Device
from ..internals.pretrained import run_in_step
from ..loading.host_memory import releasing_freed_memory
from ..loading.transfer import agree_on_model, warn_of_private_copies
from ..settings import LayoutSettings
from ..settings.fsdp import FsdpOptions
from ..structure import pretrained_model, unique_tensors
from . import quantized
from .appearance import refuse_copies, refuse_whole_weight_methods
from .base import Layout
from .gradients import finish_step
from .lockstep import Lockstep
from .mesh import build_mesh, position
from .optimizers import require_elementwise
from .paths import branches, forks, is_unknown, later_blocks, optional_parts
from .pieces import Piece, local
from .wrapping import find_units

_SAME_UNITS = (
    "FSDP gathers each wrapped module from all ranks at once. In fsdp_config, let transformer_layer_cls_to_wrap name "
    "only the classes that every batch runs, or train without fsdp (DDP). If the path depends on the number of rows, "
    "set dataloader_drop_last=True."
)


class Fsdp(Layout):
    storage = "shards"

    def __init__(self, settings: LayoutSettings, device: Device, options: FsdpOptions) -> None:
        super().__init__(settings, device)
        self.options = options
        self.tp_size *= settings.tensor_parallel_size
        self.mesh = build_mesh(device.torch_device.type, options.hybrid, settings.tensor_parallel_size)
        if self.context is None:
            self.batch_mesh = self.mesh
        self.low_precision = torch.bfloat16 if settings.mixed_precision == "bf16" else None
        self.units: list[nn.Module] = []
        self.parameters: dict[str, torch.Tensor] = {}
        self.pieces: dict[str, Piece] = {}  # a parameter with no entry is whole on every rank
        self.used: set[str] = set()  # the pieces to whose gradient this rank has added in this step
        self._kept = ExitStack()

    @abstractmethod
    def shard(self, model: nn.Module, dtypes: dict[str, torch.dtype]) -> nn.Module:
        """Replace the parameters by unset pieces with these dtypes, fill in `pieces`, and return the root."""

    @abstractmethod
    def keeping_frozen(self, unit: nn.Module) -> AbstractContextManager[None]:
        """Spans passes for which the frozen weights of a unit, or of the root, are gathered once."""

    def keep_frozen(self, parts: list[nn.Module]) -> None:
        self._kept.close()
        for part in parts:
            inside = set(part.modules())
            for unit in [part] if part is self._model else filter(inside.__contains__, self.units):
                self._kept.enter_context(self.keeping_frozen(unit))

    @property
    def trainable(self) -> dict[str, torch.Tensor]:
        return {name: parameter for name, parameter in self.parameters.items() if parameter.requires_grad}

    @staticmethod
    def kept_whole(model: nn.Module) -> set[str]:
        """Parameters that are not sharded."""
        biases = {layer.bias for layer in quantized.packed_layers(model)}
        return {
            name
            for name, weight in model.named_parameters()
            if weight.ndim == 0
            or name.startswith("prompt_encoder.")  # PEFT runs it when saving
            or weight in biases  # bitsandbytes casts them in place
            or weight.element_size() == 1  # mixed precision would cast it
            or not weight.is_floating_point()
        }

    def describe(self) -> str:
        kinds = Counter(type(unit).__name__ for unit in self.units)
        wrapped = ", ".join(f"{number} x {kind}" for kind, number in kinds.items()) or "the model as one unit"
        (shards, _), (copies, _) = position(self.mesh, "dp_shard"), position(self.mesh, "dp_replicate")
        nodes = f" on each of {copies} nodes" if copies > 1 else ""
        return f"FSDP{self.options.version} over {shards} ranks{nodes}, wrapping {wrapped}"

    def attach(self, accelerator: Accelerator) -> None:
        accelerator.state.device_mesh = self.mesh  # type: ignore[assignment]
        super().attach(accelerator)

    def check_ready_made_optimizer(self) -> None:
        raise ValueError(
            "`optimizers` cannot be used with sharding, which replaces the parameters that they hold. "
            "Pass `optimizer_cls_and_kwargs`, or override `create_optimizer`."
        )

    def plan(self, model: nn.Module) -> None:
        quantized.require_shardable(model, self.settings.tensor_parallel_size)
        self._model, self.units, self.pieces = model, find_units(model, self.options), {}
        if (inner := pretrained_model(model)) is not None:
            run_in_step(inner, True)

    @releasing_freed_memory()
    def distribute(self, model: nn.Module, placeholders: bool, accelerator: Accelerator) -> nn.Module:
        # This adds autocast, and keeps accelerate from wrapping the model for DDP later.
        accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
        quantized.carry_as(model, self.low_precision or torch.float32, self.device.torch_device)
        dtypes, sources = agree_on_model(model), unique_tensors(model)
        self.state_keys = list(model.state_dict())
        warn_of_private_copies(model)
        if self.settings.mixed_precision != "no":  # fp32 master weights, made piece by piece as the values arrive
            dtypes |= {name: torch.float32 for name in dtypes if sources[name].requires_grad}
        entries, exits = self._where_paths_may_part(model)
        free = [fork for fork in forks(model) if set(self.units).isdisjoint(fork.modules())]
        root = self.shard(model, dtypes)
        for fork in free:  # FSDP turns it on everywhere
            run_in_step(fork, hasattr(fork, "generate"))
        if entries:
            Lockstep(model, _SAME_UNITS).compare_at(map(self.entrance, entries), exits)
        self.parameters = _parameters(model)
        refuse_whole_weight_methods(model)
        refuse_copies(model, "FSDP")
        if self.low_precision and (generate := getattr(model, "generate", None)):  # it calls the encoder by itself
            vars(model)["generate"] = torch.autocast(self.device.torch_device.type, self.low_precision)(generate)
        self.load_from_rank_zero(model, sources)
        return root

    def _where_paths_may_part(self, model: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
        """Nowhere, for a model of transformers that is wrapped in the default way."""
        units, later = set(self.units), later_blocks(model)

        def gathers(module: nn.Module) -> bool:
            return not units.isdisjoint(module.modules())

        optional = set(filter(gathers, optional_parts(model)))
        exits = [fork for fork in forks(model) if is_unknown(fork) or not optional.isdisjoint(branches(fork))]
        return [part for fork in exits for part in branches(fork) if gathers(part) and part not in later], exits

    def entrance(self, module: nn.Module) -> nn.Module:
        """What the model calls in the place of `module`."""
        return module

    def weights_by_unit(self, model: nn.Module) -> dict[nn.Module, dict[str, nn.Parameter]]:
        unit_of = {weight: unit for unit in (model, *reversed(self.units)) for weight in unit.parameters()}
        grouped: dict[nn.Module, dict[str, nn.Parameter]] = {unit: {} for unit in (model, *self.units)}
        for name, weight in model.named_parameters():
            grouped[unit_of[weight]][name] = weight
        return grouped

    def root_layers(self, model: nn.Module, whole: set[str]) -> list[nn.Module]:
        """The modules, such as the embedding, whose own weights are gathered when the whole model is called."""
        weights = {weight for name, weight in self.weights_by_unit(model)[model].items() if name not in whole}
        return [module for module in list(model.modules())[1:] if weights & set(module.parameters(recurse=False))]

    def wrap(self, root: Callable[[], nn.Module], stock: Callable[[], nn.Module]) -> nn.Module:
        return root()

    def before_optimizer(self, model: nn.Module, wrapped: nn.Module, accelerator: Accelerator) -> None:
        self.reshard(model)
        now = _parameters(model)
        if changed := [name for name in now | self.parameters if now.get(name) is not self.parameters.get(name)]:
            raise ValueError(
                f"'{changed[0]}' was added, replaced or removed after the model had been sharded, so the ranks would "
                "not train it together. Change the model before the trainer's first train, evaluate or predict."
            )

    def build_optimizer(self, model: nn.Module, create: Callable[[], Optimizer]) -> Optimizer:
        self.reshard(model)
        optimizer = super().build_optimizer(model, create)
        if isinstance(inner := getattr(optimizer, "optimizer", optimizer), Optimizer):
            # A callback may have run the model since the backward pass, and what that gathered is stale now.
            inner.register_step_post_hook(lambda *_: self.reshard(model))
        return optimizer

    def check_optimizer(self, optimizer: Optimizer) -> None:
        held = (parameter for group in optimizer.param_groups for parameter in group["params"])
        if not set(self.parameters.values()).issuperset(held):
            raise ValueError(
                f"This {type(optimizer).__name__} holds parameters that are not the sharded model's, so fsdp would "
                "not train them. Build it in `create_optimizer` from `self.model`, or train without fsdp."
            )
        if self.pieces.keys() & self.trainable.keys():  # FSDP1 keeps adapters whole
            require_elementwise(optimizer, f"FSDP{self.options.version}")

    def full_shape(self, name: str, tensor: torch.Tensor) -> torch.Size:
        return self.pieces[name].shape if name in self.pieces else tensor.shape

    def gather_full(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name not in self.pieces:
            return tensor.detach()
        return self.pieces[name].gather(local(tensor), self.device.torch_device)

    def piece(self, name: str) -> Piece | None:
        return self.pieces.get(name) if ranks.world_size() > 1 else None

    def load_full(self, name: str, target: torch.Tensor, whole: torch.Tensor) -> None:
        if local(target).numel():
            local(target).copy_(self.pieces[name].cut(whole) if name in self.pieces else whole)

    def finish_gradients(self) -> None:
        finish_step(self.trainable, self.pieces, self.used, self.device.torch_device)
        self.used.clear()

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
