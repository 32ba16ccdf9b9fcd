"""The one place that takes over a module's `forward`. Its class, Parameters and state dict stay as they are.

The new `forward` is bound to its module. So compiled blocks can share one graph, and a deep copy of the model runs
its own weights.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import MethodType

import torch
from torch import nn

from .overrides import override

Forward = Callable[..., object]


class StandIn(ABC):
    """Computes one layer's output in its place, from the weights that `module` holds at the time."""

    module: nn.Module

    @abstractmethod
    def __call__(self, inputs: torch.Tensor, /) -> torch.Tensor: ...

    def original(self, inputs: torch.Tensor) -> torch.Tensor:
        """What the module's own class computes."""
        return type(self.module).forward(self.module, inputs)


class LinearPart(StandIn):
    """A linear layer of which this rank computes a part. Another stand-in can take over its product."""

    shape: list[int]  # of the part's weight

    @abstractmethod
    def operands(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The part's weight and bias."""


def replace_forward(stand_in: StandIn) -> None:
    """For tensor parallelism, FP8 and fused norms."""
    vars(stand_in.module).update(_stand_in=stand_in, forward=MethodType(_call_stand_in, stand_in.module))


def stand_in_of(module: nn.Module) -> StandIn | None:
    return vars(module).get("_stand_in")


def _call_stand_in(module: nn.Module, *inputs: torch.Tensor, **named: torch.Tensor) -> torch.Tensor:
    return module._stand_in(*inputs, *named.values())  # type: ignore[operator]


_call_stand_in.__name__ = "forward"  # pickle finds a method by its name, so a loaded model gets the class's own


def replaced_forward(module: nn.Module) -> Forward | None:
    """What anyone has put in place of the `forward` of the module's class."""
    return vars(module).get("forward")


def forget_forward(module: nn.Module) -> None:
    """Back to that of its class."""
    for name in ("forward", "_stand_in"):
        vars(module).pop(name, None)


def wrap_forward(module: nn.Module, wrap: Callable[[Forward], Forward]) -> None:
    """The `forward` of the module's class, passed through a decorator."""
    vars(module)["forward"] = MethodType(wrap(type(module).forward), module)


def redirect_forward(module: nn.Module, function: Forward) -> None:
    """To a function that takes the module first, and is never compiled. Unlike the others, it survives a pickle."""
    vars(module)["forward"] = partial(function, module)


def temporary_forward(module: nn.Module, forward: Forward) -> AbstractContextManager[None]:
    """For HPU graphs, the chunked loss and probes, which hold for one loop or one pass."""
    return override(module, "forward", forward)


class _Intercepted:
    """Has the signature of the `forward` that it wraps, which `generate` goes by. A copy or a pickle gets only that."""

    def __init__(self, intercept: Forward, forward: Forward) -> None:
        self.intercept, self.__wrapped__ = intercept, forward

    def __call__(self, /, *positional: object, **keywords: object) -> object:
        return self.intercept(self.__wrapped__, *positional, **keywords)

    def __reduce__(self) -> tuple[Forward, tuple[object, ...]]:
        return operator.getitem, ([self.__wrapped__], 0)


class _InterceptedForward(_Intercepted):
    bypassed = False

    def __call__(self, /, *positional: object, **keywords: object) -> object:
        if _InterceptedForward.bypassed:
            return self.__wrapped__(*positional, **keywords)
        return self.intercept(self.__wrapped__, *positional, **keywords)


def intercept_method(module: nn.Module, name: str, intercept: Forward) -> AbstractContextManager[None]:
    """As `intercept_forward`, for another method."""
    return override(module, name, _Intercepted(intercept, getattr(module, name)))


def intercept_forward(module: nn.Module, intercept: Forward) -> AbstractContextManager[None]:
    """For the shortcuts: each call goes to `intercept`, with the present `forward` before its arguments."""
    return temporary_forward(module, _InterceptedForward(intercept, module.forward))


@contextmanager
def bypassing_intercepts() -> Iterator[None]:
    """For generation within a step, whose calls the shortcuts and the compiler can do nothing for."""
    before, _InterceptedForward.bypassed = _InterceptedForward.bypassed, True
    try:
        yield
    finally:
        _InterceptedForward.bypassed = before


def class_forward(module: nn.Module) -> AbstractContextManager[None]:
    """For probes: without what accelerate, a device or the user has put around the `forward` of its class."""
    return temporary_forward(module, MethodType(type(module).forward, module))
