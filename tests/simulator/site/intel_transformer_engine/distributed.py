import contextlib

from .fp8 import settings


@contextlib.contextmanager
def activation_checkpointing():
    """Goes round the checkpointed function. Modules take a call without gradients to be the first pass."""
    before, settings.checkpointing = settings.checkpointing, True
    try:
        yield
    finally:
        settings.checkpointing = before
