"""`hccl` is gloo on loopback. It is registered for hpu alone, so CPU tensors are refused."""

import os

import torch.distributed as dist

_FROM_MPI = {
    "WORLD_SIZE": "OMPI_COMM_WORLD_SIZE",
    "RANK": "OMPI_COMM_WORLD_RANK",
    "LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_RANK",
}


def _all_set(names):
    return all(name in os.environ for name in names)


def _choose_card(local_rank):
    card = str(local_rank)
    if "HABANA_VISIBLE_MODULES" in os.environ:
        visible = os.environ["HABANA_VISIBLE_MODULES"].split(",")
        assert local_rank < len(visible), f"HABANA_VISIBLE_MODULES={visible} has no card for local rank {local_rank}"
        card = visible[local_rank]
    os.environ["HLS_MODULE_ID"] = card


def initialize_distributed_hpu(world_size=None, rank=None, local_rank=None):
    """Edits the environment and nothing else: `init_process_group` is still needed."""
    if not _all_set(_FROM_MPI) and _all_set(_FROM_MPI.values()):
        os.environ.update({name: os.environ[source] for name, source in _FROM_MPI.items()})
        os.environ.setdefault("MASTER_ADDR", "localhost")
        os.environ.setdefault("MASTER_PORT", "12345")
    if None in (world_size, rank, local_rank):
        if not _all_set(_FROM_MPI):
            return 1, -1, -1
        world_size, rank, local_rank = (int(os.environ[name]) for name in _FROM_MPI)
    if world_size > 1 and "HLS_MODULE_ID" not in os.environ:
        _choose_card(local_rank)
    return world_size, rank, local_rank


def _create_backend(group, backend_options):
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = group.timeout
    return dist.ProcessGroupGloo(group.store, group.group_rank, group.group_size, options)


dist.Backend.register_backend("hccl", _create_backend, extended_api=True, devices=["hpu"])
initialize_distributed_hpu()
