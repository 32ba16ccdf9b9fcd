"""Which parts of a checkpoint may be written later, without the script's own code noticing."""

from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import TYPE_CHECKING

from ..batching.known import foreign_origin
from ..checkpoints.export import can_export_later
from . import upstream

if TYPE_CHECKING:
    from .mixin import GaudiTrainerMixin

# An `on_save` that uses one of these names wants the run as it was at the save, or wants to steer it from there.
_LIVE_NAMES = {
    *("model", "optimizer", "lr_scheduler", "trainer", "state_dict", "save", "save_file", "save_pretrained"),
    *("save_model", "should_training_stop", "should_epoch_stop", "should_evaluate"),
}


def plan_async_save(trainer: "GaudiTrainerMixin") -> tuple[list[str] | None, list[str]]:
    """Those parts, or None if the save must block; and what to tell the user."""
    if name := upstream.own_saving(trainer, "checkpoint"):
        return None, [f"async_save: saves block, since this trainer's own {name} may expect the files. Use on_save."]
    remarks, parts = [], []
    for callback, names in names_in_callbacks(trainer, "on_save").items():
        if live := sorted(_LIVE_NAMES & names):
            return None, [
                f"async_save: saves block, since {callback}.on_save uses `{live[0]}`, and training would move on."
            ]
        remarks.append(
            f"async_save: {callback}.on_save is called once the checkpoint is whole, with that step's `state`. By then "
            "the model has trained on."
        )
    for part in ("model", "optimizer"):
        if name := upstream.own_saving(trainer, part):
            remarks.append(f"async_save: training waits for the {part}'s files, since this trainer has its own {name}.")
        elif part == "optimizer" or can_export_later(trainer.model):
            parts.append(part)
    return parts, remarks


def names_in_callbacks(trainer: "GaudiTrainerMixin", event: str) -> dict[str, set[str]]:
    """For each class of the script's own callbacks that handles this event, the names and strings that it uses."""
    own = [
        callback for callback in trainer.callback_handler.callbacks if foreign_origin(getattr(callback, event, None))
    ]
    return {type(callback).__name__: set(_names_used(callback, getattr(callback, event), set())) for callback in own}


def _names_used(owner: object, function: object, seen: set[str]) -> Iterator[str]:
    """By a function, and by the methods of `owner` and the functions of its own module that it names."""
    codes, module = [getattr(function, "__code__", None)], getattr(function, "__globals__", {})
    for code in codes:
        if not isinstance(code, CodeType):
            continue
        codes += code.co_consts
        yield from (*code.co_names, *code.co_varnames, *code.co_freevars)
        yield from (constant for constant in code.co_consts if isinstance(constant, str))
        unseen = set(code.co_names) - seen
        seen |= unseen
        for name in unseen:
            for called in (module.get(name), *(vars(kind).get(name) for kind in type(owner).__mro__)):
                if isinstance(called, FunctionType) and foreign_origin(called):
                    yield from _names_used(owner, called, seen)
