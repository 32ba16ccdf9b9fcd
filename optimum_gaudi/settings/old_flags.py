"""Training arguments of optimum-habana and transformers 4. This table also generates docs/migration.md."""

import copy
import os
from collections.abc import Callable
from dataclasses import dataclass, field, make_dataclass
from typing import Any, Generic, TypeVar

from transformers import TrainingArguments

from ..messages import warn_rank_zero
from .files import read_settings

T = TypeVar("T")


@dataclass(frozen=True)
class Flag(Generic[T]):
    name: str
    kind: type[T]
    outcome: str
    apply: Callable[[TrainingArguments, T], None] | None = None  # takes the value; with none, the outcome is said
    refused: Callable[[T], bool] = lambda value: False
    sets: str | None = None  # the field that goes back to its default if the flag is turned off again


def _is_built(args: TrainingArguments) -> bool:
    return "deepspeed_plugin" in vars(args)  # the last attribute that stock's set-up adds


def _set(args: TrainingArguments, old: str, new: str, value: object) -> None:
    current = getattr(args, new)
    if not _is_built(args) and current not in (type(args).__dataclass_fields__[new].default, value):
        raise ValueError(
            f"{old}={getattr(args, old)!r} is the old form of {new}, which is set to {current!r}. Keep one."
        )
    setattr(args, new, value)


def _renamed(old: str, kind: type[T], new: str) -> Flag[T]:
    return Flag(old, kind, f"Becomes `{new}`.", lambda args, to: _set(args, old, new, to) if to else None, sets=new)


def _switch_for(old: str, new: str, choice: str) -> Flag[bool]:
    return Flag(old, bool, f"Sets `{new}`.", lambda args, on: _set(args, old, new, choice) if on else None, sets=new)


def _exported(old: str, variable: str) -> Flag[str]:
    return Flag(old, str, f"Sets `{variable}`.", lambda args, value: os.environ.update({variable: os.fspath(value)}))


def _in_fsdp_config(old: str, kind: type[T]) -> Flag[T]:
    def apply(args: TrainingArguments, value: object) -> None:
        config, key = read_settings(args.fsdp_config, "fsdp_config"), old.removeprefix("fsdp_")
        if (other := config.pop(old, config.get(key))) and other != value and not _is_built(args):
            warn_rank_zero(f"fsdp_config {key}={other!r} has no effect: the argument {old}={value!r} wins. Keep one.")
        args.fsdp_config = config | {key: value}

    return Flag(old, kind, "Goes into `fsdp_config`.", apply)


def _in_hub_model_id(old: str, outcome: str) -> Flag[str]:
    def apply(args: TrainingArguments, value: str) -> None:
        organization, name = (getattr(args, f"push_to_hub_{part}") for part in ("organization", "model_id"))
        name = name or os.path.basename(os.path.abspath(args.output_dir or "trainer_output"))
        _set(args, old, "hub_model_id", f"{organization}/{name}" if organization else name)

    return Flag(old, str, outcome, apply)


def _refused(old: str, kind: type[T], when: Callable[[T], bool], outcome: str) -> Flag[T]:
    return Flag(old, kind, outcome, refused=when)


def _warmup_ratio(args: TrainingArguments, ratio: float) -> None:
    if not 0 <= ratio <= 1:
        raise ValueError(f"warmup_ratio={ratio} is not a share of the run. Use 0 to 1, or warmup_steps for a count.")
    if args.warmup_steps >= 1:
        warn_rank_zero(f"warmup_ratio has no effect: warmup_steps={args.warmup_steps:g} wins, as it always did.")
    elif ratio or _is_built(args):
        _set(args, "warmup_ratio", "warmup_steps", min(ratio, 1 - 1e-9))  # 1 would mean one step


def _include_inputs(args: TrainingArguments, on: bool) -> None:
    if on:
        args.include_for_metrics = sorted({*args.include_for_metrics, "inputs"})


