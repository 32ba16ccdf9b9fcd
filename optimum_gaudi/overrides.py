"""Values that change for the length of a `with` block."""

import os
from collections.abc import Iterator, MutableMapping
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
