"""The private names of other libraries that we depend on, apart from Trainer's (see trainer/upstream.py).

Most are plain attributes, so a rename upstream would fail in silence. `check_names` makes it an error at start-up.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.metadata import version
from pkgutil import resolve_name
from types import CodeType
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from torch import nn
from torch._subclasses import fake_tensor
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, ShardingStrategy
from torch.utils import _python_dispatch, _pytree
from transformers import PreTrainedConfig, PreTrainedModel, TrainingArguments

from .forwards import forget_forward, intercept_method
from .overrides import environment, override

# For each library, the lowest version that we admit and the newest that the tests have run with.
TESTED = {
    "transformers": ">=5.25.0,<=5.27.1",
    "accelerate": ">=1.15.0,<=1.16.0",
    "torch": ">=2.9,<=2.13.0",
    "deepspeed": "<=0.20.3",
    "trl": ">=1.16.0,<=1.20.0",
}

_HOOKS = "_forward_pre_hooks _forward_hooks _backward_pre_hooks _backward_hooks"
_GLOBAL_HOOKS = "_global_forward_pre_hooks _global_forward_hooks _global_backward_pre_hooks _global_backward_hooks"
_STEP_HOOKS = "_optimizer_step_pre_hooks _optimizer_step_post_hooks"
# For each upstream module, the names that it must still have, or use in its functions.
NAMES = {
    "accelerate.accelerator": "_is_accelerate_prepared",
    "accelerate.data_loader": "_iter_with_no_split _iter_with_split",
    "accelerate.state": "_shared_state",
    "torch._tensor": "_backward_hooks _post_accumulate_grad_hooks",
    "torch.distributed.distributed_c10d": "_get_default_store _world",
    "torch.distributed.fsdp._common_utils": "_fsdp_flattened _fsdp_wrapped_module",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group": """_all_gather_result _partial_reduce_output
        _post_forward_indices _register_post_backward_hook _unsharded_param fsdp_params post_backward sharded_param
        _to_unsharded is_unsharded to_unsharded unshard wait_for_unshard""",
    "torch.distributed.fsdp._fully_shard._fsdp_param": "free_unsharded_param",
    "torch.distributed.fsdp._flat_param": "_free_unsharded_flat_param",
    "torch.distributed.fsdp._fully_shard._fully_shard": "_get_fsdp_state",
    "torch.distributed.fsdp._fully_shard._fsdp_state": """_lazy_init _state_ctx _training_state iter_forward_root
        _register_pre_backward_hook post_backward post_backward_final_callback_queued""",
    "torch.distributed.fsdp._init_utils": "_handle _is_root _HYBRID_SHARD_ZERO2",
    "torch.distributed.fsdp._runtime_utils": "_sharding_strategy",
    "torch.nn.modules.batchnorm": "_BatchNorm",
    "torch.nn.modules.module": f"_call_impl _compiled_call_impl _modules _parameters {_HOOKS} {_GLOBAL_HOOKS}",
    "torch.nn.parallel.distributed": "_ddp_params_and_buffers_to_ignore",
    "torch.optim.optimizer": _STEP_HOOKS,
    "transformers.core_model_loading": "_weight_conversions",
    "transformers.distributed.fsdp": "_is_fsdp_managed_module",
    "transformers.configuration_utils": """_attn_implementation_internal _experts_implementation
        _experts_implementation_internal""",
    "transformers.generation.utils": "_previous_max_cache_length",
    "transformers.integrations.moe": "_apply_gate _is_expert_parallel",
    "transformers.integrations.hub_kernels": "_kernels_device",
    "transformers.modeling_utils": """_attn_implementation _can_set_attn_implementation _gradient_checkpointing_func
        _keys_to_ignore_on_save _loss_function _set_gradient_checkpointing _supports_sdpa""",
    "transformers.models.auto.auto_factory": "_from_config",
    "transformers.training_args": "_process_fsdp_args _setup_devices",
}
DEEPSPEED_NAMES = {
    "deepspeed.runtime.zero.partition_parameters": "convert_to_zero_parameters ds_active_sub_modules ds_id ds_shape",
    "deepspeed.runtime.zero.parameter_offload": "post_bwd_fn pre_bwd_fn",
}

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)
FSDP1_CHILD = "_fsdp_wrapped_module"
HYBRID_SHARD_ZERO2 = ShardingStrategy._HYBRID_SHARD_ZERO2
BatchNorm = nn.modules.batchnorm._BatchNorm
FakeTensor, FakeTensorMode = fake_tensor.FakeTensor, fake_tensor.FakeTensorMode
NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
TorchDispatchMode = _python_dispatch.TorchDispatchMode
Checkpoint = Callable[..., object]  # as torch.utils.checkpoint.checkpoint


def incompatible(library: str, name: str) -> RuntimeError:
    return RuntimeError(
        f"{library} {version(library)} has changed {name}, which optimum_gaudi depends on, so a run could go wrong "
        f"unnoticed. Upgrade optimum-gaudi, or install '{library}{TESTED[library]}'."
    )


def check_names(table: Mapping[str, str]) -> None:
    for module, names in table.items():
        for name in names.split():
            if name not in _names_used_in(module):
                raise incompatible(module.partition(".")[0], f"{name} in {module}")


@cache
def _names_used_in(module: str) -> set[object]:
    """Read from the compiled code, so that a name in a comment does not count, nor a method that nothing calls."""

    def walk(code: CodeType) -> Iterator[object]:
        if code.co_name == "<module>" or code.co_flags & inspect.CO_NEWLOCALS:  # a class's body only defines names
            yield from (*code.co_names, *code.co_consts)  # a constant, as in getattr(x, "name")
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from walk(constant)

    try:
        path = resolve_name(f"{module}:__file__")
    except ModuleNotFoundError:
        return set()
    # Not the module's own loader, which an import hook may have replaced.
    return set(walk(cast(CodeType, SourceFileLoader(module, path).get_code(module))))


# torch, accelerate and DeepSpeed


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def dynamo_settings(settings: Mapping[str, object]) -> AbstractContextManager[object]:
    return torch._dynamo.config.patch(dict(settings))


def compiling_backward_at_once() -> AbstractContextManager[object]:
    """Otherwise a backward graph is compiled in the middle of the backward pass, where a failure ends the run.

    It is not known yet whether that pass will keep its graph, so it must not reuse the saved tensors' memory.
    """
    config = import_module("torch._functorch.config")
    settings = {"force_non_lazy_backward_lowering": True, "donated_buffer": False}  # torch 2.9 lacks the first
    return config.patch({name: value for name, value in settings.items() if hasattr(config, name)})


def compiling_seconds() -> float:
    """What `torch.compile` has taken so far in this process."""
    return import_module("torch._dynamo.utils").calculate_time_spent()["total_wall_time"]


def tensors_in(nested: object) -> list[torch.Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], nested: T) -> T:
    return _pytree.tree_map_only(torch.Tensor, change, nested)


def submodules(module: nn.Module) -> dict[str, nn.Module | None]:
    """The module's own table of its children. Writing to it runs no hooks."""
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, torch.Tensor | None]:
    """Likewise for its parameters. FSDP1 puts plain tensors there during a pass."""
    return cast(dict[str, torch.Tensor | None], module._parameters)


