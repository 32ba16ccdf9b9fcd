"""Completes the arguments: chooses the device, translates spellings, and refuses what cannot work together."""

import os
from typing import TYPE_CHECKING

import torch
from transformers.training_args import OptimizerNames
from transformers.utils import is_torch_hpu_available, is_torch_xla_available

from .. import ranks
from ..devices import device_for, hpu_process
from ..devices.xla import start_spmd
from ..fp8.recipe import FIRST_RELEASE, Recipe
from ..layouts import zero
from ..layouts.optimizers import require_step_after_backward
from ..loading.pretrained import LoadingPlan, set_loading_plan
from ..messages import warn_rank_zero
from . import DeviceSettings
from .files import require_count
from .fsdp import FsdpOptions, normalize_fsdp
from .old_flags import translate
from .sizes import check_budget

if TYPE_CHECKING:
    from ..training_args import GaudiArgumentsMixin

_SINCE_FIRST_RELEASE = "_has_cheap_fp8_defaults"  # the arguments that it pickled lack this attribute
_FP8_OPTIONS = ("flash_attention_fp8", "minimize_memory")
_COMPILE_OPTIONS = (
    "allow_unspec_int_on_nn_module",
    "cache_size_limit",
    "compile_dynamic",
    "compile_from_sec_iteration",
    "use_regional_compilation",
)


def before_connecting(args: "GaudiArgumentsMixin") -> None:
    """What must be decided before stock's own set-up connects the ranks."""
    ranks.export_mpi_variables()
    translate(args)
    _choose_device(args)
    on_hpu = is_torch_hpu_available() and not args.use_cpu
    settle(args, on_hpu)
    if args.deepspeed:
        zero.check_launch()
    if on_hpu:
        hpu_process.contain_deepspeed(bool(args.deepspeed) or args.full_determinism)
        hpu_process.acquire_card()


def settle(args: "GaudiArgumentsMixin", on_hpu: bool) -> None:
    """What needs neither a device nor other ranks. The old flags must have been translated."""
    vars(args)[_SINCE_FIRST_RELEASE] = True
    prefers_version_1 = on_hpu and args.tensor_parallel_size == 1
    args.fsdp, args.fsdp_config = normalize_fsdp(args.fsdp, args.fsdp_config, prefers_version_1)
    _validate(args)


def require_divisors(args: "GaudiArgumentsMixin", devices: int) -> None:
    for name in ("tensor_parallel_size", "context_parallel_size"):
        if devices % (size := getattr(args, name)):
            raise ValueError(
                f"{name}={size} does not divide this job's {devices} device(s). Choose a divisor, or start a "
                f"multiple of {size} ranks: gaudi-spawn --world_size {size} script.py"
            )


def device_settings(args: "GaudiArgumentsMixin") -> DeviceSettings:
    non_blocking = args.non_blocking_data_copy or getattr(args.accelerator_config, "non_blocking", False)
    return DeviceSettings.read(args, non_blocking_data_copy=non_blocking, deepspeed=args.deepspeed_plugin is not None)


def fp8_recipe(args: "GaudiArgumentsMixin") -> Recipe:
    return Recipe.from_config(args.fp8_config, None if _SINCE_FIRST_RELEASE in vars(args) else FIRST_RELEASE)


def _validate(args: "GaudiArgumentsMixin") -> None:
    if isinstance(args.shape_buckets, list | tuple):
        for length in args.shape_buckets:
            require_count(length, "shape_buckets", 0)
        args.shape_buckets = sorted(filter(None, args.shape_buckets))
    elif args.shape_buckets not in (None, True, False):
        raise ValueError(f"shape_buckets={args.shape_buckets!r} is not a list of lengths. Pass one, as in [128, 512].")
    _warn_if_idle(args, "fp8", args.fp8, _FP8_OPTIONS if args.fp8_frozen_weights else ("fp8_config", *_FP8_OPTIONS))
    Recipe.from_config(args.fp8_config)
    if isinstance(args.fp8_config, os.PathLike):
        args.fp8_config = os.fspath(args.fp8_config)
    if args.fsdp and args.deepspeed:
        raise ValueError("fsdp and deepspeed are both set, and each would shard the model. Keep one of them.")
    if args.fsdp and args.fp16:
        raise ValueError("fp16=True does not go with fsdp: its loss scaler sees only one rank's shard. Use bf16=True.")
    options = FsdpOptions.read(args)
    if options and options.activation_checkpointing:
        args.activation_checkpointing = True
    if (size := args.tensor_parallel_size) > 1 and (options is None or options.version == 1):
        raise ValueError(
            f"tensor_parallel_size={size} works on top of FSDP version 2. Pass fsdp=True, and no version of 1."
        )
    if (size := args.context_parallel_size) > 1:
        _refuse(f"context_parallel_size={size}", _against_cutting_rows(args))
    if args.fp8_frozen_weights:
        _refuse("fp8_frozen_weights=True", _against_storing_bytes(args))
    if args.memory_budget is not None:
        check_budget(args.memory_budget)
        _refuse(f"memory_budget={args.memory_budget!r}", _against_budget(args))
    if args.fsdp and args.parallelism_config is not None:
        raise ValueError(
            "parallelism_config does not go with fsdp here, as the trainer builds the mesh. Use tensor_parallel_size, "
            "context_parallel_size or fsdp='hybrid_shard'."
        )


