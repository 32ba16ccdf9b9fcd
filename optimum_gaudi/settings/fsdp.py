"""The `fsdp` and `fsdp_config` arguments, in all their spellings."""

import os
from dataclasses import dataclass
from typing import Any

from transformers import TrainingArguments

from ..messages import warn_rank_zero
from .files import as_bool, read_settings, refuse_unknown, require_choice, require_count

# In the order of torch's numbers for them, from 1.
_STRATEGIES = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2")
_HYBRIDS = {"true": "hybrid_shard", "false": "hybrid_shard_zero2"}
_POLICIES = ("TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP")
_VERSION_1_ONLY = ("backward_prefetch", "forward_prefetch", "limit_all_gathers")
_ALWAYS_ON = ("sync_module_states", "use_orig_params")
_OLD_NAMES = {"sharding_strategy": "reshard_after_forward", "offload_params": "cpu_offload"}
_SWITCHES = ("activation_checkpointing", "cpu_offload", "cpu_ram_efficient_loading")
_MEMORY_SAVERS = ("activation_checkpointing", "cpu_offload", "xla_fsdp_grad_ckpt")
_WRAPPING = ("auto_wrap_policy", "min_num_params", "transformer_layer_cls_to_wrap")
_XLA = ("xla", "xla_fsdp_grad_ckpt", "xla_fsdp_v2")
_SETTINGS: tuple[str, ...] = ("reshard_after_forward", "state_dict_type", "version", *_SWITCHES, *_WRAPPING, *_XLA)
_SETTINGS += (*_VERSION_1_ONLY, *_ALWAYS_ON)

Source = dict[str, Any] | str | None  # as stock types fsdp_config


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
    def read(cls, args: TrainingArguments) -> "FsdpOptions | None":
        """None while FSDP is off. The arguments must have been through `normalize_fsdp`."""
        return cls.from_config(read_settings(args.fsdp_config, "fsdp_config")) if args.fsdp else None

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
        policy = _wrap_policy(config)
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


def normalize_fsdp(fsdp: object, source: Source, prefers_version_1: bool = False) -> tuple[bool, Source]:
    """Every spelling of the two arguments as a switch and a dict.

    With `prefers_version_1`, the spellings of optimum-habana, which knows only that version, select it.
    """
    given = fsdp if isinstance(fsdp, list | tuple) else str(getattr(fsdp, "value", fsdp or "")).split()
    words = [str(getattr(word, "value", word)).lower() for word in given]
    exported = _exported_by_accelerate_launch()
    if not words and exported is not None:
        words, source = ["true"], source or exported
    if not words or words == ["false"]:
        if source:
            warn_rank_zero("fsdp_config has no effect while fsdp is off. Pass fsdp=True to shard the model.")
        return False, source
    settings = read_settings(source, "fsdp_config")
    keys = {key.removeprefix("fsdp_") for key in settings}
    config = _merge(words, settings)
    if prefers_version_1 and ("auto_wrap" in words or keys & {*_OLD_NAMES, *_VERSION_1_ONLY, *_ALWAYS_ON}):
        config.setdefault("version", 1)
    if unread := [key for key in exported or () if _OLD_NAMES.get(key, key) not in config]:
        warn_rank_zero(
            f"accelerate launch's FSDP settings {', '.join(unread)} have no effect, since the arguments set up FSDP "
            "themselves. Put them in fsdp_config."
        )
    if _meaning(config.get("reshard_after_forward")) == "no_shard":
        lost = [key for key in _MEMORY_SAVERS if _meaning(config.get(key)) == "true"]
        without = f", without fsdp_config's {', '.join(lost)}" if lost else ""
        warn_rank_zero(f"FSDP's no_shard strategy is plain data parallelism, so this run uses DDP{without}.")
        return False, None
    config.setdefault("cpu_ram_efficient_loading", True)
    _report_unneeded(config)
    return True, config


