"""`torch.compile`, block by block and for static shapes, so that one graph serves every layer of a kind."""

from contextlib import AbstractContextManager, nullcontext
from types import MethodType
from typing import Any

import torch
from torch import nn

from .structure import find_blocks

_RECOMPILE_LIMIT = 64  # dynamo's 8 is used up by a few shapes in training and evaluation


def compile_model(model: nn.Module, args: Any) -> str:
    """Compiles `forward` alone, so sharding hooks stay outside the graphs and no key gains a prefix."""
    blocks = find_blocks(model) if args.use_regional_compilation is not False else []
    for module in blocks or [model]:
        # The function, bound again afterwards, so that a deep copy of the model runs its own weights.
        function = getattr(module.forward, "__func__", None)
        compiled = torch.compile(
            function or module.forward,
            backend=args.torch_compile_backend,
            mode=args.torch_compile_mode,
            dynamic=bool(args.compile_dynamic),
        )
        module.forward = MethodType(compiled, module) if function else compiled
    return f"{f'{len(blocks)} blocks' if blocks else 'the model'} compiled with {args.torch_compile_backend}"


def compiler_settings(args: Any) -> AbstractContextManager[Any]:
    if not args.torch_compile:
        return nullcontext()
    settings = {"recompile_limit": args.cache_size_limit or _RECOMPILE_LIMIT}
    if args.allow_unspec_int_on_nn_module is not None:
        settings["allow_unspec_int_on_nn_module"] = args.allow_unspec_int_on_nn_module
    return torch._dynamo.config.patch(settings)
