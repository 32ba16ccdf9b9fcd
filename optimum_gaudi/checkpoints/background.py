"""What `async_save` is made of: copies of the state in host memory, and a thread that writes them."""

import copy
import mmap
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import torch
from torch import nn

from .. import ranks

T = TypeVar("T")
Action = Callable[[], object]
_COPYING_THREADS = 4
_SMALL = 1 << 16  # bytes; not worth a buffer


class Snapshots:
    """Keeps its buffers for the next save: copying into fresh pages takes several times as long."""

    def __init__(self) -> None:
        self._used: list[torch.Tensor] = []
        self._free: dict[int, list[torch.Tensor]] = defaultdict(list)
        self.writes: list[Action] = []  # for the thread, which runs them in order
        self.weights: dict[str, torch.Tensor] = {}  # the model's state dict, if this rank has copied it whole

    def recycle(self) -> None:
        """For when the last write has ended."""
        self._free.clear()
        for buffer in self._used:
            self._free[len(buffer)].append(buffer)
        self._used, self.writes, self.weights = [], [], {}

    def tree(self, tree: T, copied: Mapping[int, torch.Tensor] = {}) -> T:
        """A deep copy. A tensor that is in it twice, as a tied weight is, stays one. `copied` has copies by `id`."""
        sources = {id(tensor): tensor.detach() for tensor in _plain_tensors(tree) if id(tensor) not in copied}
        targets = {key: self._empty_like(source) for key, source in sources.items()}
        with ThreadPoolExecutor(_COPYING_THREADS) as threads:  # under a launcher, torch has one thread only
            on_host = all(source.is_cpu for source in sources.values())
            list((threads.map if on_host else map)(torch.Tensor.copy_, targets.values(), sources.values()))
        return copy.deepcopy(tree, {**copied, **targets})

    def tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._empty_like(tensor).copy_(tensor.detach())

    def _empty_like(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.nbytes < _SMALL:
            return torch.empty(tensor.shape, dtype=tensor.dtype)
        self._used.append(free.pop() if (free := self._free[tensor.nbytes]) else _new_buffer(tensor.nbytes))
        return self._used[-1].view(tensor.dtype).view(tensor.shape)


def _new_buffer(size: int) -> torch.Tensor:
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Huge pages fill faster. And a loader's worker that is forked later would keep the old contents alive.
    for advice in ("MADV_DONTFORK", "MADV_HUGEPAGE"):
        with suppress(AttributeError, OSError):
            pages.madvise(getattr(mmap, advice))
    return torch.frombuffer(pages, dtype=torch.uint8)


def _plain_tensors(tree: object) -> Iterator[torch.Tensor]:
    if isinstance(tree, torch.Tensor) and type(tree) in (torch.Tensor, nn.Parameter) and not tree.is_sparse:
        yield tree
    elif isinstance(tree, Mapping | list | tuple):
        for branch in tree.values() if isinstance(tree, Mapping) else tree:
            yield from _plain_tensors(branch)


def in_background(work: Callable[[], None]) -> Future[None]:
    """On every rank. A daemon, so that a process can end while its thread waits for a rank that is gone."""
    outcome, run = Future[None](), ranks.side_channel(work)

    def run_and_tell() -> None:
        try:
            outcome.set_result(run())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run_and_tell, name="checkpoint writer", daemon=True).start()
    return outcome
