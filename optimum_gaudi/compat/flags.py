"""Training arguments of optimum-habana and transformers 4. This table also generates docs/migration.md."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, make_dataclass
from typing import Any

from ..config_files import read_settings
from ..messages import say

Effect = Callable[[Any, str, Any], None]  # arguments, the old flag's name, its value


@dataclass(frozen=True)
class Flag:
    name: str
    kind: type
    outcome: str
    effect: Effect | None = None  # with none, the outcome is said once
    refused: Callable[[Any], bool] = lambda value: False


def _set(args: Any, old: str, new: str, value: Any) -> None:
    current = getattr(args, new)
    if current not in (type(args).__dataclass_fields__[new].default, value):
        raise ValueError(
            f"{old}={getattr(args, old)!r} is the old form of {new}, which is set to {current!r}. Keep one."
        )
    setattr(args, new, value)


def _becomes(new: str, value: Any = None) -> Effect:
    """The old flag's own value, or `value` when the flag is a switch that is on."""
    return lambda args, old, given: _set(args, old, new, given if value is None else value) if given else None


def _exports(variable: str) -> Effect:
    return lambda args, old, given: os.environ.update({variable: os.fspath(given)})


def _in_fsdp_config(key: str) -> Effect:
    def effect(args: Any, old: str, given: Any) -> None:
        args.fsdp_config = read_settings(args.fsdp_config, "fsdp_config") | {key: given}

    return effect


def _warmup_ratio(args: Any, old: str, ratio: float) -> None:
    if not 0 <= ratio <= 1:
        raise ValueError(f"warmup_ratio={ratio} is not a share of the run. Use 0 to 1, or warmup_steps for a count.")
    if args.warmup_steps >= 1:
        say(f"warmup_ratio has no effect: warmup_steps={args.warmup_steps:g} wins, as it always did.")
    elif ratio:
        _set(args, old, "warmup_steps", min(ratio, 1 - 1e-9))  # 1 would mean one step


def _hub_model(args: Any, old: str, given: str) -> None:
    name = args.push_to_hub_model_id or os.path.basename(os.path.abspath(args.output_dir or "trainer_output"))
    _set(args, old, "hub_model_id", "/".join(filter(None, (args.push_to_hub_organization, name))))


_AUTOCAST = "Not needed: mixed precision is always torch's autocast."
FLAGS = (
    Flag("warmup_ratio", float, "Becomes `warmup_steps`, as a fraction.", _warmup_ratio),
    Flag("evaluation_strategy", str, "Becomes `eval_strategy`.", _becomes("eval_strategy")),
    Flag("logging_dir", str, "Sets `TENSORBOARD_LOGGING_DIR`.", _exports("TENSORBOARD_LOGGING_DIR")),
    Flag("ray_scope", str, "Sets `RAY_SCOPE`.", _exports("RAY_SCOPE")),
    Flag(
        "group_by_length",
        bool,
        "Sets `train_sampling_strategy`.",
        _becomes("train_sampling_strategy", "group_by_length"),
    ),
    Flag(
        "per_gpu_train_batch_size",
        int,
        "Becomes `per_device_train_batch_size`.",
        _becomes("per_device_train_batch_size"),
    ),
    Flag(
        "per_gpu_eval_batch_size", int, "Becomes `per_device_eval_batch_size`.", _becomes("per_device_eval_batch_size")
    ),
    Flag("no_cuda", bool, "Becomes `use_cpu`.", _becomes("use_cpu")),
    Flag("adafactor", bool, "Sets `optim`.", _becomes("optim", "adafactor")),
    Flag("torchdynamo", str, "Becomes `torch_compile_backend`.", _becomes("torch_compile_backend")),
    Flag("use_hpu_graphs", bool, "Becomes `use_hpu_graphs_for_inference`.", _becomes("use_hpu_graphs_for_inference")),
    Flag("fsdp_min_num_params", int, "Goes into `fsdp_config`.", _in_fsdp_config("min_num_params")),
    Flag(
        "fsdp_transformer_layer_cls_to_wrap",
        str,
        "Goes into `fsdp_config`.",
        _in_fsdp_config("transformer_layer_cls_to_wrap"),
    ),
    Flag(
        "include_inputs_for_metrics",
        bool,
        "Adds `inputs` to `include_for_metrics`.",
        lambda args, old, on: setattr(
            args, "include_for_metrics", sorted({*args.include_for_metrics, *["inputs"] * on})
        ),
    ),
    Flag("push_to_hub_model_id", str, "Becomes `hub_model_id`.", _hub_model),
    Flag("push_to_hub_organization", str, "Becomes the first part of `hub_model_id`.", _hub_model),
    Flag("push_to_hub_token", str, "Becomes `hub_token`.", lambda args, old, token: setattr(args, "hub_token", token)),
    Flag("tpu_metrics_debug", bool, "Sets `debug`.", _becomes("debug", "tpu_metrics_debug")),
    Flag(
        "overwrite_output_dir",
        bool,
        "Not needed: a run always writes into `output_dir`, and resumes only when told to.",
    ),
    Flag("include_tokens_per_second", bool, "Not needed: logs always give tokens per second."),
    Flag(
        "distribution_strategy",
        str,
        "Not needed: data parallelism is always torch's DDP.",
        None,
        lambda v: v not in ("ddp", "fast_ddp"),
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
    Flag(
        "save_safetensors",
        bool,
        "Weights are always saved as safetensors, so `False` is refused.",
        None,
        lambda v: not v,
    ),
    Flag(
        "past_index", int, "Trainer no longer feeds past states back, so 0 or more is refused.", None, lambda v: v >= 0
    ),
    Flag("mp_parameters", str, "SageMaker's model parallelism is not supported, so a value is refused.", None, bool),
)


def _field(flag: Flag) -> Any:
    bare = {"nargs": "?", "const": True} if flag.kind is bool else {}
    return flag.name, flag.kind | None, field(default=None, repr=False, metadata={"help": flag.outcome, **bare})


OldArguments = make_dataclass("OldArguments", map(_field, FLAGS))
OldArguments.__module__ = __name__


def translate(args: Any) -> None:
    for flag in FLAGS:
        if (value := getattr(args, flag.name)) is None:
            continue
        if flag.refused(value):
            raise ValueError(f"{flag.name}={value!r} cannot be used. {flag.outcome} Drop the option.")
        if flag.effect is None:
            say(f"{flag.name} has no effect. {flag.outcome}")
        else:
            flag.effect(args, flag.name, value)
    if (
        isinstance(args.deepspeed, os.PathLike)
        or str(args.deepspeed).endswith(".json")
        or os.path.isfile(str(args.deepspeed))
    ):
        args.deepspeed = read_settings(args.deepspeed, "deepspeed")
    # optimum-habana's commands leave precision to the DeepSpeed file, where stock insists that the flag agrees.
    if isinstance(args.deepspeed, dict) and args.deepspeed.get("bf16", {}).get("enabled") is True and not args.bf16:
        say("The DeepSpeed config enables bf16, so bf16 is on.")
        args.bf16 = True
