"""FP8 scales and history: one file per rank, beside the model and never inside it."""

from dataclasses import asdict
from pathlib import Path

from .. import ranks
from ..fp8.layers import Fp8Layers
from ..fp8.recipe import Recipe
from ..messages import warn_rank_zero
from .trees import load_tree, save_tree


def _path(folder: Path) -> Path:
    return folder / f"fp8_state_{ranks.rank()}.safetensors"


def _fields(recipe: Recipe) -> dict[str, object]:
    return {key: value for key, value in asdict(recipe).items() if key != "exclude_modules"}


def _setup(fp8: Fp8Layers, tp_size: int) -> dict[str, object]:
    return {"engine": fp8.engine.name, "ranks": [ranks.world_size(), tp_size], **_fields(fp8.recipe)}


def save_fp8_state(fp8: Fp8Layers, tp_size: int, folder: Path) -> None:
    try:
        save_tree({"setup": _setup(fp8, tp_size), "layers": fp8.state()}, _path(folder))
    except TypeError as error:  # an engine release with state that we do not know must not cost the checkpoint
        warn_rank_zero(f"The FP8 scales are not saved ({error}). A resumed run will measure them again.")


def load_fp8_state(fp8: Fp8Layers, tp_size: int, folder: Path) -> None:
    saved = load_tree(_path(folder)) if _path(folder).exists() else None
    # A field that is younger than the checkpoint had its default then.
    if saved is not None and _fields(Recipe()) | saved["setup"] == _setup(fp8, tp_size):
        fp8.load_state(saved["layers"])
    else:
        fp8.load_state({})
        warn_rank_zero(
            f"{folder} has no FP8 scales for this engine, recipe and number of ranks. They are measured again."
        )
