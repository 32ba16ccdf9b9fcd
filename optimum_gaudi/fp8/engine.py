"""What an FP8 engine provides."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import nn


class Kernel(ABC):
    """The FP8 matrix product of one layer, with its scales. It owns no weights."""

    @abstractmethod
    def __call__(self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """As `F.linear`."""

    @abstractmethod
    def calibrate(self, amax: torch.Tensor, dtype: torch.dtype) -> None:
        """Take the first scales from the largest magnitudes of input, weight and output gradient."""

    @abstractmethod
    def state(self) -> object:
        """Scales and history, as tensors and plain Python values."""

    @abstractmethod
    def load_state(self, state: Any) -> None:
        """Take back what `state` gave, as it was read from a file."""


class Fp8Layer(Protocol):
    """Any layer that runs in FP8 while it is active, once it has measured its tensors."""

    active: bool
    measured: bool

    def finish_measuring(self) -> None: ...
    def state(self) -> object: ...
    def load_state(self, state: object) -> None: ...


class Engine(ABC):
    name: str
    description: str
    traceable = False  # whether torch.compile may look inside the kernels

    @abstractmethod
    def kernel(self, in_features: int, out_features: int, bias: bool) -> Kernel: ...

    def micro_batch(self) -> AbstractContextManager[None]:
        """Spans one forward and backward pass."""
        return nullcontext()

    def adapt_checkpointing(self, model: nn.Module) -> None:
        """Make the recompute of checkpointed layers use the scales of their first pass."""
