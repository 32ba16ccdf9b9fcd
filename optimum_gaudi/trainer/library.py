"""What the mixin knows of the library whose trainer class it is combined with. By default that is nothing."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from torch import nn

from ..batching.calls import HostCopies
from ..batching.shortcuts import Shortcuts

if TYPE_CHECKING:
    from .mixin import GaudiTrainerMixin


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
