"""Has a recomputed block see the settings of its first run.

A loss may scale or disable an adapter, or call `eval`, for one of its calls of the model. By the backward pass the
settings are others, and a plain checkpoint would take its gradients from those.
"""

import copy
from contextlib import ExitStack
from functools import wraps

from torch import nn
from transformers import PreTrainedConfig

from ..forwards import Forward
from ..internals.pretrained import Checkpoint
from ..overrides import override

_PLAIN = bool | int | float | str | None
_LIBRARIES = ("torch.", "transformers.", "peft.")  # an FP8 engine's modules count their calls on purpose


def checkpoint_with_settings(block: nn.Module, checkpoint: Checkpoint, forward: Forward, *inputs: object) -> object:
    settings = [
        (owner, name, copy.copy(value))
        for owner in _owners(block)
        for name, value in vars(owner).items()
        if _is_setting(value) and name != "gradient_checkpointing"
    ]

    @wraps(forward)
    def with_settings(*inputs: object) -> object:
        with ExitStack() as stack:
            for owner, name, value in settings:
                if not _is_setting(now := vars(owner).get(name)) or now != value:
                    stack.enter_context(override(owner, name, value))
            return forward(*inputs)

    vars(with_settings)["keywords"] = getattr(forward, "keywords", {})  # Intel's engine goes by them
    return checkpoint(with_settings, *inputs)


def _owners(block: nn.Module) -> list[object]:
    modules = [module for module in block.modules() if type(module).__module__.startswith(_LIBRARIES)]
    configs = (vars(module).get("config") for module in modules)
    return [*modules, *{id(config): config for config in configs if isinstance(config, PreTrainedConfig)}.values()]


def _is_setting(value: object) -> bool:
    """PEFT keeps its own in lists and dicts. An empty dict may be one of torch's tables of hooks."""
    if isinstance(value, dict):
        return bool(value) and all(isinstance(item, _PLAIN) for item in value.values())
    return all(isinstance(item, _PLAIN) for item in value) if isinstance(value, list) else isinstance(value, _PLAIN)
