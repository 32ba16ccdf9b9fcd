"""What a checkpoint folder should hold, and whether it does."""

import json
import zipfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from .. import __version__

FORMAT = 1
MANIFEST = "gaudi_checkpoint.json"
_WEIGHTS = ("model.safetensors*", "**/adapter_model.*", "pytorch_model.bin*", "global_step*")


def write_manifest(folder: Path, run: dict[str, object]) -> None:
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in _files(folder)}
    manifest = {"format": FORMAT, "written_by": __version__, **run, "files": sizes}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def read_manifest(folder: Path) -> dict[str, Any]:
    """Empty for a checkpoint of stock Trainer."""
    return json.loads((folder / MANIFEST).read_bytes()) if (folder / MANIFEST).exists() else {}


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


class NewerFormatError(ValueError):
    """Not damage, so such a checkpoint is never passed over or removed."""


def find_damage(folder: Path) -> str | None:
    """Why a checkpoint cannot be resumed, with the file's name, or None."""
    if not folder.is_dir():
        return "the folder does not exist"
    if not (folder / MANIFEST).exists():
        return _damage_without_manifest(folder)
    try:
        manifest = read_manifest(folder)
        newer = manifest["format"] > FORMAT
        sizes = {} if newer else dict(manifest["files"])
    except (ValueError, KeyError, TypeError):
        return f"{MANIFEST} is unreadable"
    if newer:
        raise NewerFormatError(
            f"{folder} has checkpoint format {manifest['format']}, and optimum_gaudi {__version__} reads formats up to "
            f"{FORMAT}. Upgrade to {manifest.get('written_by', 'the release that wrote it')} or later."
        )
    for name, size in sizes.items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        if (found := (folder / name).stat().st_size) != size:
            return f"{name} has {found} bytes instead of {size}"
    return None


def _damage_without_manifest(folder: Path) -> str | None:
    if (folder / "checkpoint-is-incomplete.txt").exists():
        return "checkpoint-is-incomplete.txt marks it as unfinished"
    if not (folder / "trainer_state.json").exists():  # stock writes it last
        return "trainer_state.json is missing"
    if not any(any(folder.glob(pattern)) for pattern in _WEIGHTS):
        if (folder / "pytorch_model_fsdp_0").is_dir():
            return (
                "pytorch_model_fsdp_0 is stock's SHARDED_STATE_DICT, whose index is a pickle. Resume it once with "
                "stock Trainer and save with FULL_STATE_DICT"
            )
        return "model.safetensors is missing"
    for path in _files(folder):
        if not _is_whole(path):
            return f"{path.relative_to(folder)} is cut short or unreadable"
    index = folder / "model.safetensors.index.json"
    needed = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else set()
    if any(folder.glob("optimizer.*")):
        needed.add("scheduler.pt")
    elif (folder / "scheduler.pt").exists() and not any((*folder.glob("optimizer_*"), *folder.glob("global_step*"))):
        needed.add("optimizer.pt")
    return next((f"{name} is missing" for name in sorted(needed) if not (folder / name).exists()), None)


def _is_whole(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, framework="pt")
    except (ValueError, SafetensorError):
        return False
    return path.suffix not in (".pt", ".pth", ".bin") or zipfile.is_zipfile(path)
