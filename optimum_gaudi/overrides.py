"""Values that stand in for others, most of them for the length of a `with` block."""

import os
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TypeVar

T = TypeVar("T")
Method = Callable[..., object]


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


def wrap_method(instance: object, name: str, wrapper: Method) -> None:
    """For good. Each call goes to `wrapper`, with the instance and its present method before the arguments."""
    vars(instance)[name] = _WrappedMethod(instance, name, wrapper, vars(instance).get(name))


class _WrappedMethod:
    """It is stored on the instance, so it holds that weakly.

    A reference cycle would keep an accelerator's model until the garbage collector runs, and torch waits five seconds
    for each persistent worker of a loader that is freed that way.
    """

    def __init__(self, instance: object, name: str, wrapper: Method, patched: Method | None) -> None:
        self.instance, self.name, self.wrapper, self.patched = weakref.ref(instance), name, wrapper, patched

    def __call__(self, *positional: object, **keywords: object) -> object:
        instance = self.instance()
        method = self.patched or partial(getattr(type(instance), self.name), instance)
        return self.wrapper(instance, method, *positional, **keywords)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return _WrappedMethod, (self.instance(), self.name, self.wrapper, self.patched)
