"""A card's memory at its peak, for any choice of blocks to recompute and to keep gathered."""

from collections.abc import Iterator
from typing import NamedTuple

from ..layouts.footprints import ROOT, Footprint
from .trace import Timeline

MARGIN = 0.05  # on top of what was counted


class Choice(NamedTuple):
    """Blocks, by their numbers."""

    recomputed: frozenset[int] = frozenset()
    kept: tuple[int, ...] = ()  # those whose frozen weights stay gathered


class Peak(NamedTuple):
    when: str
    weights: int
    gradients: int
    optimizer: int
    activations: int = 0
    logits: int = 0
    gathered: int = 0

    @property
    def parts(self) -> dict[str, int]:
        counted = dict(zip(self._fields[1:], self[1:], strict=True))
        return counted | {"margin": int(MARGIN * sum(self[1:]))}

    @property
    def total(self) -> int:
        return sum(self.parts.values())


class Estimate(NamedTuple):
    footprint: Footprint
    timelines: list[Timeline]  # of the largest passes
    casts: int = 0  # FP8 copies of weights, kept through a step
    others: int = 0  # what else is on the card, such as a reference model

    def peak(self, choice: Choice) -> Peak:
        held, sizes = self.footprint, self.footprint.keepable()
        weights, kept = held.weights + self.casts + self.others, sum(sizes[block] for block in choice.kept)
        at_rest = Peak("the optimizer's step", weights, held.gradients + held.buckets, held.optimizer, gathered=kept)
        peaks = [
            at_rest._replace(optimizer=held.optimizer + held.in_step),
            Peak("start-up", weights, 0, 0, gathered=held.at_start),
            *(peak for timeline in self.timelines for peak in self._during(timeline, choice, at_rest)),
        ]
        return max(peaks, key=lambda peak: sum(peak[1:]))

    def _during(self, timeline: Timeline, choice: Choice, at_rest: Peak) -> Iterator[Peak]:
        held, kept = self.footprint, frozenset(choice.kept)
        saved = casts = pinned = done = 0  # by the blocks so far: activations, two kinds of weights, and gradients

        def peak(when: str, gradients: int, activations: int, gathered: int, logits: int = 0) -> Peak:
            gradients += held.gradients_after(done)
            gathered += at_rest.gathered + pinned
            return Peak(when, at_rest.weights, gradients, held.optimizer, activations + saved + casts, logits, gathered)

        for phase, block, live, gradients, costs in timeline.moments:
            gathered = held.gathered(phase, block, kept)
            if block is None:
                logits = max(live - timeline.before_head, 0) if phase == "loss" else 0
                yield peak(f"the {phase}", gradients, live - logits, gathered, logits)
                continue
            cost, pins = costs[block in choice.recomputed], 0 if block in choice.recomputed else held.pinned[block]
            if phase == "forward pass":
                yield peak("the forward pass", gradients, live + cost.forward, gathered)
                saved, casts, pinned = saved + cost.kept, casts + cost.casts, pinned + pins
            else:
                saved, casts = saved - cost.kept, 0
                yield peak("the backward pass", gradients + cost.gradients, live + cost.backward, gathered)
                yield peak(
                    "the backward pass", gradients + held.reducing(block), live, held.gathered("end", None, kept)
                )
                done, pinned = done + held.by_block[block], pinned - pins
        saved = 0
        yield peak("the backward pass", held.reducing(ROOT), 0, held.gathered("end", None, kept))

    def cheapest(self, limit: int, settled: dict[int, bool]) -> Choice:
        """The least work within the limit, or else the least memory. `settled` blocks are recomputed as it says.

        A byte saves more time against recomputing than against gathering, which can run beside the computation.
        """
        fixed = frozenset(block for block, recomputed in settled.items() if recomputed)
        savers = [block for block in self.savers() if block not in settled]
        choices = [Choice(fixed | frozenset(savers[:count])) for count in range(len(savers) + 1)]
        choice = next((choice for choice in choices if self.peak(choice).total <= limit), choices[-1])
        for block in self.footprint.keepable():
            if self.peak(more := choice._replace(kept=(*choice.kept, block))).total > limit:
                break
            choice = more
        return choice

    def savers(self) -> list[int]:
        """The blocks that keep less if they are recomputed. The first ones hold their activations longest."""
        moments = (moment for timeline in self.timelines for moment in timeline.moments)
        return sorted({m.block for m in moments if m.block is not None and m.costs[1].kept < m.costs[0].kept})
