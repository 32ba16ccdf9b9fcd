"""`torch.compile`, block by block and for static shapes, so that one graph serves every layer of a kind."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import nn

from ..forwards import wrap_forward
from ..internals import dynamo_settings
from ..settings import CompileSettings
from ..structure import find_blocks

_RECOMPILE_LIMIT = 64  # dynamo's 8 is used up by a few shapes in training and evaluation


def compile_model(model: nn.Module, settings: CompileSettings) -> str:
    """Compiles `forward` alone, so sharding hooks stay outside the graphs and no key gains a prefix."""
    backend, mode, dynamic = settings.torch_compile_backend, settings.torch_compile_mode, bool(settings.compile_dynamic)
    blocks = find_blocks(model) if settings.use_regional_compilation is not False else []
    for module in blocks or [model]:
        wrap_forward(module, partial(torch.compile, backend=backend, mode=mode, dynamic=dynamic))
    return f"{f'{len(blocks)} blocks' if blocks else 'the model'} compiled with {backend}"


def compiling(settings: CompileSettings) -> AbstractContextManager[object]:
    """Spans a loop. Compilation happens at the first call with each shape, so that is when dynamo needs these."""
    if not settings.torch_compile:
        return nullcontext()
    options = {"recompile_limit": settings.cache_size_limit or _RECOMPILE_LIMIT}
    if settings.allow_unspec_int_on_nn_module is not None:
        options["allow_unspec_int_on_nn_module"] = settings.allow_unspec_int_on_nn_module
    return dynamo_settings(options)
