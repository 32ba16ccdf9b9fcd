"""One job at a time writes checkpoints into a folder.

The job leaves a file there and keeps touching it. A lock would not do: on shared storage it may be local to each host,
or outlive a host that died. No clocks are compared either. A second job watches the file, and sees whether it changes.
"""

import json
import os
import secrets
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

import psutil

from .. import job, ranks
from ..messages import logger

CLAIM = "_claim.json"  # stock's uploads leave out names that start with an underscore
_BEAT_SECONDS = 1
_DEAD_AFTER_SECONDS = 30


class Holder(TypedDict, total=False):
    token: str
    name: str  # for people
    processes: list[str]  # those that keep the file fresh: a rank, and its launcher
    job: str | None
    restart: int


class Claim:
    """All ranks take it together. On each file system, one rank is the `owner`, which renames and removes."""

    def __init__(self, folder: Path, first_on_node: bool) -> None:
        self.folder, self.path, self.owner = folder, folder / CLAIM, False
        self.token = ranks.broadcast_json("claiming the output folder", secrets.token_hex(8))
        self._released = threading.Event()
        try:
            for own_turn in (ranks.rank() == 0, first_on_node and ranks.rank() > 0):
                with ranks.together("claiming the output folder"):
                    if own_turn and self._take():
                        self.owner = True
                        threading.Thread(target=self._beat, daemon=True).start()
            self.file_systems = sum(ranks.all_gather_json("counting file systems", self.owner))
        except BaseException:
            self.release()
            raise

    def check(self) -> None:
        """A job that stood still for long may have been taken for dead."""
        if not self.owner:
            return
        if (seen := _look(self.path)) is None:  # someone has cleaned up
            self._create()
        elif seen[0].get("token") != self.token:
            raise RuntimeError(
                f"Another job has taken over {self.folder} ({seen[0].get('name')}), since this one gave no sign of "
                f"life for {_DEAD_AFTER_SECONDS} s. Give each job its own output_dir."
            )

    def release(self) -> None:
        self._released.set()
        if self.owner and self._is_held():
            self.path.unlink(missing_ok=True)

    def _take(self) -> bool:
        """False if another node of this job has it."""
        while True:
            with suppress(FileExistsError):
                self._create()
                return True
            if self._is_held():
                return False
            self._outwait_holder()

    def _create(self) -> None:
        since = time.strftime("%Y-%m-%d %H:%M:%S %Z")
        holder = Holder(
            token=self.token,
            name=f"{Path(sys.argv[0]).name}, process {os.getpid()} on {socket.gethostname()}, since {since}",
            processes=list(filter(None, [job.process_name(), os.environ.get(job.LAUNCHER_VARIABLE)])),
            job=job.job_id(),
            restart=job.restarts(),
        )
        self.folder.mkdir(parents=True, exist_ok=True)
        file = self.path.open("x")
        try:
            with file:
                json.dump(holder, file)
        except OSError:  # a full disk
            self.path.unlink()
            raise
        job.report(claim=str(self.path.absolute()))

    def _outwait_holder(self) -> None:
        """Remove the claim of a dead job, or refuse. It also returns if the claim is gone, or has become ours."""
        first = _look(self.path)
        for waited in range(_DEAD_AFTER_SECONDS * 10):
            if first is None or (seen := _look(self.path)) is None or self._is_held():
                return
            holder, states = seen[0], [*map(_state, seen[0].get("processes", ()))]
            earlier_start = holder.get("job") == job.job_id() and holder.get("restart", 0) < job.restarts()
            if earlier_start or set(states) == {psutil.STATUS_DEAD}:
                break
            if holder and (seen != first or psutil.STATUS_STOPPED in states):
                raise RuntimeError(
                    f"Another job is writing checkpoints into {self.folder}: {holder.get('name')}. Two jobs would "
                    "delete each other's checkpoints. Give this one another output_dir, or end that one first."
                )
            if waited == 30 * _BEAT_SECONDS:
                logger.warning(
                    f"[optimum_gaudi] {self.folder} was claimed by {holder.get('name', 'another job')}. Waiting up to "
                    f"{_DEAD_AFTER_SECONDS} s to be sure that it has ended."
                )
            time.sleep(0.1)
        self.path.unlink(missing_ok=True)

    def _is_held(self) -> bool:
        return (seen := _look(self.path)) is not None and seen[0].get("token") == self.token

    def _beat(self) -> None:
        while not self._released.wait(_BEAT_SECONDS):
            with suppress(OSError):
                if self._is_held():
                    os.utime(self.path)


def _look(path: Path) -> tuple[Holder, int] | None:
    """The holder, and when it last touched the file. Opening it makes NFS ask the server, which `stat` does not."""
    try:
        with path.open("rb") as file:
            touched = os.fstat(file.fileno()).st_mtime_ns
            return json.load(file), touched
    except FileNotFoundError:
        return None
    except ValueError:  # it is being written, or its job died at that moment
        return {}, touched


def _state(process: str) -> str | None:
    """None for a process that cannot be seen from here."""
    machine, _, pid = process.rpartition(" ")
    try:
        state = psutil.Process(int(pid)).status() if machine == job.machine() else None
    except psutil.NoSuchProcess:
        return psutil.STATUS_DEAD
    return psutil.STATUS_DEAD if state == psutil.STATUS_ZOMBIE else state
