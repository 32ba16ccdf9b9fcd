"""PyTorch's first FSDP, the one that Intel validates. A rank holds a flat run of each parameter."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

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
from ..internals.fsdp import HYBRID_SHARD_ZERO2, free_gathered, is_gathered, keeping_after_forward, keeping_flat_weights
from ..internals.pretrained import Checkpoint, replace_checkpointing
from ..loading.host_memory import untouched_zeros
from ..messages import warn_rank_zero
from ..structure import adapter_modules, has_adapters, replace_tensors, unique_tensors
from .flat_views import lend_parameters, note_use, route_through_root
from .fsdp import Fsdp
from .mesh import position
from .paths import optional_parts, optional_weights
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
    _root_weights: Sequence[str] = ()  # in its flat tensor
    _root_parts: Sequence[nn.Module] = ()  # optional ones
    _read_outside: Collection[str] = ()

    def allow_reads_of(self, model: nn.Module, layer: nn.Module) -> None:
        self._read_outside = {
            name for name, w in model.named_parameters() if any(w is own for own in layer.parameters())
        }

    def shard(self, model: nn.Module, dtypes: dict[str, torch.dtype]) -> nn.Module:
        device, options, tensors = self.device.torch_device, self.options, unique_tensors(model)
        whole = self.kept_whole(model) | self._unflattenable(model, dtypes) | set(self._read_outside)
        replace_tensors(
            model,
            {
                name: untouched_zeros(tensor.shape, dtypes[name])
                if name in dtypes and name not in whole
                else torch.empty(tensor.shape, dtype=dtypes.get(name, tensor.dtype), device=device)
                for name, tensor in tensors.items()
            },
        )
        layers, grouped = self.root_layers(model, whole), self.weights_by_unit(model)
        for unit, weights in grouped.items():
            note_use(unit, {name: weight for name, weight in weights.items() if name not in whole}, self.used)
        lend_parameters(model)
        self._root_weights = list(grouped[model].keys() - whole)
        self._root_parts = [part for part in optional_parts(model) if set(self.units).isdisjoint(part.modules())]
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
        route_through_root(model, root, layers)
        self._wrappers = FullyShardedDataParallel.fsdp_modules(root)
        self._find_pieces(model, {name: tensors[name].shape for name in dtypes if name not in whole})
        return root

    def entrance(self, module: nn.Module) -> nn.Module:
        return next((wrapper for wrapper in self._wrappers[1:] if wrapper.module is module), module)

    def adapt_checkpointing(self) -> None:
        if any(self.parameters[name].requires_grad for name in self._root_weights):
            _drop_reentrant_checkpoints(self._root_parts)

    def _unflattenable(self, model: nn.Module, dtypes: dict[str, torch.dtype]) -> set[str]:
        """A unit is one flat tensor, of one dtype and with one gradient. What does not fit in it stays whole."""
        adapters, optional, whole = has_adapters(model), optional_weights(model), set[str]()
        # PEFT unfreezes an adapter when it becomes the active one.
        added = {weight for module in adapter_modules(model) for weight in module.parameters(recurse=False)}
        for unit, weights in self.weights_by_unit(model).items():
            kinds = {name: (dtypes[name], adapters and (w.requires_grad or w in added)) for name, w in weights.items()}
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

    @contextmanager
    def keeping_gathered(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for unit in self._wrappers:
                stack.enter_context(keeping_after_forward(unit))
            yield
        self.reshard(model)

    def keeping_frozen(self, unit: nn.Module) -> AbstractContextManager[None]:
        return keeping_flat_weights(next(wrapper for wrapper in self._wrappers if wrapper.module is unit))

    def reshard(self, model: nn.Module) -> None:
        # Only a backward pass, or leaving this context, puts a unit's parameters back.
        for unit in filter(is_gathered, self._wrappers):
            with FullyShardedDataParallel.summon_full_params(unit, recurse=False, writeback=False):
                pass
        for unit in self._wrappers:
            free_gathered(unit)


def _drop_reentrant_checkpoints(parts: Sequence[nn.Module]) -> None:
    """Their backward passes would make FSDP1 reduce and free the root's weights too early."""
    dropped: list[Checkpoint] = []

    def replace(checkpoint: Checkpoint) -> Checkpoint:
        if getattr(checkpoint, "keywords", {}).get("use_reentrant") is False:
            return checkpoint
        dropped.append(checkpoint)
        return lambda function, *inputs, **keywords: function(*inputs, **keywords)

    replace_checkpointing(nn.ModuleList(parts), replace)
    if dropped:
        warn_rank_zero(
            "Under FSDP1 the layers that a batch can skip, such as a vision tower's, cannot have re-entrant "
            "checkpoints, so they keep their activations. FSDP2 checkpoints them too."
        )
