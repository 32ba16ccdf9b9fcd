"""Checkpoint folders appear and disappear in one rename, and only when every rank agrees."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from .. import ranks
from ..messages import warn_rank_zero
from .manifest import MANIFEST, NewerFormatError, find_damage, write_manifest

STAGING = "_incomplete"  # stock's uploads leave out names that start with an underscore


def _checkpoints(run_dir: Path) -> dict[int, Path]:
    matches = ((re.fullmatch(r"checkpoint-(\d+)", path.name), path) for path in run_dir.glob("checkpoint-*"))
    return {int(match[1]): path for match, path in matches if match and path.is_dir()}


class Staging:
    """The writing of one checkpoint. All ranks take every step."""

    def __init__(self, run_dir: Path, step: int, first_on_node: bool) -> None:
        self.run_dir, self.root, self.first_on_node = run_dir, run_dir / STAGING, first_on_node
        self.folder, self.final = self.root / f"checkpoint-{step}", run_dir / f"checkpoint-{step}"
        self.owns_filesystem = False  # true on one rank per file system, which renames and removes
        self.file_systems = 1

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            self._open()
            yield
        except Exception as error:
            if self.owns_filesystem and not (self.folder / MANIFEST).exists():
                shutil.rmtree(self.root, ignore_errors=True)  # gives a full disk its room back
            raise RuntimeError(
                f"{self.final} could not be saved: {type(error).__name__}: {error}\nEarlier checkpoints are untouched. "
                "Remove the cause (is the disk full?), then go on with resume_from_checkpoint=True."
            ) from error

    def _open(self) -> None:
        with ranks.together("clearing the staging folder"):
            if self.first_on_node:
                shutil.rmtree(self.root, ignore_errors=True)
        # Each node leaves a mark. Nodes that see each other's marks share a file system.
        with ranks.together("making the staging folder"):
            if self.first_on_node:
                self.folder.mkdir(parents=True, exist_ok=True)
                (self.root / f"rank-{ranks.rank()}").touch()
        if self.first_on_node:
            self.owns_filesystem = ranks.rank() == min(
                int(path.name.removeprefix("rank-")) for path in self.root.glob("rank-*")
            )
        self.file_systems = sum(ranks.all_gather_json("counting file systems", self.owns_filesystem))

    def commit(self, run: dict[str, object]) -> None:
        with ranks.together("writing the manifest"):
            if self.owns_filesystem:
                for path in self.folder.rglob("*"):
                    _flush(path)
                write_manifest(self.folder, run)
                _flush(self.folder / MANIFEST, self.folder)
        with ranks.together("publishing the checkpoint"):
            if self.owns_filesystem:
                _publish(self.folder, self.final)

    def remove_old(self, limit: int | None, best: str | None) -> None:
        """Keep `limit` checkpoints, and always the new one and the best. Damaged ones go first, then the oldest."""
        with ranks.together("removing old checkpoints"):
            if self.owns_filesystem:
                found, kept = _checkpoints(self.run_dir), {self.final.name, Path(best or self.final).name}
                if limit and 0 < limit < len(found):
                    others = [found[step] for step in sorted(found) if found[step].name not in kept]
                    others.sort(key=lambda path: (_keep_priority(path), path.stat().st_mtime))
                    for path in others[: len(found) - limit]:
                        path.rename(self.root / f"old-{path.name}")
                shutil.rmtree(self.root, ignore_errors=True)


def _keep_priority(folder: Path) -> int:
    """0 for a damaged checkpoint, 1 for a whole one, and 2 for one that only a later release can judge."""
    try:
        return int(find_damage(folder) is None)
    except NewerFormatError:
        return 2


def _flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            if path.is_file():  # some file systems cannot flush a folder
                raise
        finally:
            os.close(descriptor)


def _publish(staged: Path, final: Path) -> None:
    if final.exists():
        final.rename(staged.with_name("replaced"))
    staged.rename(final)
    _flush(final.parent)


def _damage_on_any_rank(folder: Path) -> str | None:
    with ranks.together("looking for damage"):
        damage = find_damage(folder)
    return next((found for found in ranks.all_gather_json("sharing damage", damage) if found), None)


def choose_checkpoint(run_dir: Path, wanted: str | os.PathLike[str] | Literal[True], first_on_node: bool) -> Path:
    """The checkpoint that `resume_from_checkpoint` means. All ranks get the same answer."""
    if wanted is not True:
        if damage := _damage_on_any_rank(Path(wanted)):
            raise ValueError(
                f"{wanted} cannot be resumed: {damage}. Name another checkpoint, or pass resume_from_checkpoint=True "
                "to take the newest whole one."
            )
        return Path(wanted)
    with ranks.together("finishing a save"):  # one that was killed between its last write and its rename
        for staged in _checkpoints(run_dir / STAGING).values() if first_on_node else ():
            whole = (staged / MANIFEST).exists() and find_damage(staged) is None
            if whole and not (run_dir / staged.name).exists():
                with suppress(FileNotFoundError):  # another node on this file system was quicker
                    staged.rename(run_dir / staged.name)
    steps = {
        step for theirs in ranks.all_gather_json("listing checkpoints", list(_checkpoints(run_dir))) for step in theirs
    }
    for step in sorted(steps, reverse=True):
        folder = run_dir / f"checkpoint-{step}"
        if (damage := _damage_on_any_rank(folder)) is None:
            return folder
        warn_rank_zero(f"Passing over {folder}: {damage}.")
    raise ValueError(
        f"No valid checkpoint found in output directory ({run_dir}). Check output_dir, or start a new run by leaving "
        "out resume_from_checkpoint."
    )