def _merge(words: list[str], settings: dict[str, object]) -> dict[str, object]:
    """One value for each setting. Of two that disagree, a key beats a word of `fsdp`, which beats an old key."""
    new: list[tuple[str, object, str]] = []  # the key, the value, and how the user wrote it
    old = new.copy()
    for key, value in reversed(settings.items()):
        name, label = key.removeprefix("fsdp_"), f"fsdp_config {key}={value!r}"
        if name == "sharding_strategy" and str(value) in ("1", "2", "3", "4", "5"):
            value = _STRATEGIES[int(str(value)) - 1]
        (old if name in _OLD_NAMES else new).append((_OLD_NAMES.get(name, name), value, label))
    for word in words:
        require_choice(word, "fsdp", ("true", "auto_wrap", "offload", *_STRATEGIES))
        if word in _STRATEGIES:
            new.append(("reshard_after_forward", word, f"fsdp={word!r}"))
        elif word == "offload":
            new.append(("cpu_offload", True, f"fsdp={word!r}"))
    config: dict[str, object] = {}
    labels: dict[str, str] = {}
    for name, value, label in new + old:
        first, winner = config.setdefault(name, value), labels.setdefault(name, label)
        if _meaning(value).startswith("hybrid_shard") and (hybrid := _HYBRIDS.get(str(first).lower())):
            config[name] = hybrid  # a switch says when to reshard, and leaves open over which ranks
        elif _meaning(value) != _meaning(first):
            warn_rank_zero(f"{label} has no effect: {winner} sets the same thing, and wins. Keep one.")
    return config


def _meaning(value: object) -> str:
    text = str(value).lower()
    return {"full_shard": "true", "1": "true", "shard_grad_op": "false", "0": "false"}.get(text, text)


def _wrap_policy(config: dict[str, object]) -> str:
    return str(config.get("auto_wrap_policy", _POLICIES[1] if config.get("min_num_params") else _POLICIES[0]))


def _report_unneeded(config: dict[str, object]) -> None:
    for key, policy in (("transformer_layer_cls_to_wrap", _POLICIES[0]), ("min_num_params", _POLICIES[1])):
        if config.get(key) and (chosen := _wrap_policy(config)) != policy:
            warn_rank_zero(f"fsdp_config {key} has no effect with {chosen}. Drop it, or set auto_wrap_policy={policy}.")
    if config.get("state_dict_type", "FULL_STATE_DICT") != "FULL_STATE_DICT":
        warn_rank_zero(
            "fsdp_config state_dict_type is not needed: weights are saved whole, and optimizer state in shards."
        )
    if str(config.get("version")) != "1" and (idle := [key for key in _VERSION_1_ONLY if key in config]):
        warn_rank_zero(f"fsdp_config {', '.join(idle)}: for version 1 only. Version 2 schedules its own prefetching.")
    if off := [key for key in _ALWAYS_ON if not as_bool(config.get(key, True), f"fsdp_config {key}")]:
        warn_rank_zero(
            f"fsdp_config {', '.join(off)}: always on here, since rank 0's weights are sent by parameter name."
        )


def _exported_by_accelerate_launch() -> dict[str, object] | None:
    if os.environ.get("ACCELERATE_USE_FSDP", "").lower() != "true":
        return None
    exported = {key: os.environ.get(f"FSDP_{key.upper()}") for key in (*_SETTINGS, *_OLD_NAMES)}
    exported["transformer_layer_cls_to_wrap"] = os.environ.get("FSDP_TRANSFORMER_CLS_TO_WRAP")
    minimum = int(float(exported["min_num_params"] or 0)) if exported["auto_wrap_policy"] in (None, _POLICIES[1]) else 0
    # The launcher exports its defaults too, and they must not win over what the user chose under the other key.
    defaults = {"sharding_strategy": "FULL_SHARD", "reshard_after_forward": "true"}
    found = {**exported, "min_num_params": minimum}
    return {key: value for key, value in found.items() if value and value != defaults.get(key)}
