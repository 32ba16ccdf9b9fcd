"""The `fsdp` and `fsdp_config` arguments, and the modules that they select for wrapping."""

import os
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..config_files import as_bool, read_settings, refuse_unknown, require_choice, require_count
from ..messages import say
from ..structure import find_blocks

# In the order of torch's numbers for them, from 1.
_STRATEGIES = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2")
_POLICIES = ("TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP")
_VERSION_1_ONLY = ("backward_prefetch", "forward_prefetch", "limit_all_gathers")
_ALWAYS_ON = ("sync_module_states", "use_orig_params")
_OLD_NAMES = {"sharding_strategy": "reshard_after_forward", "offload_params": "cpu_offload"}
_SETTINGS = (
    "activation_checkpointing",
    "auto_wrap_policy",
    "cpu_offload",
    "cpu_ram_efficient_loading",
    "min_num_params",
    "reshard_after_forward",
    "state_dict_type",
    "transformer_layer_cls_to_wrap",
    "version",
    "xla",
    "xla_fsdp_grad_ckpt",
    "xla_fsdp_v2",
    *_VERSION_1_ONLY,
    *_ALWAYS_ON,
)


@dataclass(frozen=True)
class FsdpOptions:
    version: int
    reshard_after_forward: bool
    hybrid: bool
    cpu_offload: bool
    rank_zero_loading: bool
    activation_checkpointing: bool
    wrap_policy: str
    wrap_classes: tuple[str, ...]
    min_num_params: int
    backward_prefetch: str
    forward_prefetch: bool
    limit_all_gathers: bool

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "FsdpOptions":
        refuse_unknown(config, _SETTINGS, "fsdp_config")

        def switch(key: str, default: bool) -> bool:
            return as_bool(config.get(key, default), f"fsdp_config {key}")

        version = str(config.get("version", 2))
        require_choice(version, "fsdp_config version", ("1", "2"))
        strategy = str(config.get("reshard_after_forward", True)).lower()
        require_choice(strategy, "fsdp_config reshard_after_forward", ("true", "false", *_STRATEGIES))
        prefetch = str(config.get("backward_prefetch", "BACKWARD_PRE")).upper()
        require_choice(prefetch, "fsdp_config backward_prefetch", ("BACKWARD_PRE", "BACKWARD_POST", "NO_PREFETCH"))
        minimum = config.get("min_num_params", 0)
        require_count(minimum, "fsdp_config min_num_params", 0)
        policy = config.get("auto_wrap_policy", "SIZE_BASED_WRAP" if minimum else "TRANSFORMER_BASED_WRAP")
        require_choice(policy, "fsdp_config auto_wrap_policy", _POLICIES)
        classes = config.get("transformer_layer_cls_to_wrap") or ()
        return cls(
            version=int(version),
            reshard_after_forward=strategy in ("true", "full_shard", "hybrid_shard"),
            hybrid=strategy.startswith("hybrid"),
            cpu_offload=switch("cpu_offload", False),
            rank_zero_loading=switch("cpu_ram_efficient_loading", True),
            activation_checkpointing=switch("activation_checkpointing", False) or switch("xla_fsdp_grad_ckpt", False),
            wrap_policy=policy,
            wrap_classes=tuple(name.strip() for name in (classes.split(",") if isinstance(classes, str) else classes)),
            min_num_params=minimum or 100_000_000,
            backward_prefetch=prefetch,
            forward_prefetch=switch("forward_prefetch", False),
            limit_all_gathers=switch("limit_all_gathers", True),
        )

    def units(self, model: nn.Module) -> list[nn.Module]:
        """The modules whose weights are gathered and freed together, inner ones first."""
        if self.wrap_policy == "NO_WRAP":
            return []
        if self.wrap_policy == "SIZE_BASED_WRAP":
            units = _by_size(model, self.min_num_params)[0]
        else:
            units = _by_class(model, self.wrap_classes) if self.wrap_classes else find_blocks(model)
        # A reversible layer runs its parts again outside its forward, where only the root's weights are gathered.
        units = [unit for unit in units if not any(name.startswith("backward") for name in dir(type(unit)))]
        # A tied weight must belong to one unit, so a module that shares one with the outside stays with the root.
        uses = _uses(model)
        return [unit for unit in units if unit is not model and all(uses[w] == n for w, n in _uses(unit).items())]


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(weight for inner in module.modules() for weight in inner.parameters(recurse=False))


