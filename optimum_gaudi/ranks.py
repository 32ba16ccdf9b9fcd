"""Who this process is in the job, and how ranks agree on small values.

Values travel through the job's key-value store, not in a collective. So agreeing never waits for the device, and a
rank that has failed can leave its reason without waiting for the others.

All ranks must make the same calls in the same order. Each call has a label, such as "save_model", so ranks that
reach different calls get an error instead of each other's values.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from itertools import count
from threading import Timer
from typing import TypeVar, cast

import torch.distributed as dist

from . import mpi
from .internals.distributed import default_store
from .messages import logger

T = TypeVar("T")
A = TypeVar("A")

_FAILURE_GRACE = timedelta(seconds=5)
_PATIENCE_SECONDS = 30


class RankError(RuntimeError):
    """Another rank failed or made another call; the message says which."""


class _OutOfStepError(RankError):
    pass


@dataclass
class Channel:
    """One sequence of calls that the ranks make in the same order."""

    prefix: str
    store: Callable[[], dist.Store]
    rounds: Iterator[int] = field(default_factory=count)


_channel = ContextVar("channel", default=Channel("optimum_gaudi", default_store))  # noqa: B039  (shared on purpose)
_side_channels = count()


def side_channel(work: Callable[[], T]) -> Callable[[], T]:
    """`work` for another thread of every rank. Its calls to this module are matched apart from the main thread's."""
    # A connection of its own, since one that waits for a key serves no other thread.
    channel = Channel(f"optimum_gaudi/side{next(_side_channels)}", cache(lambda: default_store().clone()))  # type: ignore[attr-defined]

    def run() -> T:
        _channel.set(channel)
        return work()

    return run


def export_mpi_variables() -> None:
    """Under plain mpirun, give torch the variables that torchrun would have set."""
    if not (variables := mpi.rank_variables(os.environ)):
        return
    for name, value in variables.items():
        os.environ.setdefault(name, value)
    address = os.environ.setdefault("MASTER_ADDR", "127.0.0.1")  # Intel's bridge has set a missing one to localhost
    if mpi.is_loopback(address) and os.environ["LOCAL_WORLD_SIZE"] != os.environ["WORLD_SIZE"]:
        raise RuntimeError(
            f"mpirun started ranks on several nodes, but MASTER_ADDR is not set or is a loopback address ({address}), "
            "so they cannot find each other. Add: -x MASTER_ADDR=<the first node's address>"
        )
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


def _post(message: Mapping[str, object]) -> tuple[int, list[str]]:
    """Publish this rank's message of the next round. Returns that round, and the keys of all ranks' messages."""
    channel = _channel.get()
    number = next(channel.rounds)
    channel.store().set(f"{channel.prefix}/{number}/{rank()}", json.dumps(message))
    return number, [f"{channel.prefix}/{number}/{other}" for other in range(world_size())]


def _post_failure(reason: str) -> None:
    with suppress(dist.DistError):  # this process may host the store, so it gives the others time to read
        _channel.get().store().wait(_post({"failure": reason})[1], _FAILURE_GRACE)


def _value_in(raw: bytes, label: str, sender: int) -> object:
    message = json.loads(raw)
    if "failure" in message:
        raise RankError(f"Rank {sender} failed, so rank {rank()} stops too. {message['failure']}")
    if message["label"] != label:
        raise _OutOfStepError(
            f"The ranks are out of step: rank {rank()} is in '{label}', and rank {sender} is in "
            f"'{message['label']}'. Every rank must make the same calls to the trainer, in the same order."
        )
    return message["value"]


@contextmanager
def _in_contact() -> Iterator[None]:
    try:
        yield
    except _OutOfStepError as error:
        _post_failure(str(error))
        raise
    except dist.DistError as error:
        raise RankError(f"Rank {rank()} lost contact with another rank; see that rank's output. {error}") from error


def all_gather_json(label: str, value: T) -> list[T]:
    """Every rank's `value`, in rank order. It must be one that JSON can hold."""
    if world_size() == 1:
        return [value]
    channel = _channel.get()
    with _in_contact():
        number, keys = _post({"label": label, "value": value})
        values = [_value_in(channel.store().get(key), label, other) for other, key in enumerate(keys)]
        # Every rank has posted this round, so all have read the one before.
        channel.store().delete_key(f"{channel.prefix}/{number - 1}/{rank()}")
    return cast(list[T], values)


def ask_rank_zero(label: str, question: T, answer: Callable[[list[T]], list[A]]) -> A:
    """Rank 0 gets all questions, and answers each. So the traffic grows with the ranks, not with their square."""
    if world_size() == 1:
        return answer([question])[0]
    channel = _channel.get()
    with _in_contact():
        store, (number, keys) = channel.store(), _post({"label": label, "value": None if rank() == 0 else question})
        if rank() == 0:
            try:
                asked = [_value_in(store.get(key), label, other) for other, key in enumerate(keys) if other]
                answers = answer([question, *cast(list[T], asked)])
            except Exception as error:
                failure = json.dumps({"failure": f"{type(error).__name__}: {error}"})
                for key in keys:
                    store.set(f"{key}/answer", failure)
                raise
            for key, value in zip(keys, answers, strict=True):
                store.set(f"{key}/answer", json.dumps({"label": label, "value": value}))
        _value_in(store.get(keys[0]), label, 0)  # or else it is in another call, and will not answer
        own = _value_in(store.get(f"{keys[rank()]}/answer"), label, 0)
        store.delete_key(f"{keys[rank()]}/answer")
        store.delete_key(f"{channel.prefix}/{number - 1}/{rank()}")
    return cast(A, own)


def broadcast_json(label: str, value: T) -> T:
    """Rank 0's `value`."""
    return cast(T, all_gather_json(label, value if rank() == 0 else None)[0])


def barrier(label: str) -> None:
    """Wait for all ranks, and say why if that takes long."""
    hint = f"[optimum_gaudi] Rank {rank()} is waiting in {label}, which must be called on every rank."
    reminder = Timer(_PATIENCE_SECONDS, logger.warning, [hint])
    reminder.start()
    try:
        all_gather_json(label, None)
    finally:
        reminder.cancel()


def share_failure(error: BaseException) -> None:
    """Make the other ranks raise, with this reason, at their next call to this module."""
    if world_size() > 1 and not isinstance(error, RankError) and "shared_with_ranks" not in vars(error):
        vars(error)["shared_with_ranks"] = True
        _post_failure(f"{type(error).__name__}: {error}")


@contextmanager
def together(label: str) -> Iterator[None]:
    """No rank leaves the block before all have finished it, and if one fails in it, all do."""
    try:
        yield
    except Exception as error:
        share_failure(error)
        raise
    all_gather_json(label, None)


class Notice:
    """A text that any rank may post at any time, and that the others find without waiting.

    All ranks must make their notices in the same order.
    """

    _numbers = count()

    def __init__(self) -> None:
        self._key = f"optimum_gaudi/notice/{next(self._numbers)}"
        self._text: str | None = None

    def post(self, text: str) -> None:
        self._text = self._text or text
        if world_size() > 1:
            default_store().set(self._key, self._text)

    def read(self) -> str | None:
        if self._text is None and world_size() > 1 and default_store().check([self._key]):
            self._text = default_store().get(self._key).decode()
        return self._text
