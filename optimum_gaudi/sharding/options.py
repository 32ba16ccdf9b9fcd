"""The `fsdp` and `fsdp_config` arguments, and the modules that they select for wrapping."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..config_files import as_bool, read_settings, refuse_unknown, require_choice, require_count
from ..messages import say
from ..structure import find_blocks

_STRATEGIES = ("full_shard", "shard_grad_op")
_POLICIES = ("TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP")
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
)


@dataclass(frozen=True)
class FsdpOptions:
    version: int
    reshard_after_forward: bool
    cpu_offload: bool
    rank_zero_loading: bool
    activation_checkpointing: bool
    wrap_policy: str
    wrap_classes: tuple[str, ...]
    min_num_params: int

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "FsdpOptions":
        refuse_unknown(config, _SETTINGS, "fsdp_config")

        def switch(key: str, default: bool) -> bool:
            return as_bool(config.get(key, default), f"fsdp_config {key}")

        version = str(config.get("version", 2))
        require_choice(version, "fsdp_config version", ("2",))
        strategy = str(config.get("reshard_after_forward", True)).lower()
        if strategy not in _STRATEGIES:
            strategy = "full_shard" if switch("reshard_after_forward", True) else "shard_grad_op"
        minimum = config.get("min_num_params", 0)
        require_count(minimum, "fsdp_config min_num_params", 0)
        policy = config.get("auto_wrap_policy", "SIZE_BASED_WRAP" if minimum else "TRANSFORMER_BASED_WRAP")
        require_choice(policy, "fsdp_config auto_wrap_policy", _POLICIES)
        classes = config.get("transformer_layer_cls_to_wrap") or ()
        return cls(
            version=int(version),
            reshard_after_forward=strategy == "full_shard",
            cpu_offload=switch("cpu_offload", False),
            rank_zero_loading=switch("cpu_ram_efficient_loading", True),
            activation_checkpointing=switch("activation_checkpointing", False),
            wrap_policy=policy,
            wrap_classes=tuple(name.strip() for name in (classes.split(",") if isinstance(classes, str) else classes)),
            min_num_params=minimum or 100_000_000,
        )

    def units(self, model: nn.Module) -> list[nn.Module]:
        """The modules whose weights are gathered and freed together, inner ones first."""
        if self.wrap_policy == "NO_WRAP":
            return []
        if self.wrap_policy == "SIZE_BASED_WRAP":
            units = _by_size(model, self.min_num_params)[0]
        else:
            units = _by_class(model, self.wrap_classes) if self.wrap_classes else find_blocks(model)
        # A tied weight must belong to one unit, so a module that shares one with the outside stays with the root.
        uses = _uses(model)
        return [unit for unit in units if unit is not model and all(uses[w] == n for w, n in _uses(unit).items())]


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(weight for inner in module.modules() for weight in inner.parameters(recurse=False))


def _by_class(model: nn.Module, names: tuple[str, ...]) -> list[nn.Module]:
    present = {type(module).__name__ for module in model.modules()}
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


def normalize_fsdp(fsdp: Any, source: Any) -> tuple[bool, dict[str, Any] | None]:
    """Every spelling of the two arguments as a switch and a dict."""
    words = [str(getattr(word, "value", word)).lower() for word in _words(fsdp)]
    if not words or words == ["false"]:
        if source:
            say("fsdp_config has no effect while fsdp is off. Pass fsdp=True to shard the model.")
        return False, source
    config = {key.removeprefix("fsdp_"): value for key, value in read_settings(source, "fsdp_config").items()}
    for word in words:
        require_choice(word, "fsdp", ("true", "auto_wrap", "offload", *_STRATEGIES))
        if word in _STRATEGIES:
            config.setdefault("reshard_after_forward", word)
        elif word == "offload":
            config.setdefault("cpu_offload", True)
    config.setdefault("cpu_ram_efficient_loading", True)
    if config.get("state_dict_type", "FULL_STATE_DICT") != "FULL_STATE_DICT":
        say("fsdp_config state_dict_type is not needed: weights are saved whole, and optimizer state in shards.")
    return True, config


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
