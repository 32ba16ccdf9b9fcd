"""What the fused kernels have in common."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Protocol

import torch


class Function(Hashable, Protocol):
    """One of Intel's autograd functions."""

    def apply(self, *arguments: object) -> torch.Tensor: ...


@dataclass
class Use:
    """Whether one module has run a kernel. A call only sets this, since a compiled graph depends on what it reads."""

    kernel: str
    ran: bool = False


def take_count(uses: Iterable[Use]) -> list[str]:
    """How many modules have run each kernel since the last count."""
    counts = Counter[str]()
    for use in uses:
        counts[use.kernel] += use.ran
        use.ran = False
    return [f"{number} x {kernel}" for kernel, number in counts.items() if number]
