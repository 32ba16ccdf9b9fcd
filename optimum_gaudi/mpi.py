"""Turns Open MPI's description of a rank into torch's. The launcher uses it too, so it does not import torch."""

import ipaddress
from collections.abc import Mapping

_NAMES = {"WORLD_SIZE": "SIZE", "RANK": "RANK", "LOCAL_RANK": "LOCAL_RANK", "LOCAL_WORLD_SIZE": "LOCAL_SIZE"}


def rank_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that torchrun would have set for this rank. Empty unless mpirun started it."""
    if "OMPI_COMM_WORLD_SIZE" not in environment:
        return {}
    return {ours: environment[f"OMPI_COMM_WORLD_{theirs}"] for ours, theirs in _NAMES.items()}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
