"""Who this process is in the job, and how ranks agree on small values.

Agreement goes through the job's key-value store, not a collective: it never waits for the device, and a rank that
has failed can leave its reason without waiting for the others.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count
from threading import Timer
from typing import Any

import torch.distributed as dist

from . import mpi
from .messages import logger

_rounds = count()
_FAILURE_GRACE = timedelta(seconds=5)
_PATIENCE_SECONDS = 30


class RankError(RuntimeError):
    """Another rank failed; the message holds its reason."""


def adopt_mpi_variables() -> None:
    """Under plain mpirun, give torch the variables that torchrun would have set."""
    if not (variables := mpi.rank_variables(os.environ)):
        return
    for name, value in variables.items():
        os.environ.setdefault(name, value)
    if "MASTER_ADDR" not in os.environ and os.environ["LOCAL_WORLD_SIZE"] != os.environ["WORLD_SIZE"]:
        raise RuntimeError(
            "mpirun started ranks on several nodes, but MASTER_ADDR is not set, so they cannot find each other. "
            "Add: -x MASTER_ADDR=<the first node's address>"
        )
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")


def connected() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if connected() else int(os.environ.get("RANK", 0))


def launched_ranks() -> int:
    """The size of the job, also before the ranks have connected."""
    return dist.get_world_size() if connected() else int(os.environ.get("WORLD_SIZE", 1))


def world_size() -> int:
    return dist.get_world_size() if connected() else 1


def _post(message: dict[str, Any]) -> tuple[Any, list[str]]:
    store, number = dist.distributed_c10d._get_default_store(), next(_rounds)
    store.set(f"optimum_gaudi/{number}/{rank()}", json.dumps(message))
    if number >= 2:  # every rank has posted the last round, so all have read the one before
        store.delete_key(f"optimum_gaudi/{number - 2}/{rank()}")
    return store, [f"optimum_gaudi/{number}/{other}" for other in range(world_size())]


def exchange(value: Any = None) -> list[Any]:
    """Every rank's JSON-like `value`, in rank order. All ranks must call it."""
    if world_size() == 1:
        return [value]
    values = []
    try:
        store, keys = _post({"value": value})
        for other, key in enumerate(keys):
            message = json.loads(store.get(key))
            if "failure" in message:
                raise RankError(f"Rank {other} failed, so rank {rank()} stops too. {message['failure']}")
            values.append(message["value"])
    except dist.DistError as error:
        raise RankError(f"Rank {rank()} lost contact with another rank; see that rank's output. {error}") from error
    return values


def meet(action: str) -> None:
    """Wait for all ranks, and say why if that takes long."""
    hint = f"[optimum_gaudi] Rank {rank()} is waiting in {action}, which must be called on every rank."
    reminder = Timer(_PATIENCE_SECONDS, logger.warning, [hint])
    reminder.start()
    try:
        exchange()
    finally:
        reminder.cancel()


def from_rank_zero(value: Any) -> Any:
    return exchange(value if rank() == 0 else None)[0]


def share_failure(error: BaseException) -> None:
    """Make the other ranks raise, with this reason, at their next exchange."""
    if world_size() == 1 or isinstance(error, RankError) or getattr(error, "_shared_with_ranks", False):
        return
    error._shared_with_ranks = True  # type: ignore[attr-defined]
    with suppress(dist.DistError):
        store, keys = _post({"failure": f"{type(error).__name__}: {error}"})
        store.wait(keys, _FAILURE_GRACE)  # this process may host the store


@contextmanager
def together() -> Iterator[None]:
    """No rank leaves the block before all have finished it, and if one fails in it, all do."""
    try:
        yield
    except Exception as error:
        share_failure(error)
        raise
    exchange()
