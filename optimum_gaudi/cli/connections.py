"""The launcher's end of the connections to the monitors: orders go out as bytes, reports come in as lines of JSON."""

import json
import re
import secrets
import signal
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..job import Progress
from .monitor import QUIET, WELCOME

_HELLO_SECONDS = 20
_HELLO_BYTES = 1024
_LOST = "Contact with it was lost: it was killed, or its host is down."


@dataclass(frozen=True)
class Failure:
    rank: int
    time: float
    exit_code: int  # Negative for a signal, as in subprocess.
    message: str = ""
    quiet: bool = False  # The rank has left it to the launcher to print the message.
    ended: bool = False  # A rank reports its error first, and may hang before it ends.

    @property
    def status(self) -> int:
        """As a shell would give it."""
        return self.exit_code if self.exit_code > 0 else 128 - self.exit_code

    @property
    def kind(self) -> str:
        """Without the details, which may differ each time."""
        raised = re.findall(r"^([\w.]+(?:Error|Exception))\b", self.message, re.MULTILINE)
        return raised[-1] if raised else f"exit code {self.status}"

    def describe(self) -> str:
        if self.message:
            return f"rank {self.rank} failed:\n{self.message}"
        if self.exit_code > 0:
            return f"rank {self.rank} exited with code {self.exit_code}; any message from it is above."
        hint = " The usual cause is that the host ran out of memory." if self.exit_code == -signal.SIGKILL else ""
        return f"rank {self.rank} was ended by signal {-self.exit_code} ({signal.strsignal(-self.exit_code)}).{hint}"


class Monitors:
    """The monitors that have connected with this run's token, and what they have reported."""

    def __init__(self, listener: socket.socket) -> None:
        self.progress: dict[int, Progress] = {}  # each rank's latest
        self.signs_of_life = Counter[int]()
        self.on_claim: Callable[[str], object] = lambda path: None
        self.stacks: dict[int, str] = {}
        self.token = secrets.token_hex(16)
        self.port: int = listener.getsockname()[1]
        self.running: dict[int, socket.socket] = {}
        self.failures: list[Failure] = []
        self.any_connected = False
        self._listener = listener
        self._lock = threading.Lock()
        self._orders = b""

    def serve(self) -> None:
        """Accept monitors until the listener is closed."""
        with suppress(OSError):
            while True:
                threading.Thread(target=self._read_reports, args=[self._listener.accept()[0]], daemon=True).start()

    def close(self) -> None:
        with suppress(OSError):  # On Linux, only this ends the thread that accepts.
            self._listener.shutdown(socket.SHUT_RDWR)

    def send_once(self, order: int) -> None:
        with self._lock:
            if order not in self._orders:
                self._orders += bytes([order])
                for connection in self.running.values():
                    with suppress(OSError):
                        connection.sendall(bytes([order]))

    def _read_reports(self, connection: socket.socket) -> None:
        with connection, connection.makefile("rb") as lines:
            try:
                connection.settimeout(_HELLO_SECONDS)
                hello = json.loads(lines.readline(_HELLO_BYTES))
                if not secrets.compare_digest(hello["token"], self.token):
                    return
                rank, ended = int(hello["rank"]), False
                connection.settimeout(None)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                with self._lock:
                    connection.sendall(bytes([WELCOME]) + self._orders)  # A latecomer gets the orders that it missed.
                    self.running[rank], self.any_connected = connection, True
            except (OSError, ValueError, KeyError, TypeError):
                return
            with suppress(OSError, ValueError):
                for report in map(json.loads, lines):
                    ended = report.get("ended", False)
                    self._note(rank, report)
            if not ended:
                self.failures.append(Failure(rank, time.time(), 1, _LOST, ended=True))
            with self._lock:
                self.running.pop(rank, None)

    def _note(self, rank: int, report: dict[str, Any]) -> None:
        if news := report.get("progress"):
            self.progress[rank] = self.progress.get(rank, Progress()) | news
            self.signs_of_life[rank] += 1
            if "claim" in news:
                self.on_claim(news["claim"])
        if "stacks" in report:
            self.stacks[rank] = report["stacks"]
        if report.get("exit_code"):
            self.failures.append(Failure(rank, time.time() - report.pop("age"), **report))
        if report.get("quiet"):
            self.send_once(QUIET)
