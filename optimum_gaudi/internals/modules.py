"""The tables and hooks of torch's modules, tensors and optimizers."""

from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import TypeVar, cast

import torch
from torch import nn

from ..forwards import forget_forward

M = TypeVar("M", bound=nn.Module)
BatchNorm = nn.modules.batchnorm._BatchNorm
HOOKS = "_forward_pre_hooks _forward_hooks _backward_pre_hooks _backward_hooks"
GLOBAL_HOOKS = "_global_forward_pre_hooks _global_forward_hooks _global_backward_pre_hooks _global_backward_hooks"
STEP_HOOKS = "_optimizer_step_pre_hooks _optimizer_step_post_hooks"
GLOBAL_STEP_HOOKS = "_global_optimizer_pre_hooks _global_optimizer_post_hooks"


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


def hook_tables(module: nn.Module | None) -> list[dict[int, Callable[..., object]]]:
    """The module's hooks of each kind. For None, those on all modules."""
    if module is None:
        return [getattr(nn.modules.module, name) for name in GLOBAL_HOOKS.split()]
    return [vars(module)[name] for name in HOOKS.split()]


def gradient_hooks(weight: torch.Tensor) -> list[Callable[..., object]]:
    """Those that run in each backward pass."""
    return [*(weight._backward_hooks or {}).values(), *(weight._post_accumulate_grad_hooks or {}).values()]


def step_hooks(optimizer: object) -> list[Callable[..., object]]:
    """Its own, and those on all optimizers."""
    tables = [getattr(optimizer, name, {}) for name in STEP_HOOKS.split()]
    tables += [resolve_name(f"torch.optim.optimizer:{name}") for name in GLOBAL_STEP_HOOKS.split()]
    return [hook for table in tables for hook in table.values()]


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
