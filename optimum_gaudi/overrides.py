"""Values that stand in for others, most of them for the length of a `with` block."""

import os
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def entry(mapping: MutableMapping[str, T], key: str, value: T) -> Iterator[None]:
    """Set one key, then leave the mapping as it was."""
    before = {key: mapping[key]} if key in mapping else {}
    mapping[key] = value
    try:
        yield
    finally:
        if before:
            mapping.update(before)
        else:
            mapping.pop(key, None)


def override(target: object, name: str, value: object) -> AbstractContextManager[None]:
    """Set an attribute on one instance, then leave the instance as it was."""
    return entry(vars(target), name, value)


def environment(name: str, value: str) -> AbstractContextManager[None]:
    return entry(os.environ, name, value)


class WeakMethod:
    """`function` as a method of one instance, to be stored on that instance.

    A bound method there would be a reference cycle. It would keep an accelerator's model until the garbage collector
    runs, and torch waits five seconds for each persistent worker of a loader that is freed that way.
    """

    def __init__(self, instance: object, function: Callable[..., object]) -> None:
        self.instance, self.function = weakref.ref(instance), function

    def __call__(self, *positional: object, **keywords: object) -> object:
        return self.function(self.instance(), *positional, **keywords)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return WeakMethod, (self.instance(), self.function)
