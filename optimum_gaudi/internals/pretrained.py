"""transformers' models, configs and arguments."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import cast

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, TrainingArguments

from ..forwards import intercept_method
from ..overrides import environment, override

Checkpoint = Callable[..., object]  # as torch.utils.checkpoint.checkpoint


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
