"""Finds code that needs as many rows on every rank, and stops the ranks where such code was not found in time."""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from types import ModuleType
from typing import TYPE_CHECKING

from torch import nn
from transformers import PreTrainedModel

from .. import ranks
from ..batching.known import foreign_origin
from ..internals.zero import is_zero3_parameter
from . import upstream
from .shares import Share

if TYPE_CHECKING:
    from .mixin import GaudiTrainerMixin

_STEPS = (*upstream.BATCH_METHODS, "prediction_step")
_OWN_GATHER = re.compile(r"all_gather(?!_object|_json)|nested_gather|distributed_concat")
_PLAIN_GATHER = re.compile(r"(?<![\w.])gather\(")
_RANK = re.compile(r"(process_index|get_rank\(\)|local_rank)(?! (==|!=|in) )")
_RUNS_MODEL = re.compile(r"model\(|[(,] ?(model=)?(self\.)?model[,)]")
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.DictComp, ast.GeneratorExp)


def _parsed(code: ModuleType | Callable[..., object]) -> ast.Module:
    with suppress(OSError, TypeError, SyntaxError):
        return ast.parse(textwrap.dedent(inspect.getsource(code)))
    return ast.parse("")


@cache
def _gathers(module: ModuleType) -> bool:
    source = ast.unparse(_parsed(module))  # without comments
    return bool(_OWN_GATHER.search(source) or (_PLAIN_GATHER.search(source) and "def gather(" not in source))


def _reason_in(step: Callable[..., object]) -> str | None:
    source = ast.unparse(tree := _parsed(step))
    if "accelerator.gather" in source and _RANK.search(source):
        return "may look for its own rows among the gathered ones"
    if any(isinstance(node, _LOOPS) and _RUNS_MODEL.search(ast.unparse(node)) for node in ast.walk(tree)):
        return "calls the model in a loop"
    return None


def _foreign(owners: tuple[type, ...], names: tuple[str, ...]) -> list[Callable[..., object]]:
    return [vars(owner)[name] for owner in owners for name in names if foreign_origin(vars(owner).get(name))]


def step_source(trainer: "GaudiTrainerMixin") -> str:
    """Of the methods that a script or a library has put into the trainer's steps."""
    return "\n".join(ast.unparse(_parsed(step)) for step in _foreign(type(trainer).__mro__, _STEPS))


def reason_for_equal_rows(trainer: "GaudiTrainerMixin") -> str | None:
    """What would hang or go wrong if the ranks had different numbers of rows."""
    owners = (*type(trainer).__mro__, *dict.fromkeys(map(type, trainer.model.modules())))
    code = [*_foreign(owners, (*_STEPS, "evaluation_loop", "forward")), trainer.compute_loss_func]
    models = [kind for kind in owners if issubclass(kind, PreTrainedModel)]  # some contrast all ranks' rows
    for module in filter(None, map(inspect.getmodule, [*filter(foreign_origin, code), *models])):
        if _gathers(module):
            return f"{module.__name__} gathers tensors itself"
    steps = _foreign(type(trainer).__mro__, _STEPS)
    return next((f"this trainer's step {reason}" for step in steps if (reason := _reason_in(step))), None)


@contextmanager
def same_calls(trainer: "GaudiTrainerMixin", model: nn.Module, share: Share) -> Iterator[None]:
    """Spans a step. A rank that called the model once more than the others would wait for them for ever."""

    def compare(point: str, *_: object) -> None:
        if len(set(ranks.all_gather_json("the short last batch", point))) > 1:
            raise RuntimeError(
                f"The replicas have {share.rows} rows of the last batch, and this trainer's step calls the model more "
                "often on some than on others, so they would wait for each other. Set dataloader_drop_last=True, or "
                "call the model once for all rows."
            )

    def after_comparing(point: str, function: Callable[..., object], *positional: object, **keywords: object) -> object:
        compare(point)
        return function(*positional, **keywords)

    def then_compare(compute_loss: Callable[..., object], *positional: object, **keywords: object) -> object:
        return after_comparing("loss", lambda loss: loss, compute_loss(*positional, **keywords))

    with ExitStack() as stack:
        watched = len({*share.rows} - {0}) > 1 and _foreign(type(trainer).__mro__, _STEPS) and _talks(trainer, model)
        if watched:
            stack.enter_context(model.register_forward_pre_hook(partial(compare, "model"), prepend=True))
            stack.enter_context(upstream.around_step(trainer, "compute_loss", then_compare))
            for name in ("backward", "gather"):
                stack.enter_context(upstream.around_accelerator(trainer, name, partial(after_comparing, name)))
        yield
        if watched:
            compare("end")


def _talks(trainer: "GaudiTrainerMixin", model: nn.Module) -> bool:
    """Whether a call of it may involve the other ranks."""
    sharded = trainer._gaudi.layout.storage == "shards" or any(map(is_zero3_parameter, model.parameters()))
    return sharded or model is not trainer.model