def _by_class(model: nn.Module, names: tuple[str, ...]) -> list[nn.Module]:
    present = {type(module).__name__ for module in model.modules()}
    names = tuple(name if name in present else name.removeprefix("Gaudi") for name in names)  # optimum-habana's forks
    if missing := [name for name in names if name not in present]:
        found = sorted({type(block).__name__ for block in find_blocks(model)})
        raise ValueError(
            f"fsdp_config transformer_layer_cls_to_wrap: the model has no {', '.join(missing)}. "
            f"Remove the setting to wrap the blocks found in the model: {', '.join(found) or 'none'}."
        )
    return [module for module in reversed(list(model.modules())) if type(module).__name__ in names]


def _by_size(module: nn.Module, minimum: int) -> tuple[list[nn.Module], int]:
    """The units under `module`, and the number of weights that they leave over."""
    units: list[nn.Module] = []
    size = sum(weight.numel() for weight in module.parameters(recurse=False))
    for child in module.children():
        inner, rest = _by_size(child, minimum)
        units, size = units + inner, size + rest
    if size >= minimum and not isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterDict):
        return [*units, module], 0
    return units, size


def normalize_fsdp(fsdp: Any, source: Any, prefers_version_1: bool = False) -> tuple[bool, Any]:
    """Every spelling of the two arguments as a switch and a dict.

    With `prefers_version_1`, the spellings of optimum-habana, which knows only that version, select it.
    """
    words = [str(getattr(word, "value", word)).lower() for word in _words(fsdp)]
    if not words and os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":  # from `accelerate launch`
        exported = {key: os.environ.get(f"FSDP_{key.upper()}") for key in (*_SETTINGS, "offload_params")}
        exported["transformer_layer_cls_to_wrap"] = os.environ.get("FSDP_TRANSFORMER_CLS_TO_WRAP")
        exported["min_num_params"] = int(float(exported["min_num_params"] or 0))  # type: ignore[assignment]
        words, source = ["true"], source or {key: value for key, value in exported.items() if value}
    if not words or words == ["false"]:
        if source:
            say("fsdp_config has no effect while fsdp is off. Pass fsdp=True to shard the model.")
        return False, source
    config = {key.removeprefix("fsdp_"): value for key, value in read_settings(source, "fsdp_config").items()}
    if prefers_version_1 and ("auto_wrap" in words or config.keys() & {*_OLD_NAMES, *_VERSION_1_ONLY, *_ALWAYS_ON}):
        config.setdefault("version", 1)
    if str(config.get("sharding_strategy")) in ("1", "2", "3", "4", "5"):
        config["sharding_strategy"] = _STRATEGIES[int(config["sharding_strategy"]) - 1]
    for word in words:
        require_choice(word, "fsdp", ("true", "auto_wrap", "offload", *_STRATEGIES))
        if word in _STRATEGIES:
            config.setdefault("reshard_after_forward", word)
        elif word == "offload":
            config.setdefault("cpu_offload", True)
    for old in _OLD_NAMES.keys() & config.keys():
        config.setdefault(_OLD_NAMES[old], config.pop(old))
    if str(config.get("reshard_after_forward")).lower() == "no_shard":
        say("FSDP's no_shard strategy is plain data parallelism, so this run uses DDP.")
        return False, None
    config.setdefault("cpu_ram_efficient_loading", True)
    _report_unneeded(config)
    return True, config


def _report_unneeded(config: dict[str, Any]) -> None:
    if config.get("state_dict_type", "FULL_STATE_DICT") != "FULL_STATE_DICT":
        say("fsdp_config state_dict_type is not needed: weights are saved whole, and optimizer state in shards.")
    if str(config.get("version")) != "1" and (idle := [key for key in _VERSION_1_ONLY if key in config]):
        say(f"fsdp_config {', '.join(idle)}: for version 1 only. Version 2 schedules its own prefetching.")
    if off := [key for key in _ALWAYS_ON if not as_bool(config.get(key, True), f"fsdp_config {key}")]:
        say(f"fsdp_config {', '.join(off)}: always on here, since rank 0's weights are sent by parameter name.")


def _words(fsdp: Any) -> list[Any]:
    return list(fsdp) if isinstance(fsdp, list | tuple) else str(getattr(fsdp, "value", fsdp or "")).split()


def fsdp_options(args: Any) -> FsdpOptions | None:
    return FsdpOptions.from_config(args.fsdp_config) if args.fsdp else None


def get_fsdp_training_args(model: nn.Module) -> dict[str, Any]:
    """The `fsdp` and `fsdp_config` keyword arguments for `model`, with the blocks to wrap found from it."""
    config: dict[str, Any] = {"cpu_ram_efficient_loading": True}
    if names := sorted({type(block).__name__ for block in find_blocks(model)}):
        config["transformer_layer_cls_to_wrap"] = names
    return {"fsdp": True, "fsdp_config": config}
