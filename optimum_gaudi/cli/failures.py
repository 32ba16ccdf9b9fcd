"""Tells the failure that ended a run from those that it caused on other ranks."""

import json
import signal
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from .torchrun_agent import EXIT_CODES_FILE


@dataclass(frozen=True)
class Failure:
    rank: int
    time: float
    exit_code: int  # Negative for a signal, as in subprocess.
    message: str = ""
    ended: bool = False  # Known from a keeper only: torchrun itself acts on a rank's end.

    @property
    def shell_exit_code(self) -> int:
        return self.exit_code if self.exit_code > 0 else 128 - self.exit_code

    def describe(self) -> str:
        if self.message:
            return f"rank {self.rank} failed:\n{self.message}"
        if self.exit_code > 0:
            return f"rank {self.rank} exited with code {self.exit_code}; any message from it is above."
        hint = " The usual cause is that the host ran out of memory." if self.exit_code == -signal.SIGKILL else ""
        return f"rank {self.rank} was ended by signal {-self.exit_code} ({signal.strsignal(-self.exit_code)}).{hint}"


def reported_failures(run_dir: Path) -> list[Failure]:
    """The errors that ranks wrote down themselves."""
    return [Failure(int(path.stem), **json.loads(path.read_text())) for path in run_dir.glob("*.error")]


def first_failure(run_dir: Path, last_seen_alive: Mapping[int, float]) -> Failure | None:
    """The earliest failure, counting ranks that crashed or were killed without a word."""
    failures = {failure.rank: failure for failure in reported_failures(run_dir)}
    exit_codes_file = run_dir / EXIT_CODES_FILE
    if exit_codes_file.exists():
        for key, exit_code in json.loads(exit_codes_file.read_text()).items():
            rank = int(key)
            failures.setdefault(rank, Failure(rank, last_seen_alive.get(rank, float("inf")), exit_code))
    return earliest(failures.values())


def earliest(failures: Iterable[Failure]) -> Failure | None:
    # SIGTERM is how the survivors are stopped, so it is the cause only when there is no other.
    return min(failures, key=lambda each: (each.exit_code == -signal.SIGTERM, each.time), default=None)
