"""torch's process groups and DDP, and accelerate."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch.distributed as dist
from accelerate import Accelerator, DistributedType
from accelerate.state import AcceleratorState
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..overrides import override


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def collectives_started() -> list[int] | None:
    """In each of this rank's groups. None if the backend does not count them."""
    try:
        groups = dist.distributed_c10d._world.pg_names
        return [group._get_sequence_number_for_group() for group in groups]  # type: ignore[attr-defined]
    except RuntimeError:
        return None


def ignored_by_ddp(model: nn.Module) -> list[str]:
    return list(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def hiding_from_ddp(model: nn.Module, names: list[str]) -> AbstractContextManager[None]:
    """For a DDP wrapper that is built meanwhile. It also spells the model's own parameters with a dot in front."""
    dotted = [f".{name}" for name in names if "." not in name]
    return override(model, "_ddp_params_and_buffers_to_ignore", [*ignored_by_ddp(model), *names, *dotted])


@contextmanager
def replace_dealing(shard: object, indices: Callable[[], Iterator[list[int]]]) -> Iterator[None]:
    """Have a `BatchSamplerShard` give these batches. Whatever holds it, or asks it for its length, is unaffected."""
    with override(shard, "_iter_with_no_split", indices), override(shard, "_iter_with_split", indices):
        yield


def set_loader_mesh(accelerator: Accelerator, mesh: DeviceMesh | None) -> None:
    """accelerate keeps one mesh for the process, where another trainer may have put its own."""
    vars(accelerator)["_prepare_device_mesh"] = partial(_loader_mesh, accelerator.state, mesh)


def _loader_mesh(state: AcceleratorState, own: DeviceMesh | None) -> DeviceMesh | None:
    mesh = own if own is not None or state.parallelism_config is None else state.device_mesh
    return getattr(state, "ds_device_mesh", mesh) if state.distributed_type == DistributedType.DEEPSPEED else mesh


def forget_accelerate(model: nn.Module) -> None:
    vars(model).pop("_is_accelerate_prepared", None)


def forget_fsdp_plugin() -> None:
    AcceleratorState._shared_state.pop("fsdp_plugin", None)
