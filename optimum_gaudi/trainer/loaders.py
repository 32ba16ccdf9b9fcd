"""Deals each batch of one process out to the replicas, with no example repeated to fill the last one.

A replica that is left without examples runs the first replica's, for the sake of the collectives. Such a filler must
not count. Outside the trainer's loops a loader stays as accelerate made it, which `gather_for_metrics` relies on.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice, pairwise
from math import ceil
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, DataLoaderShard, IterableDatasetShard
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from .. import ranks
from ..internals.distributed import replace_dealing

T = TypeVar("T")
Loader = DataLoader[object]
_WHOLE = "whole_dataset"  # a loader's attribute: its dataset from before accelerate gave each rank other files of it
_OPTIONS = """num_workers pin_memory drop_last timeout worker_init_fn multiprocessing_context prefetch_factor
    persistent_workers in_order rng_types synchronized_generator"""


def _cut(rows: list[T], size: int, replicas: int) -> list[list[T]]:
    """Evenly, and into fewer parts rather than single rows, on which batch norm and `squeeze()` fail."""
    parts = max(min(len(rows) // 2, replicas), ceil(len(rows) / size))
    return [rows[start:end] for start, end in pairwise(ceil(len(rows) * at / parts) for at in range(replicas + 1))]


def _collate(
    collate: Callable[[list[T]], object], size: int, replicas: int, wanted: list[int], rows: list[T]
) -> tuple[list[int], dict[int, object]]:
    parts = _cut(rows, size, replicas)
    return [*map(len, parts)], {index: collate(parts[index]) for index in {at if parts[at] else 0 for at in wanted}}


class Stream(DataLoaderShard):
    """accelerate joins a stream's batches to send them out, which fails if they are padded to different lengths."""

    def __init__(self, loader: Loader, size: int, replicas: int, replica: int) -> None:
        self.dispatches, self.replica, self.rows = isinstance(loader, DataLoaderDispatcher), replica, list[int]()
        dataset = loader.dataset.dataset if isinstance(loader.dataset, IterableDatasetShard) else loader.dataset
        wanted = [*range(replicas)] if self.dispatches else [replica]
        super().__init__(
            vars(loader).get(_WHOLE, dataset),
            batch_size=size * replicas,
            collate_fn=partial(_collate, loader.collate_fn, size, replicas, wanted),
            **{name: getattr(loader, name) for name in _OPTIONS.split() if hasattr(loader, name)},
        )

    def __iter__(self) -> Iterator[object]:
        for rows, batches in self._from_rank_zero() if self.dispatches else super().__iter__():
            self.rows = rows
            yield batches[self.replica if rows[self.replica] else 0]

    def _from_rank_zero(self) -> Iterator[tuple[list[int], dict[int, object]]]:
        source = super().__iter__()
        if ranks.rank():
            self.begin()
            torch.empty((), dtype=torch.int64).random_()  # as rank 0's loader does: parts of a layer share dropout
        while True:
            message = [None, None] if ranks.rank() else [next(source, None), self.end_of_dataloader]
            dist.broadcast_object_list(message)
            dealt, self.end_of_dataloader = message
            if dealt is None:
                break
            self.remainder = sum(dealt[0])
            yield dealt
        if ranks.rank():
            self.end()


def adapt_loader(
    replica: int, prepare: Callable[..., Loader], loader: Loader, *positional: object, **keywords: object
) -> Loader:
    """Stock seeds the workers by rank, but the ranks of one replica must draw the same batch."""
    if isinstance(seed := loader.worker_init_fn, partial) and "rank" in seed.keywords:
        loader.worker_init_fn = partial(seed, rank=replica)
    prepared = prepare(loader, *positional, **keywords)
    vars(prepared)[_WHOLE] = loader.dataset
    return prepared


def dealt_stream(loader: Loader, replicas: int, replica: int) -> Loader:
    """A `Stream` in place of accelerate's loader of one. Any other loader is returned as it is."""
    dataset = getattr(loader, "dataset", None)
    whole = (
        isinstance(loader, DataLoaderDispatcher) or isinstance(dataset, IterableDatasetShard) or hasattr(loader, _WHOLE)
    )
    if not whole or not isinstance(dataset, IterableDataset) or loader.batch_size is None:
        return loader
    split = isinstance(loader, DataLoaderDispatcher) and loader.split_batches
    return cast(Loader, Stream(loader, loader.batch_size // (replicas if split else 1), replicas, replica))


def even_shard(loader: Loader) -> BatchSamplerShard | None:
    """The sampler by which accelerate deals this loader's batches out, unless it drops a short one."""
    shard = getattr(loader, "batch_sampler", None)
    return shard if isinstance(shard, BatchSamplerShard) and shard.num_processes > 1 and not shard.drop_last else None


@contextmanager
def dealing(loader: Loader) -> Iterator[Callable[[Loader], list[int]]]:
    """Gives a function of the loader or a resumed copy: the replicas' rows in its latest batch, if they may differ."""
    if (shard := even_shard(loader)) is None or not loader.in_order:
        yield lambda running: running.rows if isinstance(running, Stream) else []
        return
    last: list[int] = []  # the sampler runs ahead, so this is of use at the end only

    def indices() -> Iterator[list[int]]:
        batches, replicas = iter(shard.batch_sampler), shard.num_processes
        while parts := list(islice(batches, 1 if shard.split_batches else replicas)):
            if shard.split_batches:
                parts = _cut(parts[0], shard.batch_size // replicas, replicas)
            elif type(shard.batch_sampler) is BatchSampler:  # another sampler's batches may have a meaning
                parts = _cut([*chain(*parts)], shard.batch_size, replicas)
            last[:] = [*map(len, parts)] + [0] * (replicas - len(parts))
            yield parts[shard.process_index if last[shard.process_index] else 0]

    with replace_dealing(shard, indices):
        yield lambda running: list(last) if vars(running).get("end_of_dataloader") else []
