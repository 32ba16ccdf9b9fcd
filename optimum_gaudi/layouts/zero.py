"""DeepSpeed ZeRO. Stock Trainer builds its engine; this brings the weights to it and reads them back."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from accelerate import Accelerator
from accelerate.utils import DeepSpeedPlugin
from torch import nn
from torch.optim import Optimizer

from .. import ranks
from ..devices.base import Device
from ..internals.names import DEEPSPEED_NAMES, check_names
from ..internals.zero import (
    disable_deepspeed_op,
    forget_zero3_engine,
    in_use_under_zero3,
    is_zero3_parameter,
    whole_shape,
)
from ..loading.host_memory import releasing_freed_memory
from ..loading.transfer import agree_on_model, warn_of_private_copies
from ..messages import warn_rank_zero
from ..settings import LayoutSettings
from ..structure import find_blocks, unique_tensors
from .appearance import refuse_copies
from .base import Layout
from .lockstep import Lockstep
from .optimizers import require_elementwise
from .paths import branches, forks, later_blocks, optional_weights
from .pieces import local
from .quantized import carry_as

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


def check_launch() -> None:
    if "LOCAL_RANK" not in os.environ:
        raise RuntimeError(
            "deepspeed is set, but this process was not started by a launcher, so it has no rank. "
            "Start it with: gaudi-spawn --world_size N script.py"
        )


def connect_on_cpu() -> None:
    """accelerate 1.16 connects CPU ranks without telling DeepSpeed, whose ZeRO-3 then sees a job of one rank."""
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    import deepspeed

    # DeepSpeed 0.20 compiles this optional speed-up on first use, and an interrupted build hangs every later run.
    disable_deepspeed_op("deepspeed_shm_comm")
    deepspeed.init_distributed("gloo")


_SAME_PATH = (
    "DeepSpeed needs every rank to run the same weights. Use fsdp=True (FSDP2) or DDP, which allow this, or give "
    "every batch the same kinds of input."
)


class Zero(Layout):
    storage = "deepspeed"

    def __init__(self, settings: LayoutSettings, device: Device, plugin: DeepSpeedPlugin) -> None:
        super().__init__(settings, device)
        check_names(DEEPSPEED_NAMES)
        self.plugin, self.shards_weights = plugin, plugin.zero_stage == 3
        self.meets_each_pass = plugin.zero_stage > 1
        self.no_compile_reason = "ZeRO-3 gathers weights in hooks inside each block" if self.shards_weights else None
        self.trained: dict[str, nn.Parameter] = {}  # until the warning that one was not used
        self.used: set[torch.Tensor] = set()  # in this step
        self.recorder: Lockstep | None = None
        self.frozen_engine: DeepSpeedEngine | None = None  # it takes its hooks with it when it is freed

    def describe(self) -> str:
        return f"DeepSpeed ZeRO-{self.plugin.zero_stage} over {ranks.world_size()} ranks"

    @releasing_freed_memory()
    def distribute(self, model: nn.Module, placeholders: bool, accelerator: Accelerator) -> nn.Module:
        self.state_keys = list(model.state_dict())
        carry_as(model, self._dtype(), self.device.torch_device)
        if self.plugin.zero_stage == 3:
            self._partition(model)
            refuse_copies(model, "ZeRO-3")
        elif placeholders:
            self._replicate(model)
        if ranks.world_size() > 1 and self.plugin.zero_stage and (exits := forks(model)):
            self._require_same_path(model, exits)
        return model

    def distribute_frozen(self, model: nn.Module, placeholders: bool, accelerator: Accelerator) -> nn.Module:
        self.frozen_engine = self._engine_without_optimizer(self.distribute(model, placeholders, accelerator))
        return model

    @contextmanager
    def running_early(self, model: nn.Module) -> Iterator[None]:
        self.device.place(model)
        engine = self._engine_without_optimizer(model) if self.shards_weights else None
        try:
            yield
        finally:
            if engine is not None:
                engine.optimizer.partition_all_parameters()
                engine.destroy()
                forget_zero3_engine(model)

    def _engine_without_optimizer(self, model: nn.Module) -> "DeepSpeedEngine":
        """Its hooks gather the weights, so the model is called as it was before."""
        import deepspeed

        config, training = self.plugin.deepspeed_config, model.training
        kept = {
            section: {key: value for key, value in config[section].items() if value != "auto"}
            for section in ("zero_optimization", "bf16", "fp16", "torch_autocast")
            if section in config
        }
        kept["zero_optimization"].pop("offload_optimizer", None)
        engine = deepspeed.initialize(model=model, config=kept | {"train_micro_batch_size_per_gpu": 1})[0]
        model.train(training)
        return engine

    def _require_same_path(self, model: nn.Module, exits: list[nn.Module]) -> None:
        from deepspeed.utils import z3_leaf_module

        lockstep, optional = Lockstep(model, _SAME_PATH), optional_weights(model)
        if any(weight.requires_grad or self.plugin.zero_stage == 3 for weight in optional.values()):
            warn_rank_zero(
                f"A batch can skip parts of this model, such as '{next(iter(optional))}'. The run will stop if that "
                f"happens on some ranks only. {_SAME_PATH}"
            )
        if self.plugin.zero_stage < 3:
            trained = (m for m in model.modules() if any(w.requires_grad for w in m.parameters(recurse=False)))
            lockstep.record(trained)
            self.recorder = lockstep
            return
        at_once = {module for leaf in filter(z3_leaf_module, model.modules()) for module in leaf.modules()}
        exits, later = [fork for fork in exits if fork not in at_once], later_blocks(model)
        lockstep.compare_at((part for fork in exits for part in branches(fork) if part not in later), exits)

    def _partition(self, model: nn.Module) -> None:
        import deepspeed

        dtypes = agree_on_model(model)
        warn_of_private_copies(model)
        if self.settings.use_zero3_leaf_promotion:
            deepspeed.utils.set_z3_leaf_modules(model, list({type(block) for block in find_blocks(model)}))
        # One parameter at a time: to the device, broadcast from rank 0, partitioned.
        config, first = self.plugin.hf_ds_config, None
        for name, weight in model.named_parameters():
            if is_zero3_parameter(weight):
                continue
            dtype = self._dtype() if weight.is_floating_point() else dtypes[name]
            weight.data = weight.data.to(self.device.torch_device, dtype, copy=True)
            if first is None:
                first = weight
                deepspeed.zero.Init(module=nn.ParameterList([first]), config_dict_or_path=config.config, dtype=dtype)
            else:
                first.convert_to_zero_parameters([weight])  # type: ignore[attr-defined]
        self.device.place(model)
        self.load_from_rank_zero(model, {name: t for name, t in unique_tensors(model).items() if name not in dtypes})

    def _dtype(self) -> torch.dtype:
        config = self.plugin.hf_ds_config
        formats = {"bf16": torch.bfloat16, "fp16": torch.float16}
        return next((dtype for name, dtype in formats.items() if config.is_true(f"{name}.enabled")), torch.float32)

    def before_optimizer(self, model: nn.Module, wrapped: nn.Module, accelerator: Accelerator) -> None:
        if wrapped is not model:
            raise ValueError(
                "This trainer has trained or evaluated under DeepSpeed already, and its engine cannot start another "
                "run. Evaluate first with eval_on_start=True, and train further with a new trainer and a model "
                "loaded afresh. Or use fsdp=True (FSDP2) or DDP."
            )

    def gather_with_model(self, model: nn.Module, layer: nn.Module) -> None:
        """ZeRO-3 would find that out in mid-pass, which fails after a probe or a roll-out has set its plan."""
        import deepspeed

        for weight in layer.parameters():
            if is_zero3_parameter(weight):
                deepspeed.zero.register_external_parameter(model, weight)

    def steps_plain_fp32(self, parameters: list[nn.Parameter]) -> bool:
        """Each stage hands the optimizer flat fp32 copies, which are on the host if it is offloaded."""
        on_device = self.plugin.offload_optimizer_device in (None, "none")
        return on_device if self.plugin.zero_stage else super().steps_plain_fp32(parameters)

    def check_optimizer(self, optimizer: Optimizer) -> None:
        if self.plugin.zero_stage:
            require_elementwise(optimizer, f"ZeRO-{self.plugin.zero_stage}")

    def after_optimizer(self, wrapped: nn.Module, parameters: list[nn.Parameter], max_norm: float) -> None:
        """DeepSpeed keeps fp32 copies of its own, so weights of 16 bits need no warning."""
        self.trained = {name: weight for name, weight in wrapped.named_parameters() if weight.requires_grad}
        for weight in parameters:
            weight.register_post_accumulate_grad_hook(self.used.add)
        if self.recorder:
            vars(wrapped)["backward"] = partial(self._checked_backward, self.recorder, cast("DeepSpeedEngine", wrapped))

    def _checked_backward(
        self, recorder: Lockstep, engine: "DeepSpeedEngine", *positional: object, **keywords: object
    ) -> object:
        as_they_come = self.plugin.zero_stage == 2 or engine.zero_overlap_comm()
        if as_they_come or engine.is_gradient_accumulation_boundary():
            recorder.compare_records(in_order=as_they_come)
        return type(engine).backward(engine, *positional, **keywords)

    def finish_gradients(self) -> None:
        if unused := [name.removeprefix("module.") for name, w in self.trained.items() if w not in self.used]:
            self.trained = {}
            warn_rank_zero(
                f"'{unused[0]}' and {len(unused) - 1} more trained weights got no gradient in this step. One process "
                "would leave them alone, but DeepSpeed applies weight decay and momentum to them. Freeze those that "
                "are never used, or use fsdp=True (FSDP2) or DDP."
            )
        self.used.clear()

    def gathered_bytes(self, model: nn.Module) -> int:
        return sum(whole_shape(weight).numel() * weight.element_size() for weight in _absent(model))

    @contextmanager
    def keeping_gathered(self, model: nn.Module) -> Iterator[None]:
        import deepspeed

        absent = _absent(model)
        with deepspeed.zero.GatheredParameters(absent), in_use_under_zero3(absent):
            yield

    def load_full(self, name: str, target: torch.Tensor, whole: torch.Tensor) -> None:
        import deepspeed

        with deepspeed.zero.GatheredParameters([target], modifier_rank=0):
            local(target).copy_(whole)

    def gather_full(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        import deepspeed

        with deepspeed.zero.GatheredParameters([tensor]):
            return tensor.detach().clone()

    def full_shape(self, name: str, tensor: torch.Tensor) -> torch.Size:
        return whole_shape(tensor)


def _absent(model: nn.Module) -> list[torch.Tensor]:
    """The other weights are small enough to stay whole, or the caller has gathered them."""
    return [weight for weight in model.parameters() if is_zero3_parameter(weight) and not weight.numel()]
