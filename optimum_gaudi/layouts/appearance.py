"""What the user's code finds when it looks at a sharded model: what it built, or else a clear error."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import NoReturn
from unittest import mock

import torch
from accelerate import FullyShardedDataParallelPlugin
from torch import nn

from ..messages import warn_rank_zero
from ..settings.fsdp import FsdpOptions

_SAVE_MODEL = "Call trainer.save_model(folder) on every rank, and load that folder to merge or upload it."


class _Shaped(nn.Parameter):
    """Tells Python its whole shape. Its values, and what torch computes from them, are still this rank's piece."""

    whole: torch.Tensor  # on the meta device

    def __getattribute__(self, name: str) -> object:
        if name in ("shape", "size", "ndim", "dim", "ndimension", "numel", "nelement"):
            return getattr(self.whole, name)
        return super().__getattribute__(name)


@contextmanager
def showing_shapes(shapes: Mapping[torch.Tensor, torch.Size]) -> Iterator[None]:
    flattened = [weight for weight, shape in shapes.items() if type(weight) is nn.Parameter and weight.shape != shape]
    for weight in flattened:
        weight.__class__, vars(weight)["whole"] = _Shaped, torch.empty(shapes[weight], device="meta")
    try:
        yield
    finally:
        for weight in flattened:
            weight.__class__ = nn.Parameter
            del vars(weight)["whole"]


def keep_class_name(module: nn.Module, original: type) -> None:
    """FSDP2 gives a module a subclass. transformers finds a model's code, and its kind of loss, by these names."""
    for name in ("__name__", "__qualname__", "__module__"):
        setattr(type(module), name, getattr(original, name))


def refuse_copies(model: nn.Module, layout_name: str) -> None:
    for module in model.modules():
        vars(module)["__deepcopy__"] = partial(_refuse_copy, layout_name)


def _refuse_copy(layout_name: str, memo: object) -> NoReturn:
    raise ValueError(
        f"copy.deepcopy cannot copy this model, since under {layout_name} each rank holds only a piece of its "
        "weights. Load a second model for a teacher or a reference. For a running average of the weights, train "
        "without sharding (DDP)."
    )


def refuse_whole_weight_methods(model: nn.Module, cure: str = _SAVE_MODEL) -> None:
    for method in filter(partial(hasattr, model), ("save_pretrained", "merge_and_unload")):
        setattr(model, method, partial(_only_with_whole_weights, method, cure, getattr(model, method)))


def _only_with_whole_weights(
    name: str, cure: str, method: Callable[..., object], *positional: object, **keywords: object
) -> object:
    if keywords.get("state_dict") is None:
        raise RuntimeError(
            f"{name} cannot work on this model, since each rank holds only a piece of its weights. {cure}"
        )
    return method(*positional, **keywords)


class PluginView:
    """`accelerator.state.fsdp_plugin`, for scripts that read or set it. The trainer shards by `fsdp_config` alone."""

    def __init__(self, options: FsdpOptions) -> None:
        strategy = "FULL_SHARD" if options.reshard_after_forward else "SHARD_GRAD_OP"
        with mock.patch.dict(os.environ, clear=True):  # it reads and sets variables that steer from_pretrained
            self.plugin = FullyShardedDataParallelPlugin(
                fsdp_version=options.version,
                reshard_after_forward=options.reshard_after_forward if options.version == 2 else strategy,
                cpu_offload=options.cpu_offload,
                auto_wrap_policy=options.wrap_policy,  # type: ignore[arg-type]
                transformer_cls_names_to_wrap=list(options.wrap_classes) or None,
                min_num_params=options.min_num_params,
                state_dict_type="FULL_STATE_DICT",
            )
        self.built = dict(vars(self.plugin))

    def warn_of_changes(self) -> None:
        if changed := [name for name, value in vars(self.plugin).items() if self.built.get(name) is not value]:
            warn_rank_zero(
                f"Setting {', '.join(changed)} on accelerator.state.fsdp_plugin has no effect. The trainer shards as "
                "fsdp_config says, and needs no special policy for adapters."
            )
