"""Makes a rename upstream an error at start-up. Most private names are attributes, so it would fail in silence."""

import inspect
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.metadata import version
from pkgutil import resolve_name
from types import CodeType
from typing import cast

from .modules import GLOBAL_HOOKS, GLOBAL_STEP_HOOKS, HOOKS, STEP_HOOKS

# For each library, the lowest version that we admit and the newest that the tests have run with.
TESTED = {
    "transformers": ">=5.25.0,<=5.27.1",
    "accelerate": ">=1.15.0,<=1.16.0",
    "torch": ">=2.9,<=2.13.0",
    "deepspeed": "<=0.20.4",
    "trl": ">=1.16.0,<=1.21.0",
}
# For each upstream module, the names that it must still have, or use in its functions.
NAMES = {
    "accelerate.accelerator": "_is_accelerate_prepared _prepare_device_mesh",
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
    "torch.nn.modules.module": f"_call_impl _compiled_call_impl _modules _parameters {HOOKS} {GLOBAL_HOOKS}",
    "torch.nn.parallel.distributed": "_ddp_params_and_buffers_to_ignore",
    "torch.optim.optimizer": f"{STEP_HOOKS} {GLOBAL_STEP_HOOKS}",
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
