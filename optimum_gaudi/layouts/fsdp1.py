"""PyTorch's first FSDP, the one that Intel validates. A rank holds a flat run of each parameter."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import torch
from torch import nn
from torch.distributed.fsdp import (
    BackwardPrefetch,
    CPUOffload,
    FullyShardedDataParallel,
    MixedPrecision,
    ShardingStrategy,
)
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.optim import Optimizer

from .. import ranks
from ..internals import HYBRID_SHARD_ZERO2, free_gathered, intercept_calls, is_gathered
from ..loading.host_memory import untouched_zeros
from ..structure import has_adapters, replace_tensors, unique_tensors
from .flat_views import FlatViews
from .fsdp import Fsdp
from .mesh import position
from .paths import optional_weights
from .pieces import Piece

_STRATEGIES = {
    (False, True): ShardingStrategy.FULL_SHARD,
    (False, False): ShardingStrategy.SHARD_GRAD_OP,
    (True, True): ShardingStrategy.HYBRID_SHARD,
    (True, False): HYBRID_SHARD_ZERO2,
}


@dataclass(frozen=True)
class FlatPiece(Piece):
    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.reshape(-1)[self.span]

    def paste(self, whole: torch.Tensor, values: torch.Tensor) -> None:
        whole.view(-1)[self.span] = values


class Fsdp1(Fsdp):
    _wrappers: Sequence[FullyShardedDataParallel] = ()

    def shard(self, model: nn.Module, dtypes: dict[str, torch.dtype]) -> nn.Module:
        device, options, tensors = self.device.torch_device, self.options, unique_tensors(model)
        whole = self.kept_whole(model) | self._unflattenable(model, dtypes)
        replace_tensors(
            model,
            {
                name: untouched_zeros(tensor.shape, dtypes[name])
                if name in dtypes and name not in whole
                else torch.empty(tensor.shape, dtype=dtypes.get(name, tensor.dtype), device=device)
                for name, tensor in tensors.items()
            },
        )
        self._watch_views(model, whole)
        layers = self.root_layers(model, whole)
        hybrid, low, units = position(self.mesh, "dp_replicate")[0] > 1, self.low_precision, set(self.units)
        root = FullyShardedDataParallel(
            model,
            process_group=(self.mesh.get_group("dp_shard"), self.mesh.get_group("dp_replicate")) if hybrid else None,
            sharding_strategy=_STRATEGIES[hybrid, options.reshard_after_forward],
            auto_wrap_policy=CustomPolicy(lambda module: module in units),
            mixed_precision=MixedPrecision(low, torch.float32, cast_root_forward_inputs=False) if low else None,
            cpu_offload=CPUOffload(options.cpu_offload and device.type != "cpu"),
            backward_prefetch=getattr(BackwardPrefetch, options.backward_prefetch, None),
            forward_prefetch=options.forward_prefetch,
            limit_all_gathers=options.limit_all_gathers,
            ignored_states=[model.get_parameter(name) for name in whole] or None,
            device_id=device,
            use_orig_params=True,
        )
        # Inside `no_sync` every rank would keep whole gradients. Offloaded ones need it: outside it, FSDP1 overwrites
        # them instead of accumulating.
        if not root.cpu_offload.offload_params:
            vars(root)["no_sync"] = nullcontext
        if generate := getattr(model, "generate", None):
            model.generate = partial(_with_root_weights, root, generate)  # type: ignore[assignment]
        intercept_calls(model, partial(_through_root, root))
        for layer in layers:
            layer.register_forward_pre_hook(partial(_refuse_outside_root, root), prepend=True)
        self._wrappers = FullyShardedDataParallel.fsdp_modules(root)
        self._find_pieces(model, {name: tensors[name].shape for name in dtypes if name not in whole})
        return root

    def entrance(self, module: nn.Module) -> nn.Module:
        return next((wrapper for wrapper in self._wrappers[1:] if wrapper.module is module), module)

    def _watch_views(self, model: nn.Module, whole: set[str]) -> None:
        for unit, weights in self.weights_by_unit(model).items():
            flat = {name: weight for name, weight in weights.items() if name not in whole}
            FlatViews(unit, flat, self.used)
            for name, weight in flat.items():
                if weight.requires_grad:
                    weight.register_hook(partial(_refuse_gradient_of_piece, name))

    def _unflattenable(self, model: nn.Module, dtypes: dict[str, torch.dtype]) -> set[str]:
        """A unit is one flat tensor, of one dtype and with one gradient. What does not fit in it stays whole."""
        adapters, optional, whole = has_adapters(model), optional_weights(model), set[str]()
        for unit, weights in self.weights_by_unit(model).items():
            kinds = {name: (dtypes[name], adapters and weight.requires_grad) for name, weight in weights.items()}
            sizes = Counter[tuple[torch.dtype, bool]]()
            for name, weight in weights.items():
                # A flat tensor of towers alone would get no gradient on a rank that has only text.
                sizes[kinds[name]] += 0 if unit is model and name in optional else weight.numel()
            whole |= {name for name in weights if kinds[name] != sizes.most_common(1)[0][0]}
        return whole

    def _find_pieces(self, model: nn.Module, shapes: dict[str, torch.Size]) -> None:
        """A parameter's runs follow each other in rank order, so their lengths give their places."""
        tensors, (_, index) = unique_tensors(model), position(self.mesh, "dp_shard")
        lengths = ranks.all_gather_json("shard sizes", [tensors[name].numel() for name in shapes])
        earlier, owner = lengths[ranks.rank() - index : ranks.rank()], position(self.mesh, "dp_replicate")[1] == 0
        for column, (name, shape) in enumerate(shapes.items()):
            start = sum(row[column] for row in earlier)
            self.pieces[name] = FlatPiece(shape, slice(start, start + tensors[name].numel()), owner)

    def build_optimizer(self, model: nn.Module, create: Callable[[], Optimizer]) -> Optimizer:
        optimizer = super().build_optimizer(model, create)
        for name, piece in self.pieces.items():  # state that a constructor made from the shapes that it saw
            state = getattr(optimizer, "state", {}).get(self.parameters[name], {})
            whole = {key: v for key, v in state.items() if isinstance(v, torch.Tensor) and v.shape == piece.shape}
            state.update({key: piece.cut(value).clone() for key, value in whole.items()})
        return optimizer

    @torch.no_grad()
    def check_retries(self) -> None:
        raise ValueError(
            "auto_find_batch_size=True cannot be used with FSDP1, which cannot go on after a pass that failed. "
            'Use FSDP2, with fsdp_config={"version": 2}, or set the batch size yourself.'
        )

    def reshard(self, model: nn.Module) -> None:
        # Only a backward pass, or leaving this context, puts a unit's parameters back.
        for unit in filter(is_gathered, self._wrappers):
            with FullyShardedDataParallel.summon_full_params(unit, recurse=False, writeback=False):
                pass
        for unit in self._wrappers:
            free_gathered(unit)


