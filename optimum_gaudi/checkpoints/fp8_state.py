"""FP8 scales and history: one file per rank, beside the model and never inside it."""

from dataclasses import asdict
from pathlib import Path

from .. import ranks
from ..fp8.layers import Fp8Layers
from ..fp8.recipe import Recipe
from ..messages import warn_rank_zero
from .trees import load_tree, save_tree


def _path(folder: Path, rank: int) -> Path:
    return folder / f"fp8_state_{rank}.safetensors"


def _fields(recipe: Recipe) -> dict[str, object]:
    return {key: value for key, value in asdict(recipe).items() if key != "exclude_modules"}


def _setup(fp8: Fp8Layers, tp_size: int) -> dict[str, object]:
    return {"engine": fp8.engine.name, "ranks": [ranks.world_size(), tp_size], **_fields(fp8.engine.recipe)}


def save_fp8_state(fp8: Fp8Layers, tp_size: int, folder: Path) -> None:
    run = {"setup": _setup(fp8, tp_size), "micro_batches": fp8.engine.micro_batches, "experts": fp8.takes_experts}
    run |= {"followed": fp8.followed, "keeps_micro_batches": fp8.keeps_micro_batches}
    try:
        save_tree(run | {"layers": fp8.state()}, _path(folder, ranks.rank()))
    except TypeError as error:  # an engine release with state that we do not know must not cost the checkpoint
        save_tree(run | {"layers": {}}, _path(folder, ranks.rank()))
        warn_rank_zero(f"The FP8 scales are not saved ({error}). A resumed run will measure them again.")


def load_fp8_state(fp8: Fp8Layers, fp8_config: object, tp_size: int, folder: Path) -> None:
    """The run goes on with the checkpoint's recipe, apart from the fields that `fp8_config` names."""
    own = _path(folder, ranks.rank())
    path = own if own.exists() else _path(folder, 0)  # there may be more ranks now
    saved = load_tree(path) if path.exists() else None
    if saved is not None:
        # A field that is younger than the checkpoint had its default then.
        setup = _fields(Recipe()) | saved["setup"]
        _keep_recipe(fp8, Recipe.from_config(fp8_config, {key: setup[key] for key in _fields(Recipe())}), folder)
        fp8.followed |= saved.get("followed", False)
        fp8.keeps_micro_batches = saved.get("keeps_micro_batches", True)
        if fp8.selection.experts and not saved.get("experts"):
            fp8.leave_out_experts()
            warn_rank_zero(f"The experts stay out of FP8, as they were in the run that wrote {folder}.")
    if saved is not None and path == own and setup == _setup(fp8, tp_size):
        fp8.engine.micro_batches = saved.get("micro_batches", 0)
        fp8.load_state(saved["layers"])
    else:
        fp8.load_state({})
        warn_rank_zero(
            f"{folder} has no FP8 scales for this engine, recipe and number of ranks. They are measured again."
        )


def _keep_recipe(fp8: Fp8Layers, recipe: Recipe, folder: Path) -> None:
    present = _fields(fp8.engine.recipe)
    if kept := [f"{key}={value}" for key, value in _fields(recipe).items() if value != present[key]]:
        warn_rank_zero(f"The FP8 recipe keeps {', '.join(kept)} from {folder}. fp8_config can set other values.")
    fp8.engine.start(recipe)
