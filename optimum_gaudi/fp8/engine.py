"""What an FP8 engine provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch
from torch import nn

from ..internals.pretrained import Checkpoint, replace_checkpointing
from .recipe import Recipe


class Kernel(ABC):
    """The FP8 matrix product of one layer, with its scales. It owns no weights."""

    # As Intel's engine names it. True: cast the weight and keep the cast. False: use the kept one. None: keep none.
    is_first_microbatch: bool | None = None
    called = False  # in this micro-batch. A call only sets it, since a compiled graph would depend on what it reads
    has_cast = False  # of the weight as it is now, and with the scale of the next call

    @abstractmethod
    def __call__(self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """As `F.linear`."""

    @abstractmethod
    def follow(self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """The same with this micro-batch's scales, for any weight of that shape. It measures and keeps nothing."""

    def ready_to_follow(self) -> None:
        """Called between micro-batches, when the scales may be about to change."""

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
    def ready_to_follow(self) -> None: ...
    def state(self) -> object: ...
    def load_state(self, state: object) -> None: ...


class Engine(ABC):
    name: str
    description: str
    traceable = False  # whether torch.compile may look inside the kernels
    following = False  # whether this pass only follows the scales, as a reference model's does
    holding: bool | None = None  # whether the next micro-batch must have this one's scales; None if none ever must

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self.device = device
        self.kernels: list[Kernel] = []
        self.start(recipe)

    def start(self, recipe: Recipe) -> None:
        """Begin anew, as before a checkpoint is loaded."""
        self.recipe = recipe
        self.micro_batches = 0  # so far, with the present one

    @property
    def measuring(self) -> bool:
        return self.recipe.measures(self.micro_batches) and not self.holding

    @property
    def measures_once(self) -> bool:
        """Whether the recipe measures one micro-batch in several, and takes new scales right after it."""
        return self.recipe.interval > self.recipe.amax_history_len == 1

    def kernel(self, in_features: int, out_features: int, bias: bool) -> Kernel:
        self.kernels.append(self._new_kernel(in_features, out_features, bias))
        return self.kernels[-1]

    @abstractmethod
    def _new_kernel(self, in_features: int, out_features: int, bias: bool) -> Kernel: ...

    @contextmanager
    def micro_batch(self, same_weights: bool | None = None, hold: bool | None = None) -> Iterator[None]:
        """Spans one forward and backward pass.

        `same_weights` says whether they are those of the one before. With None, no cast of a weight is kept.
        With `hold`, a measurement that is due waits for the next micro-batch without it.
        """
        self.holding = hold
        self.micro_batches += not (hold and self.recipe.measures(self.micro_batches + 1))
        keeps = same_weights is not None and self.measures_once
        for kernel in self.kernels:
            kernel.has_cast &= keeps and bool(same_weights) and not self.measuring  # it is the cast that measures
            kernel.is_first_microbatch, kernel.called = not kernel.has_cast if keeps else None, False
        with self._running():
            yield
        for kernel in self.kernels:
            kernel.has_cast |= kernel.called and keeps and not self.measuring

    @abstractmethod
    def _running(self) -> AbstractContextManager[None]: ...

    def adapt_checkpointing(self, model: nn.Module) -> None:
        replace_checkpointing(model, self.adapted)

    def adapted(self, stock: Checkpoint) -> Checkpoint:
        """A checkpoint function whose recompute uses the scales of its first pass."""
        return stock