def _is_idle(root: FullyShardedDataParallel) -> bool:
    return root.training_state.name == "IDLE"


def _through_root(
    root: FullyShardedDataParallel, call: Callable[..., object], /, *positional: object, **keywords: object
) -> object:
    """Scripts call `trainer.model`, and only its wrapper gathers the weights."""
    return (root if _is_idle(root) else call)(*positional, **keywords)


def _refuse_outside_root(root: FullyShardedDataParallel, layer: nn.Module, inputs: object) -> None:
    if _is_idle(root) and all(isinstance(weight, nn.Parameter) for weight in layer.parameters(recurse=False)):
        raise ValueError(
            f"This {type(layer).__name__} was called outside the model's forward, where FSDP1 holds only a flat "
            'piece of its weights. Call the whole model, or use FSDP2: fsdp_config={"version": 2}.'
        )


def _refuse_gradient_of_piece(name: str, gradient: torch.Tensor) -> NoReturn:
    raise ValueError(
        f"The loss reads '{name}' outside the forward of its block, where FSDP1 holds only a flat piece of it. "
        "Compute that term inside the block, use weight_decay for a penalty, or train without fsdp (DDP)."
    )


def _with_root_weights(
    root: nn.Module, method: Callable[..., object], *positional: object, **keywords: object
) -> object:
    with FullyShardedDataParallel.summon_full_params(root, recurse=False, writeback=False):
        return method(*positional, **keywords)
