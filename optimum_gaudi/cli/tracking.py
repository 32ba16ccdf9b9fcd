"""How the launcher sees and signals the ranks: through files under torchrun, and through keepers otherwise."""

import json
import secrets
import signal
import socket
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from .failures import Failure, earliest, first_failure, reported_failures
from .keeper import signal_rank

_HELLO_SECONDS = 20
_HELLO_BYTES = 1024
_LAST_REPORT_SECONDS = 3
_LOST = "Contact with it was lost: it was killed, or its host is down."


class LocalRanks:
    """The ranks that have announced themselves in the run's folder."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._processes: dict[int, psutil.Process] = {}
        self._last_seen_alive: dict[int, float] = {}
        self._sent: set[tuple[int, int]] = set()

    def alive(self) -> int:
        now = time.time()
        for path in self._run_dir.glob("*.pid"):
            rank = int(path.stem)
            if rank not in self._last_seen_alive:
                self._last_seen_alive[rank] = path.stat().st_mtime
                with suppress(psutil.NoSuchProcess):
                    self._processes[rank] = psutil.Process(int(path.read_text()))
        self._processes = {rank: process for rank, process in self._processes.items() if _is_alive(process)}
        self._last_seen_alive.update(dict.fromkeys(self._processes, now))
        return len(self._processes)

    def send_once(self, number: signal.Signals) -> None:
        for rank, process in self._processes.items():
            if (rank, number) not in self._sent:
                self._sent.add((rank, number))
                signal_rank(process.pid, number)

    def failures(self) -> list[Failure]:
        return reported_failures(self._run_dir)

    def first_failure(self) -> Failure | None:
        return first_failure(self._run_dir, self._last_seen_alive)


class KeptRanks:
    """The ranks whose keepers have connected. A keeper sends lines of JSON, and gets signal numbers as bytes."""

    def __init__(self, listener: socket.socket) -> None:
        self.token = secrets.token_hex(16)
        self.port: int = listener.getsockname()[1]
        self._listener = listener
        self._lock = threading.Lock()
        self._keepers: dict[int, socket.socket] = {}
        self._failures: dict[int, Failure] = {}
        self._signals = b""

    def serve(self) -> None:
        threading.Thread(target=self._accept, daemon=True).start()

    def alive(self) -> int:
        return len(self._keepers)

    def send_once(self, number: signal.Signals) -> None:
        with self._lock:
            if number not in self._signals:
                self._signals += bytes([number])
                for keeper in self._keepers.values():
                    with suppress(OSError):
                        keeper.sendall(bytes([number]))

    def failures(self) -> list[Failure]:
        with self._lock:
            return list(self._failures.values())

    def first_failure(self) -> Failure | None:
        return earliest(self.failures())

    def read_last_reports(self) -> None:
        """They may still be on their way when the starter ends."""
        deadline = time.monotonic() + _LAST_REPORT_SECONDS
        while self.alive() and time.monotonic() < deadline:
            time.sleep(0.01)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._listen_to, args=[self._listener.accept()[0]], daemon=True).start()

    def _listen_to(self, keeper: socket.socket) -> None:
        with keeper, keeper.makefile("rb") as lines:
            try:
                keeper.settimeout(_HELLO_SECONDS)
                hello = json.loads(lines.readline(_HELLO_BYTES))
                if not secrets.compare_digest(hello["token"], self.token):
                    return
                rank, ended = int(hello["rank"]), False
                keeper.settimeout(None)
                keeper.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                with self._lock:
                    keeper.sendall(b"\0" + self._signals)  # A latecomer gets the signals that it missed.
                    self._keepers[rank] = keeper
            except (OSError, ValueError, KeyError, TypeError):
                return
            with suppress(OSError, ValueError):
                for line in lines:
                    report = json.loads(line)
                    ended = report.get("ended", False)
                    if report["exit_code"]:
                        failure = Failure(
                            rank, time.time() - report["age"], report["exit_code"], report.get("message", ""), ended
                        )
                        self._record(failure)
            if not ended:
                self._record(Failure(rank, time.time(), 1, _LOST, ended=True))
            with self._lock:
                self._keepers.pop(rank, None)

    def _record(self, failure: Failure) -> None:
        with self._lock:
            first = self._failures.get(failure.rank, failure)
            self._failures[failure.rank] = replace(first, ended=failure.ended)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
