"""A card serves one process, so pytest keeps one for its own tests and leaves the others to the processes it starts."""

import os
import sys
import tempfile

import pytest

VISIBLE = "HABANA_VISIBLE_MODULES"
spare = None  # how many cards the children have; None off the HPU


def keep_one_card():
    """Takes the last card, and leaves the environment as the children need it."""
    global spare
    import torch

    from optimum_gaudi.devices.hpu_process import acquire_card, contain_deepspeed

    contain_deepspeed(deterministic=False)  # before a fixture's `save_pretrained` imports it
    os.environ.pop("HLS_MODULE_ID", None)
    spare = torch.hpu.device_count() - 1
    # With fewer than 8 cards their ids are unknown. With no list, the bridge takes any free card.
    if listed := os.environ.get(VISIBLE) or ("0,1,2,3,4,5,6,7" if spare == 7 else ""):
        *others, os.environ["HLS_MODULE_ID"] = listed.split(",")
        spare = len(others) if len(others) < 2 else len(others) // 2 * 2  # Gaudi 3 refuses 3, 5 or 7 modules
    acquire_card()
    os.environ.pop("HLS_MODULE_ID", None)
    if listed and spare:
        os.environ[VISIBLE] = ",".join(others[:spare])
    torch.hpu.set_device = lambda device: None  # stock's call would set HLS_MODULE_ID again, for children to inherit


def for_nodes(ranks, per_node, own_machine):
    """Each pretended node's variables. Its ranks count from 0 again, so it needs a list of its own."""
    nodes = [{} for _ in range(0, ranks, per_node)]
    if spare is None:
        return nodes
    if ranks > spare:
        pytest.skip(f"needs {ranks} card(s) besides pytest's own, and has {spare}")
    if machine := os.environ.get("HPUSIM_MACHINE"):
        machine = tempfile.mkdtemp(dir=machine) if own_machine else machine
        nodes = [{"HPUSIM_MACHINE": machine} for _ in nodes]
    if VISIBLE in os.environ:
        modules = os.environ[VISIBLE].split(",")
        for index, node in enumerate(nodes):
            node[VISIBLE] = ",".join(modules[index * per_node :][:per_node] if len(nodes) > 1 else modules)
    return nodes


def choose_own():
    """In a forked rank: what the bridge does when a real rank imports it."""
    os.environ.pop("HLS_MODULE_ID", None)
    if hccl := sys.modules.get("habana_frameworks.torch.distributed.hccl"):
        hccl.initialize_distributed_hpu()
