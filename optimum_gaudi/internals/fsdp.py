"""The state of FSDP1 and FSDP2."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, ShardingStrategy

from ..overrides import override

FSDP1_CHILD = "_fsdp_wrapped_module"
HYBRID_SHARD_ZERO2 = ShardingStrategy._HYBRID_SHARD_ZERO2


def is_fsdp1_parameter(weight: torch.Tensor) -> bool:
    return hasattr(weight, "_fsdp_flattened")


def is_gathered(unit: FullyShardedDataParallel) -> bool:
    return unit._handle is not None and not unit._handle.is_sharded(unit._handle.flat_param)


def free_gathered(unit: FullyShardedDataParallel) -> None:
    """After a pass with no backward, FSDP1 keeps some units' whole weights, and uses them even if the pieces change."""
    has_run = unit._is_root is not None
    if has_run and unit._handle is not None and unit._handle.uses_sharded_strategy and not unit._handle.needs_unshard():
        unit._handle.reshard(True)


def keeping_after_forward(unit: FullyShardedDataParallel) -> AbstractContextManager[None]:
    """FSDP1 has no setter for this."""
    kept = {
        ShardingStrategy.FULL_SHARD: ShardingStrategy.SHARD_GRAD_OP,
        ShardingStrategy.HYBRID_SHARD: HYBRID_SHARD_ZERO2,
    }
    if unit._handle is None or unit.sharding_strategy not in kept:
        return nullcontext()
    strategy = type(unit._handle._sharding_strategy)[kept[unit.sharding_strategy].name]
    return override(unit._handle, "_sharding_strategy", strategy)


@contextmanager
def keeping_flat_weights(unit: FullyShardedDataParallel) -> Iterator[None]:
    """If they are all frozen. FSDP1 does not gather again what it finds still allocated."""
    if (handle := unit._handle) is None or handle.flat_param.requires_grad:
        yield
        return
    free = handle._free_unsharded_flat_param

    def free_only_if_summoned() -> None:
        if handle._training_state.name == "SUMMON_FULL_PARAMS":
            free()

    try:
        with override(handle, "_free_unsharded_flat_param", free_only_if_summoned):
            yield
    finally:
        if not is_gathered(unit):
            free_gathered(unit)


def abandon_pass(unit: FSDPModule) -> None:
    """Forget a pass that an error cut short. torch 2.13 has `reset_iter_state`, but it keeps whole gradients."""
    state = unit._get_fsdp_state()
    state._training_state = idle = type(state._training_state).IDLE
    state._state_ctx.iter_forward_root, state._state_ctx.post_backward_final_callback_queued = None, False
    if (group := state._fsdp_param_group) is not None:
        group._training_state, group._all_gather_result, group._partial_reduce_output = idle, None, None
        group._post_forward_indices.clear()
        for parameter in group.fsdp_params:
            parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None


@contextmanager
def keeping_weights(unit: FSDPModule, chosen: Callable[[torch.Tensor], bool]) -> Iterator[None]:
    """FSDP2 gathers the `chosen` ones once, and from then on only the others. Between passes it shows pieces of all."""
    group = unit._get_fsdp_state()._fsdp_param_group
    held = [parameter for parameter in group.fsdp_params if chosen(parameter.sharded_param)] if group else []
    if group is None or not held:
        yield
        return
    others, filled = [parameter for parameter in group.fsdp_params if parameter not in held], False
    start, finish = group.unshard, group.wait_for_unshard

    def for_missing(stock: Callable[..., None], *positional: object, **keywords: object) -> None:
        if others or not filled:
            with override(group, "fsdp_params", others) if filled else nullcontext():
                stock(*positional, **keywords)

    def finish_and_show() -> None:
        nonlocal filled
        for_missing(finish)
        if filled and not others:
            group._to_unsharded()
        for parameter in held if filled and group.is_unsharded else ():
            parameter.to_unsharded()
        filled |= group.is_unsharded

    try:
        with ExitStack() as stack:
            stack.enter_context(override(group, "unshard", partial(for_missing, start)))
            stack.enter_context(override(group, "wait_for_unshard", finish_and_show))
            for parameter in held:
                stack.enter_context(override(parameter, "free_unsharded_param", lambda: None))
            yield
    finally:
        for parameter in () if group.is_unsharded else held:
            parameter.free_unsharded_param()


def make_root(model: FSDPModule) -> None:
    """FSDP2 takes the first unit that runs for the root."""
    model._get_fsdp_state()._lazy_init()


def reduce_last(root: FSDPModule) -> None:
    """FSDP2 would reduce as soon as the model's inputs have gradients, though the root's weights may have made them."""
    if (group := root._get_fsdp_state()._fsdp_param_group) is not None:
        vars(group)["_register_post_backward_hook"] = lambda positional, keywords: (positional, keywords)


def adopt_output(root: FSDPModule, output: object) -> None:
    """Have the backward pass through `output` reduce the root's gradients, also if the root itself was not called."""
    if (state := root._get_fsdp_state())._training_state.name == "IDLE":
        state._register_pre_backward_hook(output)


def before_reducing(unit: FSDPModule, visit: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """Each time FSDP2 is about to reduce the unit's gradients, visit every parameter and its gathered twin."""
    if (group := unit._get_fsdp_state()._fsdp_param_group) is None:
        return
    reduce = group.post_backward

    def visit_and_reduce(*unused: object) -> None:
        for parameter in group.fsdp_params:
            if hasattr(parameter, "_unsharded_param") and parameter.unsharded_accumulated_grad is None:
                visit(parameter.sharded_param, parameter._unsharded_param)
        reduce(*unused)

    vars(group)["post_backward"] = visit_and_reduce