def _against_cutting_rows(args: "GaudiArgumentsMixin") -> dict[str, object]:
    graphs = "a replayed graph cannot follow the ranks' exchanges"
    return {
        "tensor_parallel_size: both would divide the heads": args.tensor_parallel_size > 1,
        "parallelism_config: the trainer arranges the ranks itself": args.parallelism_config is not None,
        f"use_hpu_graphs_for_training: {graphs}": args.use_hpu_graphs_for_training,
        f"use_hpu_graphs_for_inference: {graphs}": args.use_hpu_graphs_for_inference,
        "flash_attention_fp8: its scales would change when a part of a row is recomputed": args.flash_attention_fp8,
        "XLA: one process drives all its devices": is_torch_xla_available(),
    }


def _against_storing_bytes(args: "GaudiArgumentsMixin") -> dict[str, object]:
    return {
        "deepspeed: its engine casts and saves the frozen weights itself, which DDP and fsdp do not": args.deepspeed,
        "tensor_parallel_size: it cuts a weight by rows or columns, and not as bytes": args.tensor_parallel_size > 1,
        "fsdp and fp16_full_eval, or bf16_full_eval without bf16: it would cast the floats that carry the bytes": (
            args.fsdp and (args.fp16_full_eval or (args.bf16_full_eval and not args.bf16))
        ),
        "XLA: its compiler cannot read one dtype's bytes as another's": is_torch_xla_available(),
    }


def _against_budget(args: "GaudiArgumentsMixin") -> dict[str, object]:
    return {
        "use_hpu_graphs_for_training: a recorded graph holds its own memory": args.use_hpu_graphs_for_training,
        "parallelism_config: the plan does not know its layouts": args.parallelism_config is not None,
        "XLA: its compiler plans the memory itself": is_torch_xla_available(),
    }


def _refuse(option: str, conflicts: dict[str, object]) -> None:
    """Each key names a setting and the reason against it, and its value says whether that setting is on."""
    for conflict in filter(conflicts.get, conflicts):
        raise ValueError(f"{option} does not go with {conflict}. Keep one of them.")


def _warn_if_idle(args: "GaudiArgumentsMixin", parent: str, on: bool, children: tuple[str, ...]) -> None:
    if not on and (idle := [name for name in children if getattr(args, name)]):
        warn_rank_zero(f"These options have no effect without {parent}=True: {', '.join(idle)}.")


def _choose_device(args: "GaudiArgumentsMixin") -> None:
    hpu = not args.use_cpu and is_torch_hpu_available()
    if is_torch_xla_available() and (args.use_cpu or hpu or args.use_habana):
        raise RuntimeError(
            f"This run is meant for the {'CPU' if args.use_cpu else 'HPU'}, but transformers always takes XLA once "
            "torch_xla is installed. Set USE_TORCH_XLA=0 before Python starts."
        )
    if args.use_cpu:
        return
    if args.use_habana and not hpu:
        raise RuntimeError(
            "use_habana=True, but there is no HPU: the Gaudi software (habana_frameworks) is not installed or sees "
            "no card (gaudi-doctor says which). Run in Intel's Gaudi image, or add use_cpu=True (--use_cpu) to "
            "rehearse on the CPU."
        )
    if hpu:
        args.use_cpu = args.use_habana is False
    elif is_torch_xla_available():
        start_spmd()
    elif not torch.accelerator.is_available() and (
        "LOCAL_RANK" in os.environ or ranks.launched_ranks() > 1 or args.bf16 or args.bf16_full_eval
    ):
        args.use_cpu = True  # without it, stock lets each CPU rank train alone, and refuses bf16


def after_connecting(args: "GaudiArgumentsMixin") -> None:
    """What depends on the device that stock's set-up chose."""
    device = device_for(args.device, device_settings(args))
    device.check()
    _warn_if_idle(args, "torch_compile", device.compiles, _COMPILE_OPTIONS)
    require_divisors(args, device.count)
    require_step_after_backward(OptimizerNames(args.optim).value)
    options, plugin, on_cpu = FsdpOptions.read(args), args.deepspeed_plugin, args.device.type == "cpu"
    if plugin is not None and on_cpu:
        zero.connect_on_cpu()
    zero3 = plugin.hf_ds_config if plugin is not None and plugin.zero_stage == 3 else None
    if args.use_zero3_leaf_promotion and zero3 is None:
        warn_rank_zero("use_zero3_leaf_promotion has no effect without DeepSpeed ZeRO-3.")
    rank_zero_only = options.rank_zero_loading if options else bool(zero3 or args.fp8_frozen_weights)
    set_loading_plan(LoadingPlan(rank_zero_only, on_cpu, zero3, args.fp8_frozen_weights))
