"""How the ranks are arranged: copies of the model x shards of a copy x parts of a layer."""

import os

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from .. import ranks


def build_mesh(device_type: str, hybrid: bool, tensor_parallel: int = 1) -> DeviceMesh:
    """With accelerate's axis names, by which it hands out batches. Hybrid sharding keeps each copy on one node."""
    total = ranks.world_size()
    per_copy = max(ranks.all_gather_json("node sizes", int(os.environ.get("LOCAL_RANK", 0)))) + 1 if hybrid else total
    if total % per_copy:
        raise ValueError(
            f"Hybrid sharding needs nodes of one size, but {total} ranks do not divide into nodes of {per_copy}. "
            "Start the same number of ranks on each node, or use full_shard."
        )
    if per_copy % tensor_parallel:
        raise ValueError(
            f"tensor_parallel_size={tensor_parallel} does not divide the {per_copy} ranks that hold one copy of the "
            "model. Choose a divisor."
        )
    sizes = {"dp_replicate": total // per_copy, "dp_shard": per_copy // tensor_parallel, "tp": tensor_parallel}
    sizes = {axis: size for axis, size in sizes.items() if size > 1 or axis == "dp_shard"}
    return init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def build_context_mesh(device_type: str, size: int) -> DeviceMesh:
    """Neighbouring ranks share rows. Their axis is named "tp", since along that one accelerate repeats a batch."""
    return init_device_mesh(device_type, (ranks.world_size() // size, size), mesh_dim_names=("dp_shard", "tp"))


def position(mesh: DeviceMesh, axis: str) -> tuple[int, int]:
    """The length of an axis, and this rank's place on it."""
    return (mesh[axis].size(), mesh.get_local_rank(axis)) if axis in (mesh.mesh_dim_names or ()) else (1, 0)


def data_mesh(mesh: DeviceMesh) -> DeviceMesh:
    return mesh[tuple(axis for axis in mesh.mesh_dim_names or () if axis != "tp")]


def gather_once_per_copy(accelerator: Accelerator, tp_size: int, data: object) -> object:
    """`gather_for_metrics` for a job in which neighbouring ranks work on the same batch."""
    state = accelerator.gradient_state
    real = state.remainder if state.end_of_dataloader and state.remainder > 0 else None

    def distinct(gathered: torch.Tensor) -> torch.Tensor:
        return torch.cat(gathered.chunk(ranks.world_size())[::tp_size])[:real]

    return recursively_apply(distinct, accelerator.gather(data))
