"""What a step may run besides its one pass with gradients: second models, passes to compare with, and generation."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

import torch

from ..batching.known import Foreign
from ..batching.pipeline import BatchPipeline
from ..forwards import Forward, intercept_forward
from ..fp8.layers import Fp8Layers
from ..internals.pretrained import after_enabling_checkpointing

if TYPE_CHECKING:
    from .mixin import GaudiTrainerMixin


@contextmanager
def other_passes(
    trainer: "GaudiTrainerMixin", batches: BatchPipeline, around: list[Foreign], full_rows: int, training: bool
) -> Iterator[None]:
    """Goes inside the trained model's shortcuts. `around` is the trainer's foreign code, which makes such passes."""
    runtime, library = trainer._gaudi, trainer._library
    prepared = runtime.prepare(trainer)
    fp8 = prepared.fp8 if training else None
    with ExitStack() as stack:
        stack.enter_context(runtime.generation(trainer).watching())
        stack.enter_context(library.chunked_head(batches.shortcuts, batches.copies))
        if fp8:
            stack.enter_context(
                intercept_forward(prepared.model, partial(_follow, fp8, lambda: not torch.is_grad_enabled()))
            )
        if (inner := batches.shortcuts.inner) is not None and training:
            stack.enter_context(after_enabling_checkpointing(inner, partial(runtime.adapt_checkpointing, trainer)))
        for second in runtime.second_models:
            if second.compiler:
                waits = training and prepared.compiler is not None and prepared.compiler.waits
                stack.enter_context(second.compiler.step(waits))
            if second.batches:
                stack.enter_context(second.batches.following(batches.copies, full_rows, around, training))
                stack.enter_context(library.chunked_head(second.batches.shortcuts, batches.copies))
            if fp8 and second.in_fp8:
                stack.enter_context(intercept_forward(second.model, partial(_follow, fp8, lambda: True)))
        yield
    for second in runtime.second_models:
        second.layout.reshard(second.model)


def _follow(
    fp8: Fp8Layers, applies: Callable[[], bool], forward: Forward, /, *positional: object, **keywords: object
) -> object:
    with fp8.following() if applies() else nullcontext():
        return forward(*positional, **keywords)
