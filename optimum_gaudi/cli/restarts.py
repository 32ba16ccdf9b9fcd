"""A job, as what lasts from one start to the next, and whether there is to be a next.

torchrun's own restarts do not serve: they cannot tell a stop from a crash, see no hang, and are for torchrun only.
"""

import os
import secrets
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..job import JOB_VARIABLE, LAUNCHER_VARIABLE, PAST_FIRST_RUN_VARIABLE, RESTART_VARIABLE, Progress, process_name
from .supervisor import Ending, say

_MOST_REPEATS = 3
_PAUSE_SECONDS = 5  # for each repeat: a card takes a moment to be free again
_BEAT_SECONDS = 1


class Job:
    def __init__(self, max_restarts: int) -> None:
        self.identity, self.max_restarts, self.restarts = secrets.token_hex(8), max_restarts, 0
        self._saved: set[str | None] = {None}
        self._furthest_step, self._past_first_run = 0, False
        self._causes: list[str] = []  # of the failures since the job last got further
        self._claims: set[Path] = set()
        self._closed = threading.Event()
        threading.Thread(target=self._keep_claims, daemon=True).start()

    def variables(self) -> dict[str, str]:
        restart = {RESTART_VARIABLE: str(self.restarts)} if self.max_restarts else {}
        restart |= {PAST_FIRST_RUN_VARIABLE: "1"} if self._past_first_run else {}
        return {JOB_VARIABLE: self.identity, LAUNCHER_VARIABLE: process_name(), **restart}

    def restart(self, ending: Ending, progress: list[Progress], received: list[signal.Signals]) -> bool:
        """Decide, say so, and pause."""
        if ending.cause is None or received or not self.max_restarts:
            return False
        saved, step = (
            {each.get("saved") for each in progress},
            max((each.get("step", 0) for each in progress), default=0),
        )
        if saved - self._saved or step > self._furthest_step:
            self._causes.clear()
        self._saved, self._furthest_step = self._saved | saved, max(self._furthest_step, step)
        self._past_first_run |= any(each.get("past_first_run") for each in progress)
        self._causes.append(ending.cause)
        if (repeats := self._causes.count(ending.cause)) == _MOST_REPEATS:
            say(f"giving up: {ending.cause} has ended the job {repeats} times, and it got no further in between.")
            return False
        if self.restarts == self.max_restarts:
            say(f"giving up: --max_restarts {self.max_restarts} is used up.")
            return False
        self.restarts += 1
        say(f"starting the job again after {ending.cause} (restart {self.restarts} of {self.max_restarts}).")
        until = time.monotonic() + _PAUSE_SECONDS * (repeats - 1)
        while time.monotonic() < until and not received:
            time.sleep(0.05)
        return not received

    # A rank that dies leaves its claim on the output folder behind; see checkpoints/claim.py.

    def hold(self, claim: str) -> None:
        self._claims.add(Path(claim))

    def _own_claims(self) -> Iterator[Path]:
        for path in list(self._claims):
            with suppress(OSError):
                if self.identity.encode() in path.read_bytes():
                    yield path

    def _keep_claims(self) -> None:
        """So that no other job takes the folder between two starts."""
        while not self._closed.wait(_BEAT_SECONDS):
            for path in self._own_claims():
                with suppress(OSError):
                    os.utime(path)

    def close(self) -> None:
        self._closed.set()
        for path in self._own_claims():
            with suppress(OSError):
                path.unlink()
