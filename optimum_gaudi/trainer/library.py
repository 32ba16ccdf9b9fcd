"""What the mixin knows of the library whose trainer class it is combined with. By default that is nothing."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from torch import nn

from ..balancing.examples import Form
from ..batching.calls import HostCopies
from ..batching.known import Foreign
from ..batching.shortcuts import Shortcuts

if TYPE_CHECKING:
    from .balancing import DealtPass
    from .mixin import GaudiTrainerMixin


class PassMetrics:
    """Keeps what a library logs of one balanced step as it would have been without balancing."""

    def of_pass(self, dealt: "DealtPass") -> AbstractContextManager[None]:
        return nullcontext()

    def finish(self) -> None:
        """Called on every rank after the step's last pass."""


class Library:
    waits_for_device = False  # whether each of its steps does, so that one more wait costs little

    def has_own_head(self, model: nn.Module) -> bool:
        """Whether it takes this model's log-probabilities without logits."""
        return False

    def chunked_head(self, shortcuts: Shortcuts, copies: HostCopies) -> AbstractContextManager[None]:
        """Spans a step, in which that head computes the labelled positions only."""
        return nullcontext()

    def holds_scales(self, trainer: "GaudiTrainerMixin") -> bool | None:
        """Whether the next micro-batch will be compared with numbers that exist by the end of this one.

        FP8 must then round both alike. None if that never happens.
        """
        return None

    def form(self, trainer: "GaudiTrainerMixin") -> Form:
        """What the trainer's batches hold."""
        return Form()

    def against_balancing(self, trainer: "GaudiTrainerMixin", around: list[Foreign]) -> Iterable[str]:
        """Why its steps must stay as they are. `around` is the trainer's foreign code."""
        return ()

    def pass_metrics(self, trainer: "GaudiTrainerMixin", micro_batches: int) -> PassMetrics:
        return PassMetrics()
