"""Where a run stands in its data, and how a resumed run's loader gets there with the same random numbers.

An unbroken run draws exactly as stock does. So nothing is seeded anew: the generators are put back to what they were
at the epoch's start, which fixes the order and the workers' seeds, and before the batch that accelerate had read ahead.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from accelerate import skip_first_batches

from .. import job, ranks
from ..checkpoints.trees import encode
from ..context.group import Group
from ..messages import warn_rank_zero
from ..tensors import fingerprint
from .loaders import Loader
from .randomness import HostRandom, RandomState

_COMPARED_BATCHES = 16
_CATCHING_UP = "reading the data up to the checkpoint"
_END = object()


@dataclass
class Position:
    epoch: int = 0
    batches: int = 0  # that this epoch has trained on
    ended: bool = False  # whether it has no more
    # With persistent workers, whose generators run on, there is one for every epoch so far.
    epoch_starts: list[RandomState] = field(default_factory=list)
    before_callbacks: RandomState | None = None  # from before `on_epoch_begin`, which may draw the epoch's examples
    before_latest: RandomState | None = None  # from before the latest batch was fetched
    fingerprints: list[str] = field(default_factory=list)  # of the latest batches, if workers made them


class Reader:
    """Stands between the training loop and its loader. `length` is None for a stream."""

    def __init__(self, loader: Loader, random: HostRandom, length: int | None, group: Group | None) -> None:
        self.loader, self.random, self.length, self.group = loader, random, length, group
        self.has_workers = bool(getattr(loader, "num_workers", 0))
        self.persistent = bool(getattr(loader, "persistent_workers", False))
        self.position = Position()
        self.before_callbacks: RandomState | None = None
        self._from_start = False
        self._repeated = 0  # the batches that a resumed epoch reads again, and drops
        self._after_repeating: RandomState | None = None

    def begin_epoch(self, epoch: int) -> None:
        self.random.follow_first(self.group)
        earlier = self.position.epoch_starts if self.persistent else []
        self.position = Position(epoch, epoch_starts=[*earlier, self.random.state()])
        self.position.before_callbacks = self.before_callbacks

    def batches(self, source: Iterator[object]) -> Iterator[object]:
        position = self.position
        if self._after_repeating is not None:
            self._repeat(source, self._after_repeating)
        while True:
            self.random.follow_first(self.group)
            before = self.random.state()
            if (batch := next(source, _END)) is _END:
                position.ended = True
                return
            position.batches += 1
            position.before_latest, position.ended = before, position.batches == self.length
            if self.has_workers:
                position.fingerprints = [*position.fingerprints[1 - _COMPARED_BATCHES :], fingerprint(batch)]
            yield batch

    # Resuming

    def go_on(self) -> None:
        """Prepare to read the rest of `position`'s epoch. The generators must be as the next step will need them."""
        position, self._after_repeating = self.position, self.random.state()
        self._from_start = self._restore_workers(position.epoch_starts[:-1], position.epoch)
        self.random.set_state(position.epoch_starts[-1])

    def pass_epoch(self) -> None:
        """In place of `go_on`, if the epoch has no batches left. Only persistent workers have anything to make up."""
        if self.persistent and self.position.epoch_starts:
            now = self.random.state()
            self._restore_workers(self.position.epoch_starts, self.position.epoch + 1)
            self.random.set_state(now)

    def to_skip(self, batches: int) -> int:
        """Of the `batches` that stock wants to skip, those that need not be read."""
        if self._after_repeating is None:
            return batches
        self._repeated = self.position.batches if self._from_start else min(self.position.batches, 2)
        return self.position.batches - self._repeated

    def _repeat(self, source: Iterator[object], after: RandomState) -> None:
        position, latest = self.position, []
        for left in range(self._repeated, 0, -1):
            if left == 1 and position.before_latest:
                self.random.set_state(position.before_latest)
            job.report(doing=_CATCHING_UP, slow=True)
            batch = next(source, None)
            if left <= len(position.fingerprints):
                latest.append(fingerprint(batch))
        if _on_any_rank(bool(latest) and latest != position.fingerprints[-len(latest) :]):
            warn_rank_zero("The loader gives other batches than it did in the run that saved the checkpoint.")
        self.random.set_state(after)
        self._repeated, self._after_repeating = 0, None

    def _restore_workers(self, earlier_starts: list[RandomState], epoch: int) -> bool:
        """Bring them to the start of `epoch`. Returns whether they must also make each of its batches again."""
        if not _on_any_rank(self._workers_draw()):
            if self.persistent:
                start_workers(self.loader)
            return False
        if self.length is not None and (
            len(self.position.epoch_starts) > 1 or self.position.batches > _COMPARED_BATCHES
        ):
            warn_rank_zero(
                "The loader's workers draw random numbers, so they make their batches up to the checkpoint again. "
                "ignore_data_skip=True saves that time, and goes on with other batches."
            )
        for number, start in enumerate(earlier_starts, epoch - len(earlier_starts)):
            self.random.set_state(start)
            for _ in _in_epoch(self.loader, number):
                job.report(doing=_CATCHING_UP, slow=True)
        return True

    def _workers_draw(self) -> bool:
        """Whether new workers draw numbers for the latest batches, or make others if they skip those before."""
        position, saved = self.position, self.position.fingerprints
        if not (self.has_workers and saved):
            return False
        if self.length is None or (len(position.epoch_starts) == 1 and position.batches == len(saved)):
            return True  # finding out would cost as much as reading them all
        self.random.set_state(position.epoch_starts[-1])
        latest = skip_first_batches(self.loader, position.batches - len(saved))
        plain = getattr(latest, "base_dataloader", latest)
        trial = _Trial(plain.dataset, plain.collate_fn, plain.worker_init_fn)
        plain.collate_fn, plain.worker_init_fn = trial, trial.start
        return [*islice(_in_epoch(latest, position.epoch), len(saved))] != saved


@dataclass
class _Trial:
    """In a worker, in place of the collator. It gives a batch's fingerprint as long as no number has been drawn."""

    dataset: object
    collate: Callable[[object], object]
    initialize: Callable[[int], None] | None
    at_start: object = None

    def start(self, worker: int) -> None:
        if self.initialize:
            self.initialize(worker)
        self.at_start = self._state()

    def _state(self) -> object:
        return encode(HostRandom(dataset=self.dataset, collator=self.collate).state())

    def __call__(self, rows: object) -> str:
        batch = self.collate(rows)
        return fingerprint(batch) if self._state() == self.at_start else "drawn"


def start_workers(loader: Loader) -> None:
    """For persistent ones. Starting them draws a number, which the unbroken run drew long ago."""
    iter(getattr(loader, "base_dataloader", loader))


def _in_epoch(loader: Loader, epoch: int) -> Iterable[object]:
    """With the epoch set where stock's loop sets it."""
    for part in (loader, getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)):
        if set_epoch := getattr(part, "set_epoch", None):
            set_epoch(epoch)
    return loader


def _on_any_rank(condition: bool) -> bool:
    return any(ranks.all_gather_json("comparing batches", condition))
