"""Ulysses attention: each rank trades its positions of all heads for all positions of some heads, and back.

In between runs the attention that the model had before, from transformers' registry or the model's own eager one.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import cast

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from ..internals.pretrained import attention_name, temporary_attention
from ..overrides import override
from ..tensors import additive_mask, compute_dtype, round_up
from .group import Group
from .masks import LayerMask, Rows, Rule

_PREFIX = "gaudi_context_"  # before the name of the attention that does the work
_cut_rows: ContextVar[Rows | None] = ContextVar("cut_rows", default=None)
Attended = tuple[torch.Tensor, torch.Tensor | None]  # the output, with positions before heads, and the weights
Attention = Callable[..., Attended]


def attention_names(model: nn.Module) -> set[str]:
    return set(map(attention_name, _configs(model)))


def _configs(model: nn.Module) -> list[PreTrainedConfig]:
    found = (vars(module).get("config") for module in model.modules())
    return [*{id(config): config for config in found if isinstance(config, PreTrainedConfig)}.values()]


@contextmanager
def trading_heads(model: nn.Module) -> Iterator[None]:
    """Spans a forward and backward pass. Calls outside `on_cut_rows` compute what they did before."""
    with ExitStack() as stack:
        for config in _configs(model):
            inner = attention_name(config).removeprefix(_PREFIX)
            if (name := _PREFIX + inner) not in AttentionInterface():
                AttentionInterface.register(name, partial(_attention, inner))
                AttentionMaskInterface.register(name, partial(_mask, inner))
            stack.enter_context(temporary_attention(config, name))
        yield


@contextmanager
def on_cut_rows(rows: Rows) -> Iterator[None]:
    """Spans a call of the decoder that is given this rank's positions only."""
    token = _cut_rows.set(rows)
    try:
        yield
    finally:
        _cut_rows.reset(token)


@torch.compiler.disable
def _mask(inner: str, **settings: object) -> object:
    if (rows := _cut_rows.get()) is None:
        return AttentionMaskInterface()[inner](**settings)
    if not settings.get("allow_is_causal_skip", True):  # the rule may then hold tensors for this rank's positions
        raise ValueError("context_parallel_size needs a mask that is causal, or a window within that.")
    rule, window = cast(Rule, settings["mask_function"]), cast(int | None, settings.get("local_size"))
    return LayerMask(rows, rule, window, rows.dense)


@torch.compiler.disable
def _attention(
    inner: str,
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: LayerMask | torch.Tensor | None = None,
    **options: object,
) -> Attended:
    eager, mask = inner == "eager", attention_mask
    attention = _own_eager(module) if eager else cast(Attention, AttentionInterface()[inner])
    if not isinstance(mask, LayerMask):
        if _cut_rows.get() is not None:
            raise ValueError("context_parallel_size needs each layer's mask to be the registry's.")
        return attention(module, query, key, value, mask, **options)
    group, length, (heads, width) = mask.rows.group, mask.rows.length, query.shape[1:3]
    per_key = heads // key.shape[1]
    # A rank needs whole groups of heads, so keys are repeated until they divide, or until each head has its own.
    repeats = next((n for n in range(1, per_key) if per_key % n == 0 == key.shape[1] * n % group.size), per_key)
    dtype = compute_dtype(value)  # a rotary table in fp32 widens queries and keys, which autocast would undo later
    query = _to_heads(query.to(dtype), group, length)
    key, value = (_to_heads(_repeated(tensor.to(dtype), repeats), group, length) for tensor in (key, value))
    attend = partial(_on_own_heads, attention, module, group, per_key // repeats, options)
    if mask.dense is not None or (mask.is_causal and not eager):
        output = attend(query, key, value, mask.dense)
    else:
        output = _in_tiles(attend, query, key, value, mask, eager, bool(options.get("dropout")))
    return _to_positions(output, group, width, heads), None


def _own_eager(module: nn.Module) -> Attention:
    """Each model's file defines one, and passes it to the registry as the default."""
    files = (inspect.unwrap(kind.forward).__globals__ for kind in type(module).__mro__ if issubclass(kind, nn.Module))
    return next(names["eager_attention_forward"] for names in files if "eager_attention_forward" in names)


def _repeated(heads: torch.Tensor, repeats: int) -> torch.Tensor:
    return heads[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2)


def _filled(tensor: torch.Tensor, dim: int, size: int) -> torch.Tensor:
    """With zeros at the end of that dimension."""
    missing = size - tensor.shape[dim]
    return nn.functional.pad(tensor, (0, 0) * (tensor.ndim - 1 - dim) + (0, missing)) if missing else tensor


def _to_heads(own_positions: torch.Tensor, group: Group, length: int) -> torch.Tensor:
    """From (rows, heads, this rank's positions, size) to (rows, this rank's heads, positions, size)."""
    parts = _filled(own_positions, 1, round_up(own_positions.shape[1], group.size)).unflatten(1, (group.size, -1))
    return group.all_to_all(parts.movedim(1, 0)).movedim(0, 2).flatten(2, 3)[:, :, :length].contiguous()


def _to_positions(own_heads: torch.Tensor, group: Group, width: int, heads: int) -> torch.Tensor:
    """From (rows, positions, this rank's heads, size) to (rows, this rank's positions, heads, size)."""
    parts = _filled(own_heads, 1, width * group.size).unflatten(1, (group.size, width))
    return group.all_to_all(parts.movedim(1, 0)).movedim(0, 2).flatten(2, 3)[:, :, :heads].contiguous()


def _on_own_heads(
    attention: Attention,
    module: nn.Module,
    group: Group,
    per_key: int,
    options: dict[str, object],
    query: torch.Tensor,
    *others: torch.Tensor | None,
) -> torch.Tensor:
    """Attention functions ask the module how its heads are grouped, and some for a sink of each head."""
    with ExitStack() as stack:
        stack.enter_context(override(module, "num_key_value_groups", per_key))
        if isinstance(sinks := options.get("s_aux"), torch.Tensor):
            own = _filled(sinks, 0, query.shape[1] * group.size).chunk(group.size)[group.rank]
            options = options | {"s_aux": own}
            stack.enter_context(override(module, "sinks", own))
        return attention(module, query, *others, **options)[0]


def _in_tiles(
    attend: Callable[..., torch.Tensor],
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: LayerMask,
    eager: bool,
    drops_out: bool,
) -> torch.Tensor:
    """Some queries at a time. Each tile is computed again in the backward pass, so that no mask or score is kept."""

    def tile(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, queries: slice, keys: slice) -> torch.Tensor:
        allowed = mask.allowed(queries, keys)
        part = additive_mask(allowed, query.dtype) if eager else allowed
        return attend(query[:, :, queries], key[:, :, keys], value[:, :, keys], part)

    run = partial(checkpoint, use_reentrant=False, preserve_rng_state=drops_out)
    return torch.cat([run(tile, query, key, value, *spans) for spans in mask.tiles(finite=eager)], 1)
