"""`from_pretrained` in which only rank 0 opens the weight files."""

import copy
import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, TypeVar, overload

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.integrations.deepspeed import HfDeepSpeedConfig, set_hf_deepspeed_config, unset_hf_deepspeed_config
from transformers.utils import is_torch_hpu_available, is_torch_xla_available

from .. import ranks
from ..internals.pretrained import from_config
from ..overrides import environment
from ..structure import replace_tensors, unique_tensors
from .host_memory import loading_into_files, untouched_zeros

Model = TypeVar("Model", bound=PreTrainedModel)
Name = str | os.PathLike[str]
Dtype = torch.dtype | str | None

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_LOADER_OPTIONS = ("key_mapping", "low_cpu_mem_usage", "variant", "use_kernels", "kernel_config", "generation_config")
_PLACING_OPTIONS = ("device_map", "quantization_config", "gguf_file", "distributed_config", "output_loading_info")


@dataclass(frozen=True)
class LoadingPlan:
    rank_zero_only: bool
    on_cpu: bool
    zero3_config: HfDeepSpeedConfig | None = None
    stores_fp8: bool = False  # then one rank, too, may lack the room for the weights as they are


# What the newest training arguments asked for. None while a script loads its model before it builds them.
_plan: LoadingPlan | None = None


def set_loading_plan(plan: LoadingPlan | None) -> None:
    global _plan
    _plan = plan


@overload
def from_pretrained(model_class: type[Model], name_or_path: Name, *, dtype: Dtype = None, **kwargs: Any) -> Model: ...
@overload
def from_pretrained(
    model_class: type, name_or_path: Name, *, dtype: Dtype = None, **kwargs: Any
) -> PreTrainedModel: ...
def from_pretrained(model_class: Any, name_or_path: Name, *, dtype: Dtype = None, **kwargs: Any) -> PreTrainedModel:
    """`model_class.from_pretrained`, but with FSDP, ZeRO-3 or `fp8_frozen_weights` only rank 0 reads the weights.

    The other ranks get the same structure with placeholders that take no memory, and the trainer fills them at its
    first train, evaluate or predict. The newest training arguments decide whether this happens. If there are none
    yet, it happens in any job of several ranks. Call it on every rank.

    Args:
        model_class: A model class of transformers, or an Auto class such as `AutoModelForCausalLM`.
        name_or_path: A folder, or a name on the Hub.
        dtype: The weights' dtype, or "auto" for the file's. By default bf16 on an accelerator and fp32 on the CPU.
        **kwargs: Passed on. With `device_map`, `quantization_config`, `gguf_file`, `distributed_config` or
            `output_loading_info`, and for a quantized checkpoint, every rank loads for itself.
    """
    old_dtype = kwargs.pop("torch_dtype", None)
    kwargs["dtype"] = dtype or old_dtype or (torch.float32 if _on_cpu() else torch.bfloat16)
    ranks.export_mpi_variables()
    # Hub kernels raise on these devices, and a quantized model loads straight onto them.
    unfit = not _on_cpu() and (is_torch_hpu_available() or is_torch_xla_available())
    with environment("USE_HUB_KERNELS", "0") if unfit else nullcontext():
        return _load(model_class, name_or_path, kwargs)


def _load(model_class: type[PreTrainedModel], name_or_path: Name, kwargs: dict[str, Any]) -> PreTrainedModel:
    shared = ranks.launched_ranks() > 1 and (_plan is None or _plan.rank_zero_only)
    rounded = _plan is not None and _plan.rank_zero_only and _plan.stores_fp8
    if not (shared or rounded) or any(kwargs.get(option) for option in _PLACING_OPTIONS):
        return model_class.from_pretrained(name_or_path, **kwargs)
    try:
        if _is_quantized(name_or_path, kwargs):  # its scales are no tensors of the model, so they would not be sent
            return model_class.from_pretrained(name_or_path, **kwargs)
        with _whole_parameters():
            if ranks.rank() > 0:
                return _skeleton(model_class, name_or_path, kwargs)
            with loading_into_files():
                model = model_class.from_pretrained(name_or_path, **kwargs)
    except (OSError, SafetensorError) as error:
        ranks.share_failure(error)
        raise
    vars(model)["_loaded_for_sharding"] = True
    return model


