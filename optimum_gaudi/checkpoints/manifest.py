"""The list of a checkpoint's files, with their sizes and checksums."""

import hashlib
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from .. import __version__

FORMAT = 1
MANIFEST = "gaudi_checkpoint.json"
STATE = "trainer_state.json"


class Entry(NamedTuple):
    size: int
    checksum: str


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def describe(path: Path) -> Entry:
    return Entry(path.stat().st_size, checksum(path))


def describe_growing(path: Path, is_complete: Callable[[], bool]) -> Entry:
    """Reads along with a writer that only appends, so that the checksum is ready when the file is."""
    digest = xxhash.xxh3_128()
    while not (path.exists() or is_complete()):
        time.sleep(0.005)
    with path.open("rb", buffering=0) as file:
        while True:
            complete = is_complete()
            hashlib.file_digest(file, lambda: digest)
            if complete:
                return Entry(file.tell(), digest.hexdigest())
            time.sleep(0.005)


def files_in(folder: Path) -> dict[str, Path]:
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def write_manifest(folder: Path, facts: dict[str, object], entries: dict[str, Entry]) -> None:
    """It appears whole or not at all. `facts` may be an earlier manifest."""
    manifest = {"format": FORMAT, "written_by": __version__, **facts}
    manifest["files"] = {name: entry.size for name, entry in sorted(entries.items())}
    manifest["checksums"] = {name: entry.checksum for name, entry in sorted(entries.items())}
    draft = folder / f"{MANIFEST}.draft"
    draft.write_text(json.dumps(manifest, indent=2) + "\n")
    draft.replace(folder / MANIFEST)


def read_manifest(folder: Path) -> dict[str, Any]:
    """Empty for a checkpoint of stock Trainer, and if it cannot be read."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return {}
    return manifest if isinstance(manifest, dict) else {}