_AUTOCAST = "Not needed: mixed precision is always torch's autocast."
FLAGS: tuple[Flag[Any], ...] = (
    Flag("warmup_ratio", float, "Becomes `warmup_steps`, as a fraction.", _warmup_ratio),
    _renamed("evaluation_strategy", str, "eval_strategy"),
    _exported("logging_dir", "TENSORBOARD_LOGGING_DIR"),
    _exported("ray_scope", "RAY_SCOPE"),
    _switch_for("group_by_length", "train_sampling_strategy", "group_by_length"),
    _renamed("per_gpu_train_batch_size", int, "per_device_train_batch_size"),
    _renamed("per_gpu_eval_batch_size", int, "per_device_eval_batch_size"),
    _renamed("no_cuda", bool, "use_cpu"),
    _switch_for("adafactor", "optim", "adafactor"),
    _renamed("torchdynamo", str, "torch_compile_backend"),
    _renamed("use_hpu_graphs", bool, "use_hpu_graphs_for_inference"),
    _in_fsdp_config("fsdp_min_num_params", int),
    _in_fsdp_config("fsdp_transformer_layer_cls_to_wrap", str),
    Flag("include_inputs_for_metrics", bool, "Adds `inputs` to `include_for_metrics`.", _include_inputs),
    _in_hub_model_id("push_to_hub_model_id", "Becomes `hub_model_id`."),
    _in_hub_model_id("push_to_hub_organization", "Becomes the first part of `hub_model_id`."),
    Flag("push_to_hub_token", str, "Becomes `hub_token`.", lambda args, token: setattr(args, "hub_token", token)),
    _switch_for("tpu_metrics_debug", "debug", "tpu_metrics_debug"),
    Flag(
        "overwrite_output_dir",
        bool,
        "Not needed: a run always writes into `output_dir`, and resumes only when told to.",
    ),
    Flag("include_tokens_per_second", bool, "Not needed: logs always give tokens per second."),
    _refused(
        "distribution_strategy",
        str,
        lambda value: value not in ("ddp", "fast_ddp"),
        "Not needed: data parallelism is always torch's DDP.",
    ),
    Flag("ignore_eos", bool, "Not needed: generation is stock transformers', which stops at the end token."),
    Flag("inline_inbuilt_nn_modules", bool, "Not needed: torch always inlines them."),
    Flag("use_compiled_autograd", bool, "Not needed: each compiled block has a compiled backward pass."),
    Flag("half_precision_backend", str, _AUTOCAST),
    Flag("fp16_backend", str, _AUTOCAST),
    Flag("fp16_opt_level", str, _AUTOCAST),
    Flag("use_mps_device", bool, "Not needed: the device is found by itself."),
    Flag("tpu_num_cores", int, "Not needed: all the cores are used."),
    Flag("use_ipex", bool, "Not needed: its optimisations are part of torch."),
    Flag("jit_mode_eval", bool, "Not needed: `torch_compile` covers evaluation."),
    Flag("use_legacy_prediction_loop", bool, "Not needed: there is one prediction loop."),
    _refused(
        "save_safetensors", bool, lambda on: not on, "Weights are always saved as safetensors, so `False` is refused."
    ),
    _refused(
        "past_index",
        int,
        lambda index: index >= 0,
        "Trainer no longer feeds past states back, so 0 or more is refused.",
    ),
    _refused("mp_parameters", str, bool, "SageMaker's model parallelism is not supported, so a value is refused."),
)


def _field(flag: Flag[T]) -> tuple[str, object, object]:
    bare = {"nargs": "?", "const": True} if flag.kind is bool else {}
    return flag.name, flag.kind | None, field(default=None, repr=False, metadata={"help": flag.outcome, **bare})


OldArguments = make_dataclass("OldArguments", map(_field, FLAGS))
OldArguments.__module__ = __name__


_BY_NAME = {flag.name: flag for flag in FLAGS}
_FIXED = ("debug", "fsdp_config", "torch_compile_backend", "use_cpu", "use_hpu_graphs_for_inference")


def _follow(args: TrainingArguments, flag: Flag[Any]) -> None:
    if (value := getattr(args, flag.name)) is None:
        return
    if flag.refused(value):
        raise ValueError(f"{flag.name}={value!r} cannot be used. {flag.outcome} Drop the option.")
    if flag.apply is None:
        warn_rank_zero(f"{flag.name} has no effect. {flag.outcome}")
    else:
        flag.apply(args, value)


def follow_assignment(args: TrainingArguments, name: str, value: object) -> None:
    """An old flag that is set on finished arguments sets its new form, as if that had been assigned."""
    if (flag := _BY_NAME.get(name)) is None or not _is_built(args):
        return
    changed = copy.copy(args)  # so that a refusal leaves the arguments as they were
    vars(changed)[name] = value
    taken_back = flag.apply is not None and getattr(args, name) and (value is None or value is False)
    if taken_back and flag.sets:
        setattr(changed, flag.sets, type(args).__dataclass_fields__[flag.sets].default)
    _follow(changed, flag)
    if (taken_back and not flag.sets) or any(getattr(changed, key) != getattr(args, key) for key in _FIXED):
        raise ValueError(
            f"{name}={value!r} comes too late: its effect is settled when the arguments are built. Pass it to "
            f"{type(args).__name__}(...) instead."
        )
    vars(args).update(vars(changed))


def translate(args: TrainingArguments) -> None:
    for flag in FLAGS:
        _follow(args, flag)
    if isinstance(path := args.deepspeed, os.PathLike) or str(path).endswith(".json") or os.path.isfile(str(path)):
        args.deepspeed = read_settings(args.deepspeed, "deepspeed")
    # optimum-habana's commands leave precision to the DeepSpeed file, where stock insists that the flag agrees.
    if isinstance(args.deepspeed, dict) and args.deepspeed.get("bf16", {}).get("enabled") is True and not args.bf16:
        warn_rank_zero("The DeepSpeed config enables bf16, so bf16 is on.")
        args.bf16 = True
