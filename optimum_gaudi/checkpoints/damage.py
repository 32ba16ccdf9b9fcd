"""Whether a checkpoint folder can be resumed."""

import json
import zipfile
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError, safe_open
from transformers import TrainerState

from .. import __version__, ranks
from ..messages import warn_rank_zero
from .manifest import FORMAT, MANIFEST, STATE, checksum, files_in, read_manifest

_INDEX = "model.safetensors.index.json"
_WEIGHTS = ("model.safetensors*", "**/adapter_model.*", "pytorch_model.bin*", "global_step*")
_TENSOR_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")
_READ_ON_RESUME = (STATE, _INDEX, "config.json", "adapter_config.json", "latest")
_NEVER_READ = "training_args.bin"


class NewerFormatError(ValueError):
    """Not damage, so such a checkpoint is never passed over or removed."""


def find_damage(folder: Path) -> str | None:
    """Why a checkpoint cannot be resumed, with the file's name, or None. It is quick: no checksum is compared."""
    return _inspect(folder, lambda name: True, compared=set())[0]


def verify(folder: Path, wanted: Callable[[str], bool] = lambda name: True) -> str | None:
    """As `find_damage`, with the checksums of the `wanted` files, which the ranks share out. All get one answer."""
    with ranks.together("looking for damage"):
        damage, edited = _inspect(folder, wanted, compared=_own_share(folder))
    findings = ranks.all_gather_json("sharing damage", (damage, edited))
    if damage := next((found for found, _ in findings if found), None):
        return damage
    if edited := sorted({name for _, names in findings for name in names}):
        warn_rank_zero(f"{folder} is used as it is now, though these were edited or removed: {', '.join(edited)}.")
    return None


def _own_share(folder: Path) -> set[str]:
    """The ranks that see the same copy of the folder split its bytes about evenly."""
    status = (folder / MANIFEST).stat() if (folder / MANIFEST).exists() else None
    copies = ranks.all_gather_json("comparing folders", status and f"{status.st_ino} {status.st_ctime_ns}")
    loads = {rank: 0 for rank, copy in enumerate(copies) if copy == copies[ranks.rank()]}
    own = set()
    for name, size in sorted((_sizes(folder) or {}).items(), key=lambda entry: -entry[1]):
        reader = min(loads, key=loads.__getitem__)
        loads[reader] += size
        own |= {name} if reader == ranks.rank() else set()
    return own


def _sizes(folder: Path) -> dict[str, int] | None:
    """None if there is no manifest that can be read."""
    manifest = read_manifest(folder)
    if isinstance(version := manifest.get("format"), int) and version > FORMAT:
        raise NewerFormatError(
            f"{folder} has checkpoint format {version}, and optimum_gaudi {__version__} reads formats up to "
            f"{FORMAT}. Upgrade to {manifest.get('written_by', 'the release that wrote it')} or later."
        )
    try:
        return {name: int(size) for name, size in manifest["files"].items()} if version == FORMAT else None
    except (KeyError, AttributeError, TypeError, ValueError):
        return None


def _inspect(folder: Path, wanted: Callable[[str], bool], compared: set[str]) -> tuple[str | None, list[str]]:
    """The first damage, and the files that have changed without harm."""
    if not folder.is_dir():
        return "the folder does not exist", []
    if not (folder / MANIFEST).exists():
        return _damage_without_manifest(folder), []
    if (sizes := _sizes(folder)) is None:
        return f"{MANIFEST} is unreadable", []
    checksums, edited = read_manifest(folder).get("checksums", {}), []
    for name in filter(wanted, sizes):
        path = folder / name
        try:
            change = _change(path, sizes[name], checksums.get(name) if name in compared else None)
            # Without checksums, only parsing finds damage that keeps a file's size.
            harm = _harm(path, change) if change else None if checksums else _unreadable(path)
        except OSError as error:
            harm = f"cannot be read ({error.strerror})"
        if harm:
            return f"{name} {harm}", []
        edited += [name] if change else []
    return None, edited


def _change(path: Path, size: int, expected: str | None) -> str | None:
    if not path.is_file():
        return "is missing"
    if (found := path.stat().st_size) != size:
        return f"has {found} bytes instead of {size}"
    return "does not match its checksum" if expected and checksum(path) != expected else None


def _harm(path: Path, change: str) -> str | None:
    """None if a resume can do with this file as it is now."""
    if path.name == _NEVER_READ:
        return None
    if path.suffix in _TENSOR_SUFFIXES or path.name == "latest":  # DeepSpeed's name for its folder of tensors
        return change
    if not path.exists():
        return change if path.name in _READ_ON_RESUME else None
    return _unreadable(path) if path.suffix == ".json" else change if b"\0" in path.read_bytes() else None


def _unreadable(path: Path) -> str | None:
    try:
        if path.name == STATE:
            TrainerState.load_from_json(str(path))
        elif path.name == _INDEX:
            for name in set(json.loads(path.read_bytes())["weight_map"].values()):
                if not path.with_name(name).exists():
                    return f"names {name}, which is missing"
        elif path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, framework="pt")
    except (ValueError, TypeError, KeyError, SafetensorError) as error:
        return f"is cut short or unreadable ({error})"
    return None


def _damage_without_manifest(folder: Path) -> str | None:
    if (folder / "checkpoint-is-incomplete.txt").exists():
        return "checkpoint-is-incomplete.txt marks it as unfinished"
    if not (folder / STATE).exists():  # stock writes it last
        return f"{STATE} is missing"
    if not any(any(folder.glob(pattern)) for pattern in _WEIGHTS):
        if (folder / "pytorch_model_fsdp_0").is_dir():
            return (
                "pytorch_model_fsdp_0 is stock's SHARDED_STATE_DICT, whose index is a pickle. Resume it once with "
                "stock Trainer and save with FULL_STATE_DICT"
            )
        return "model.safetensors is missing"
    for name, path in files_in(folder).items():
        if problem := _unreadable(path):
            return f"{name} {problem}"
        if path.suffix in (".pt", ".pth", ".bin") and not zipfile.is_zipfile(path):
            return f"{name} is cut short or unreadable"
    has_schedule = (folder / "scheduler.pt").exists()
    if any(folder.glob("optimizer.*")):
        return None if has_schedule else "scheduler.pt is missing"
    has_other_state = any((*folder.glob("optimizer_*"), *folder.glob("global_step*")))
    return "optimizer.pt is missing" if has_schedule and not has_other_state else None
