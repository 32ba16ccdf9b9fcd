"""The parts that the example scripts share: flags, data, model loading, and the train-evaluate-report sequence."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around imports: name the extra that brings a missing package."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise SystemExit(f'{error}. It comes with the extra `{extra}`: pip install ".[{extra}]"') from error
