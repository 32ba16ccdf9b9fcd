"""The writing of one checkpoint: it gets its name when it is whole, and old ones go when it is on disk."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from .. import ranks
from .claim import Claim
from .folders import RETIRED, STAGING, TRAINERS_FILE, TRASH, checkpoints_in, publish, surplus
from .manifest import MANIFEST, STATE, Entry, describe, describe_growing, files_in, read_manifest, write_manifest

_WRITER = re.compile(r"(?:rank[-_]|_state_)(\d+)")  # ours, stock's and DeepSpeed's names for one rank's file
Stamp = tuple[int, int, int]  # a file's inode, size and time of change


class Staging:
    """All ranks take every step, in the order of the methods."""

    def __init__(self, claim: Claim, step: int, leader: bool) -> None:
        """`leader` is true on the ranks that write the files of which there is one."""
        self.claim, self.leader = claim, leader
        self.root = claim.folder / STAGING / claim.token
        self.folder, self.final = self.root / f"checkpoint-{step}", claim.folder / f"checkpoint-{step}"
        self._earlier = [path for _, path in sorted(checkpoints_in(claim.folder).items()) if path != self.final]
        self._before = _stamps(self.final)
        self._entries: dict[tuple[str, Stamp], Future[Entry]] = {}
        self._hashers = ThreadPoolExecutor(2)
        self._own: list[str] = []  # the files that this rank answers for
        self._published: dict[str, Stamp] = {}

    @contextmanager
    def explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.claim.owner and not (self.folder / MANIFEST).exists():
                for path in (self.root / RETIRED).glob("*"):
                    path.rename(self.claim.folder / path.name)
                self._clear()  # gives a full disk its room back
            raise RuntimeError(
                f"{self.final} could not be saved: {type(error).__name__}: {error}\nEarlier checkpoints are untouched. "
                "Remove the cause (is the disk full?), then go on with resume_from_checkpoint=True."
            ) from error

    def open(self) -> None:
        with ranks.together("making the staging folder"):
            self.claim.check()
            if self.claim.owner:
                shutil.rmtree(self.root, ignore_errors=True)
                self.folder.mkdir(parents=True)
                (self.root / "open").touch()

    @contextmanager
    def writing_meanwhile(self, name: str, append: Callable[[Path], object]) -> Iterator[None]:
        """A thread fills this file during the block, and it replaces any that the block writes by that name."""
        path = self.root / name
        with ThreadPoolExecutor(2) as threads:
            written = threads.submit(append, path)
            entry = threads.submit(describe_growing, path, written.done)
            yield
        written.result()
        (self.folder / name).unlink(missing_ok=True)  # ext4 starts to flush a file that replaces another
        path.rename(self.folder / name)
        self._entries[name, _stamps(self.folder)[name]] = entry

    def start_checksums(self) -> dict[str, Future[Entry]]:
        """Of this rank's files so far. One that changes later is read again."""
        own = {name: stamp for name, stamp in _stamps(self.folder).items() if self._is_own(name)}
        for name, stamp in own.items() - self._entries.keys():
            self._entries[name, stamp] = self._hashers.submit(describe, self.folder / name)
        return {name: self._entries[name, stamp] for name, stamp in own.items()}

    def _is_own(self, name: str) -> bool:
        return int(writer[1]) == ranks.rank() if (writer := _WRITER.search(name)) else self.leader

    def take_in_strays(self) -> None:
        """What an override has written under the checkpoint's final name is part of it, as with stock."""
        for name, stamp in _stamps(self.final).items() if self.claim.owner else ():
            staged = self.folder / name
            if stamp != self._before.get(name) and not (staged.exists() and staged.stat().st_mtime_ns > stamp[2]):
                staged.parent.mkdir(parents=True, exist_ok=True)
                (self.final / name).replace(staged)

    def commit(self, facts: dict[str, object], limit: int | None, best: str | None, flush: bool) -> None:
        """Publish, and set the surplus checkpoints aside. With `flush`, the files are on disk before that."""
        with ranks.together("computing checksums"):
            own = {name: entry.result() for name, entry in self.start_checksums().items()}
            self._own = list(own)
            if flush or STATE in self._before:  # what it replaces cannot be brought back
                _flush(self.folder, self._own)
        everyones = ranks.all_gather_json("sharing checksums", own)
        with ranks.together("writing the manifest"):
            if self.claim.owner:
                write_manifest(self.folder, facts, self._all_entries([own, *everyones]))
        with ranks.together("publishing the checkpoint"):
            if self.claim.owner:
                publish(self.folder, self.final)
                self._published = _stamps(self.final)
        with ranks.together("setting old checkpoints aside"):
            kept = {self.final.name, Path(best or self.final).name}
            for path in surplus([*self._earlier, self.final], limit, kept) if self.claim.owner else ():
                (self.root / RETIRED).mkdir(exist_ok=True)
                path.rename(self.root / RETIRED / path.name)

    def _all_entries(self, reports: list[dict[str, Entry]]) -> dict[str, Entry]:
        """Of the files on this file system, once it is certain that they are as the ranks wrote them."""
        self.claim.check()
        reported = {name: Entry(*entry) for theirs in reversed(reports) for name, entry in theirs.items()}
        found = files_in(self.folder)
        if not (self.root / "open").exists() or (self.claim.file_systems == 1 and reported.keys() - found.keys()):
            raise RuntimeError(f"Files were removed from {self.folder} while it was written.")
        # Of a file that each node has written for itself, another node's report says nothing.
        trusted = [
            name for name in reported if self.claim.file_systems == 1 or name in self._own or _WRITER.search(name)
        ]
        entries = {name: reported[name] if name in trusted else describe(path) for name, path in found.items()}
        if short := [name for name, path in found.items() if _size(path) != entries[name].size]:
            raise RuntimeError(f"{found[short[0]]} has another size than its rank wrote.")
        self._own += [name for name in found if name not in trusted]
        return entries

    def finish(self) -> None:
        """Wait for the disk, and only then delete the old checkpoints. A power cut before that brings them back."""
        with ranks.together("flushing the checkpoint"):
            _flush(self.final, [*self._own, *([MANIFEST, ".", ".."] if self.claim.owner else [])])
        if self.claim.owner:
            with suppress(FileNotFoundError):  # out of `recover`'s sight in one step, so that none returns in part
                (self.root / RETIRED).rename(self.root / TRASH)
            self._clear()

    def amend(self, facts: dict[str, object]) -> None:
        """After `on_save`, which may have written files anew. Saving weights makes a new file, and damage does not."""
        now, manifest = _stamps(self.final) if self._published else {}, read_manifest(self.final)
        listed = now.keys() & manifest.get("checksums", {}).keys()
        changed = [name for name in listed if now[name] != self._published.get(name, now[name])]
        replaced = [name for name in changed if now[name][0] != self._published[name][0]]
        accepted = {name for name in replaced if name.endswith(".safetensors")}
        accepted |= {name for name in changed if not TRAINERS_FILE.fullmatch(name) and not name.endswith(".json")}
        if listed and (accepted or facts):
            entries = {name: Entry(size, manifest["checksums"][name]) for name, size in manifest["files"].items()}
            write_manifest(
                self.final, manifest | facts, entries | {name: describe(self.final / name) for name in accepted}
            )

    def _clear(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)
        with suppress(OSError):
            self.root.parent.rmdir()


def _stamps(folder: Path) -> dict[str, Stamp]:
    stamps = {}
    for name, path in files_in(folder).items():
        with suppress(FileNotFoundError):  # another rank's temporary file
            stamps[name] = ((status := path.stat()).st_ino, status.st_size, status.st_mtime_ns)
    return stamps


def _size(path: Path) -> int:
    with path.open("rb") as file:  # NFS may answer `stat` from its cache
        return file.seek(0, os.SEEK_END)


def _flush(folder: Path, names: list[str]) -> None:
    for path in map(folder.joinpath, names):
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError:
            if path.is_file():  # a callback may have removed it, and some file systems cannot flush a folder
                raise