def copy_of_structure(module: M) -> M:
    """The same tensors in modules of their own, which another thread can walk while FSDP rearranges the originals."""
    twin = object.__new__(type(module))
    children = {name: child if child is None else copy_of_structure(child) for name, child in module._modules.items()}
    vars(twin).update(vars(module), _modules=children, _parameters=dict(module._parameters))
    return twin


def intercept_calls(module: nn.Module, intercept: Callable[..., object]) -> None:
    """Each call of the module goes to `intercept` ahead of its hooks, with the plain call before its arguments."""
    vars(module)["_compiled_call_impl"] = partial(intercept, module._compiled_call_impl or module._call_impl)


def forget_takeovers(module: nn.Module) -> None:
    """Leave a module with nothing but its class's own `forward`."""
    for table in hook_tables(module):
        table.clear()
    vars(module).pop("_compiled_call_impl", None)
    vars(module).pop("_runners", None)
    forget_forward(module)


def ignored_by_ddp(model: nn.Module) -> list[str]:
    return list(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def hiding_from_ddp(model: nn.Module, names: list[str]) -> AbstractContextManager[None]:
    """For a DDP wrapper that is built meanwhile. It also spells the model's own parameters with a dot in front."""
    dotted = [f".{name}" for name in names if "." not in name]
    return override(model, "_ddp_params_and_buffers_to_ignore", [*ignored_by_ddp(model), *names, *dotted])


def hook_tables(module: nn.Module | None) -> list[dict[int, Callable[..., object]]]:
    """The module's hooks of each kind. For None, those on all modules."""
    if module is None:
        return [getattr(nn.modules.module, name) for name in _GLOBAL_HOOKS.split()]
    return [vars(module)[name] for name in _HOOKS.split()]


def gradient_hooks(weight: torch.Tensor) -> list[Callable[..., object]]:
    """Those that run in each backward pass."""
    return [*(weight._backward_hooks or {}).values(), *(weight._post_accumulate_grad_hooks or {}).values()]


def step_hooks(optimizer: object) -> list[Callable[..., object]]:
    return [hook for name in _STEP_HOOKS.split() for hook in getattr(optimizer, name, {}).values()]


def tensor_version(tensor: torch.Tensor) -> int:
    """A count that rises with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


def run_with_weights(module: nn.Module, inputs: torch.Tensor, **weights: torch.Tensor) -> torch.Tensor | None:
    """What a leaf module's class computes from these weights, or None if it cannot. The module is not touched."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _parameters=module._parameters | weights)
    try:
        output = type(module).forward(twin, inputs)
    except Exception:
        return None
    return output if isinstance(output, torch.Tensor) else None


@contextmanager
def replace_dealing(shard: object, indices: Callable[[], Iterator[list[int]]]) -> Iterator[None]:
    """Have a `BatchSamplerShard` give these batches. Whatever holds it, or asks it for its length, is unaffected."""
    with override(shard, "_iter_with_no_split", indices), override(shard, "_iter_with_split", indices):
        yield


def forget_accelerate(model: nn.Module) -> None:
    vars(model).pop("_is_accelerate_prepared", None)


def forget_fsdp_plugin() -> None:
    AcceleratorState._shared_state.pop("fsdp_plugin", None)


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


def collectives_started() -> list[int] | None:
    """In each of this rank's groups. None if the backend does not count them."""
    try:
        groups = dist.distributed_c10d._world.pg_names
        return [group._get_sequence_number_for_group() for group in groups]  # type: ignore[attr-defined]
    except RuntimeError:
        return None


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


def is_zero3_parameter(weight: torch.Tensor) -> bool:
    return hasattr(weight, "ds_id")


@contextmanager
def in_use_under_zero3(weights: list[torch.Tensor]) -> Iterator[None]:
    """ZeRO-3 frees a weight once no module uses it, so this poses as one that does. No other may be using them."""
    users = [vars(weight)["ds_active_sub_modules"] for weight in weights]
    for modules in users:
        modules.add(-1)
    try:
        yield
    finally:
        for modules in users:
            modules.clear()  # a module that borrows a weight stays listed until its backward pass


def forget_zero3_engine(model: nn.Module) -> None:
    """Otherwise the next engine's backward passes would ask the last one for their weights."""
    for module in model.modules():
        for name in ("pre_bwd_fn", "post_bwd_fn"):
            vars(module).pop(name, None)


def disable_deepspeed_op(name: str) -> None:
    check_names({"deepspeed.ops": "__compatible_ops__"})
    resolve_name("deepspeed.ops:__compatible_ops__")[name] = False


def whole_shape(tensor: torch.Tensor) -> torch.Size:
    """ZeRO-3 empties its parameters and keeps their shape aside."""
    return torch.Size(getattr(tensor, "ds_shape", tensor.shape))


# transformers


def choose_device_again(args: TrainingArguments) -> torch.device:
    """Stock chooses the device, and connects the ranks, once per arguments object."""
    vars(args).pop("_setup_devices", None)
    return args.device


def from_config(model_class: type) -> Callable[..., PreTrainedModel]:
    """The constructor that takes a config and a dtype. It is public on Auto classes only."""
    return getattr(model_class, "_from_config" if issubclass(model_class, PreTrainedModel) else "from_config")


def attention_name(config: PreTrainedConfig) -> str:
    return str(config._attn_implementation)


def temporary_attention(config: PreTrainedConfig, name: str) -> AbstractContextManager[None]:
    """For the layers that share this config, and not those of its parts."""
    return override(config, "_attn_implementation_internal", name)


def set_attention_name(config: PreTrainedConfig, name: str) -> None:
    """Likewise, for good."""
    vars(config)["_attn_implementation_internal"] = name


def uses_attention_registry(model: PreTrainedModel) -> bool:
    return model._can_set_attn_implementation()


def can_switch_to_sdpa(model: PreTrainedModel) -> bool:
    return uses_attention_registry(model) and model._supports_sdpa


def experts_name(experts: nn.Module) -> str:
    return str(vars(experts)["config"]._experts_implementation)


def set_experts_name(experts: nn.Module, name: str) -> None:
    """For all the experts that share its config, and no others."""
    vars(experts)["config"]._experts_implementation_internal = name


def is_expert_parallel(experts: nn.Module) -> bool:
    return vars(experts).get("_is_expert_parallel", False)


def activate(experts: nn.Module, projected: torch.Tensor) -> torch.Tensor:
    """What an expert does between its two projections."""
    return getattr(experts, "_apply_gate" if experts.has_gate else "act_fn")(projected)


def post_expert_norm(experts: nn.Module) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None:
    """It takes the experts' outputs, and for each row the expert that made it."""
    return cast(None, experts._apply_post_expert_norm) if vars(experts).get("has_post_expert_norm") else None


def weight_conversions(model: nn.Module | None) -> list[object] | None:
    """How `from_pretrained` renamed and fused the file's tensors. None for a model that it did not load."""
    return getattr(model, "_weight_conversions", None)


def keys_not_saved(model: PreTrainedModel) -> set[str]:
    return set(model._keys_to_ignore_on_save or ())


def assigned_loss_function(model: nn.Module) -> object | None:
    return vars(model).get("_loss_function")


def temporary_loss_function(model: nn.Module, function: Callable[..., torch.Tensor]) -> AbstractContextManager[None]:
    return override(model, "_loss_function", function)


def run_in_step(module: nn.Module, on: bool) -> None:
    """With this on, `generate` runs until every rank has finished, and some models drop no layers."""
    vars(module)["_is_fsdp_managed_module"] = on


def replace_checkpointing(model: nn.Module, replace: Callable[[Checkpoint], Checkpoint]) -> None:
    """Change the function through which each layer with activation checkpointing runs."""
    for attributes in map(vars, model.modules()):
        if (current := attributes.get("_gradient_checkpointing_func")) is not None:
            attributes["_gradient_checkpointing_func"] = replace(current)


def after_enabling_checkpointing(model: nn.Module, then: Callable[[], object]) -> AbstractContextManager[None]:
    """Turning it off and on again, as libraries do around a pass without gradients, brings stock's function back."""

    def switch(stock: Callable[..., None], enable: bool = True, *positional: object, **keywords: object) -> None:
        stock(enable, *positional, **keywords)
        if enable:
            then()

    return intercept_method(model, "_set_gradient_checkpointing", switch)


def with_fresh_static_cache(model: nn.Module) -> AbstractContextManager[None]:
    """`generate` would make it as long as any before, so a resumed run would round differently."""
    return override(model, "_previous_max_cache_length", -1)


def around_checkpointing(layer: nn.Module, around: Checkpoint) -> AbstractContextManager[None]:
    """For a while, the layer calls `around` in place of its checkpoint function, which comes before the arguments."""
    return override(layer, "_gradient_checkpointing_func", partial(around, vars(layer)["_gradient_checkpointing_func"]))


def checkpoint_function(layer: nn.Module) -> Checkpoint:
    return vars(layer)["_gradient_checkpointing_func"]


@contextmanager
def recomputing(layer: nn.Module, function: Checkpoint | None) -> Iterator[None]:
    """For a while, the layer runs through this checkpoint function, or through none."""
    with (
        override(layer, "gradient_checkpointing", function is not None),
        override(layer, "_gradient_checkpointing_func", function),
    ):
        yield


def disable_hub_kernels(model: nn.Module) -> None:
    """They are on after from_pretrained, and in transformers 5.27 `model.train()` then raises on an HPU or XLA."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and module.use_kernels:
            with override(module, "_kernels_device", torch.device("cpu")), environment("USE_HUB_KERNELS", "1"):
                module.reset_kernels()
