"""Which parts of a checkpoint may be written later, without the script's own code noticing."""

from collections.abc import Iterator
from types import CodeType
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
    for callback in trainer.callback_handler.callbacks:
        if foreign_origin(callback.on_save):
            name = f"{type(callback).__name__}.on_save"
            if live := sorted(_LIVE_NAMES & set(_names_used(callback, "on_save", set()))):
                return None, [f"async_save: saves block, since {name} uses `{live[0]}`, and training would move on."]
            remarks.append(
                f"async_save: {name} is called once the checkpoint is whole, with that step's `state`. By then the "
                "model has trained on."
            )
    for part in ("model", "optimizer"):
        if name := upstream.own_saving(trainer, part):
            remarks.append(f"async_save: training waits for the {part}'s files, since this trainer has its own {name}.")
        elif part == "optimizer" or can_export_later(trainer.model):
            parts.append(part)
    return parts, remarks


def _names_used(owner: object, method: str, seen: set[str]) -> Iterator[object]:
    """By that method, and by the owner's other methods that it names."""
    seen.add(method)
    functions = [vars(each).get(method) for each in (owner, *type(owner).__mro__) if hasattr(each, "__dict__")]
    codes = [getattr(function, "__code__", None) for function in functions if foreign_origin(function)]
    for code in codes:
        if isinstance(code, CodeType):
            codes += code.co_consts
            yield from (*code.co_names, *code.co_varnames, *code.co_freevars)
            yield from (constant for constant in code.co_consts if isinstance(constant, str))
            for name in set(code.co_names) - seen:
                yield from _names_used(owner, name, seen)