def _is_quantized(name_or_path: Name, kwargs: Mapping[str, object]) -> bool:
    config = kwargs.get("config") or name_or_path
    if isinstance(config, str | os.PathLike):
        hub = {key: kwargs[key] for key in _HUB_OPTIONS if key in kwargs}
        return bool(PreTrainedConfig.get_config_dict(config, **hub)[0].get("quantization_config"))
    return bool(getattr(config, "quantization_config", None))


@contextmanager
def _whole_parameters() -> Iterator[None]:
    """Keep transformers from partitioning for ZeRO-3 as it loads, which needs the files on every rank."""
    config = _plan.zero3_config if _plan else None
    if config is not None:
        unset_hf_deepspeed_config()
    try:
        yield
    finally:
        if config is not None:
            set_hf_deepspeed_config(config)


def _on_cpu() -> bool:
    if _plan is not None:
        return _plan.on_cpu
    return not (is_torch_hpu_available() or is_torch_xla_available() or torch.accelerator.is_available())


def _skeleton(model_class: Any, name_or_path: Name, kwargs: dict[str, Any]) -> PreTrainedModel:
    concrete = issubclass(model_class, PreTrainedModel)
    hub = {key: kwargs[key] for key in _HUB_OPTIONS if key in kwargs}
    remote = {key: kwargs[key] for key in ("trust_remote_code",) if key in kwargs and not concrete}
    loader_only = {*inspect.signature(PreTrainedModel.from_pretrained).parameters, *_HUB_OPTIONS, *_LOADER_OPTIONS}
    rest = {k: v for k, v in kwargs.items() if k not in {*loader_only, *_PLACING_OPTIONS, "dtype", "trust_remote_code"}}
    config = copy.deepcopy(kwargs.get("config"))
    if not isinstance(config, PreTrainedConfig):
        config_class = model_class.config_class if concrete else AutoConfig
        config, rest = config_class.from_pretrained(
            config or name_or_path, return_unused_kwargs=True, **hub, **remote, **rest
        )
        rest.pop("name_or_path", None)
    config.name_or_path = os.fspath(name_or_path)
    dtype = (config.dtype or torch.float32) if kwargs["dtype"] == "auto" else kwargs["dtype"]
    with torch.device("meta"):
        model = from_config(model_class)(config, dtype=dtype, **remote, **rest)
        # As in loading: every weight comes out trainable, and then a class's initialisation may freeze some again.
        for weight in model.parameters():
            weight.requires_grad_(weight.is_floating_point())
        model.initialize_weights()
    # Real zeros, not meta tensors: resizing embeddings or adding adapters works on them as on any model.
    replace_tensors(model, {name: untouched_zeros(t.shape, t.dtype) for name, t in unique_tensors(model).items()})
    if model.can_generate():
        with suppress(OSError):
            model.generation_config = GenerationConfig.from_pretrained(name_or_path, **hub)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            vars(module)["_placeholder_guard"] = module.register_forward_pre_hook(_refuse_to_run)
    return model.eval()


def _refuse_to_run(module: nn.Module, inputs: object) -> None:
    raise RuntimeError(
        f"On rank {ranks.rank()} this {type(module).__name__} holds placeholders until the trainer's first train, "
        "evaluate or predict, because only rank 0 read the weights. To run it before that, or if it is neither "
        "the trainer's model nor one of its attributes, load it with the model class's own from_pretrained."
    )


def claim_placeholders(model: nn.Module) -> bool:
    """Whether any rank holds placeholders. The caller must then fill them."""
    guards = [vars(module).pop("_placeholder_guard", None) for module in model.modules()]
    for guard in filter(None, guards):
        guard.remove()
    return any(ranks.all_gather_json("preparing the model", any(guards)))
