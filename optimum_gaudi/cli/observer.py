"""What a monitor can tell about its rank: what it reports, whether it works at all, and where it stands."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

from ..job import PROGRESS_PIPE
from .rank import STACK_FILE, STACK_SIGNAL

_SAMPLE_SECONDS = 1
_BUSY_SHARE = 0.02  # of one core; a rank that waits for another stays below it
_SECONDS_FOR_STACKS = 0.5


class Observer:
    def __init__(self, run_dir: Path) -> None:
        self.run_dir = run_dir
        os.mkfifo(run_dir / PROGRESS_PIPE)  # Unlike a file, it works on a full disk.
        self._pipe = open(os.open(run_dir / PROGRESS_PIPE, os.O_RDWR | os.O_NONBLOCK), "rb")  # noqa: SIM115
        self._news: dict[str, object] = {}
        self._training, self._sampled_at, self._cpu_seconds = False, time.monotonic(), 0.0

    def look(self, pid: int) -> dict[str, object]:
        """The signs of life that have not been passed on. The caller clears them once they are."""
        for line in (self._pipe.read() or b"").splitlines():
            with suppress(ValueError):
                self._news |= json.loads(line)
                self._training = bool(self._news.get("doing", self._training))
        # The script's own code makes no reports, and may rightly take hours, so there any work counts.
        if not self._training and (elapsed := time.monotonic() - self._sampled_at) > _SAMPLE_SECONDS:
            before, self._cpu_seconds, self._sampled_at = self._cpu_seconds, _cpu_seconds(pid), time.monotonic()
            if abs(self._cpu_seconds - before) > _BUSY_SHARE * elapsed:
                self._news["doing"] = ""
        return self._news

    def stacks(self, pid: int) -> str:
        with suppress(OSError, psutil.Error):
            if psutil.Process(pid).status() == psutil.STATUS_STOPPED:
                return "It was stopped by a signal."
            os.kill(pid, STACK_SIGNAL)
            time.sleep(_SECONDS_FOR_STACKS)
            return (self.run_dir / STACK_FILE).read_text(errors="replace").rstrip()
        return ""


def _cpu_seconds(pid: int) -> float:
    """Of a process and all that it has started."""
    total = 0.0
    with suppress(psutil.Error):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with suppress(psutil.Error):
                total += sum(process.cpu_times()[:4])
    return total
