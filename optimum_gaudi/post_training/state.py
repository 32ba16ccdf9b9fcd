"""What TRL's trainers keep outside the model and the optimizer, and a resumed run needs to go on exactly."""

from pathlib import Path
from typing import TYPE_CHECKING, cast

from transformers import PreTrainedModel

from .. import ranks
from ..checkpoints.export import exporting
from ..checkpoints.trees import load_tree, save_tree
from ..checkpoints.weights import load_weights
from ..messages import warn_rank_zero
from .reference import moving_reference

if TYPE_CHECKING:
    from ..trainer.mixin import GaudiTrainerMixin

_REFERENCE = "reference"  # a folder
_COUNTERS = ("_total_train_tokens", "entropy_coef", "_last_world_entropy")


def _path(folder: Path) -> Path:
    return folder / f"trl_state_{ranks.rank()}.safetensors"


def roll_out_length(trainer: "GaudiTrainerMixin") -> int:
    """The micro-batches that train on one roll-out, or 0 for a trainer that has none."""
    if "_buffered_inputs" not in vars(trainer):
        return 0
    return getattr(trainer.args, "steps_per_generation", 0) * getattr(trainer, "num_iterations", 1)


def _setup(trainer: "GaudiTrainerMixin") -> list[int]:
    """While these stay the same, a roll-out is cut into the same micro-batches."""
    args = trainer.args
    sizes = [args.per_device_train_batch_size, args.gradient_accumulation_steps, roll_out_length(trainer)]
    return [ranks.world_size(), trainer.state.global_step, *sizes]


def save_state(trainer: "GaudiTrainerMixin", folder: Path) -> None:
    own, length = vars(trainer), roll_out_length(trainer)
    fixed = () if own.get("use_adaptive_entropy") else _COUNTERS[1:]  # then they come from the arguments
    state = {
        "counters": {name: own[name] for name in _COUNTERS if name in own and name not in fixed},
        "metrics": dict(own.get("_metrics", {}).get("train", {})),
        "setup": _setup(trainer),
        "roll_out": [own["_step"], own["_buffered_inputs"] if own["_step"] % length else []] if length else None,
    }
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
        vars(trainer).get("_metrics", {}).get("train", {}).update(own["metrics"])
    if not (length := roll_out_length(trainer)) or trainer.args.ignore_data_skip:
        return
    if exact:
        step, batches = own["roll_out"]
        vars(trainer).update(_step=step, _buffered_inputs=trainer._gaudi.device.to_device(batches))
    elif trainer.state.global_step * trainer.args.gradient_accumulation_steps % length:
        warn_rank_zero(f"{folder} has no roll-out for these ranks and batch sizes, so the one under way is made anew.")
