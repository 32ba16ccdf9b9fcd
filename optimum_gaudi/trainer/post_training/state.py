"""What TRL's trainers keep outside the model and the optimizer, and a resumed run needs to go on exactly."""

from pathlib import Path
from typing import TYPE_CHECKING, cast

from transformers import PreTrainedModel

from ... import ranks
from ...checkpoints.export import exporting
from ...checkpoints.trees import load_tree, save_tree
from ...checkpoints.weights import load_weights
from ...messages import warn_rank_zero
from .reference import moving_reference
from .upstream import counters, pending_metrics, roll_out, roll_out_length, set_roll_out

if TYPE_CHECKING:
    from ..mixin import GaudiTrainerMixin

_REFERENCE = "reference"  # a folder


def _path(folder: Path) -> Path:
    return folder / f"trl_state_{ranks.rank()}.safetensors"


def _setup(trainer: "GaudiTrainerMixin") -> list[int]:
    """While these stay the same, a roll-out is cut into the same micro-batches."""
    args = trainer.args
    sizes = [args.per_device_train_batch_size, args.gradient_accumulation_steps, roll_out_length(trainer)]
    return [ranks.world_size(), trainer.state.global_step, *sizes]


def save_state(trainer: "GaudiTrainerMixin", folder: Path) -> None:
    state: dict[str, object] = {
        "counters": counters(trainer),
        "metrics": dict(pending_metrics(trainer)),
        "setup": _setup(trainer),
    }
    if length := roll_out_length(trainer):
        step, batches = roll_out(trainer)
        state["roll_out"] = [step, batches if step % length else []]
    try:
        save_tree(state, _path(folder))
    except TypeError as error:  # a subclass's own values must not cost the checkpoint
        warn_rank_zero(f"TRL's own state is not saved ({error}), so a resumed run may differ from an unbroken one.")
    if reference := moving_reference(trainer):
        model, keep = cast(PreTrainedModel, reference.model), trainer.args.should_save
        with exporting(model, reference.layout, folder, keep) as weights:
            if keep:
                model.save_pretrained(folder / _REFERENCE, state_dict=weights)


def load_state(trainer: "GaudiTrainerMixin", folder: Path) -> None:
    if reference := moving_reference(trainer):
        if ranks.broadcast_json("looking for the reference", (folder / _REFERENCE).is_dir()):
            load_weights(reference.model, reference.layout, folder / _REFERENCE)
        else:
            warn_rank_zero(f"{folder} holds no reference model, so sync_ref_model starts from the first one again.")
    own = load_tree(_path(folder)) if _path(folder).exists() else {}
    exact = all(ranks.all_gather_json("reading TRL's state", own.get("setup") == _setup(trainer)))
    vars(trainer).update(ranks.broadcast_json("sharing TRL's counters", own.get("counters", {})))
    if exact:
        pending_metrics(trainer).update(own["metrics"])
    if not (length := roll_out_length(trainer)) or trainer.args.ignore_data_skip:
        return
    if exact:
        step, batches = own["roll_out"]
        set_roll_out(trainer, step, trainer._gaudi.device.to_device(batches))
    elif trainer.state.global_step * trainer.args.gradient_accumulation_steps % length:
        warn_rank_zero(f"{folder} has no roll-out for these ranks and batch sizes, so the one under way is made anew.")
