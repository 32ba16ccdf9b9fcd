"""Runs a launch to its end: passes signals on, leaves no process behind and reports the first failure."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from .failures import first_failure, reported_failures
from .launch import Launch

_POLL_SECONDS = 0.05
# A rank that raised can hang on its way out, on a thread or a child, and so never look failed to torchrun.
_SECONDS_AFTER_FAILURE = 30
_SECONDS_FOR_LEFTOVERS = 3
_PR_SET_CHILD_SUBREAPER = 36


class _Ranks:
    """The ranks that have announced themselves in the run's folder."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._processes: dict[int, psutil.Process] = {}
        self.last_seen_alive: dict[int, float] = {}

    def alive(self) -> list[psutil.Process]:
        now = time.time()
        for path in self._run_dir.glob("*.pid"):
            rank = int(path.stem)
            if rank not in self.last_seen_alive:
                self.last_seen_alive[rank] = path.stat().st_mtime
                with suppress(psutil.NoSuchProcess):
                    self._processes[rank] = psutil.Process(int(path.read_text()))
        self._processes = {rank: process for rank, process in self._processes.items() if _is_alive(process)}
        self.last_seen_alive.update(dict.fromkeys(self._processes, now))
        return list(self._processes.values())


def supervise(launch: Launch, shutdown_timeout: float) -> int:
    """Return the exit code for the run. Takes charge of every child of this process."""
    if sys.platform == "linux":
        # Orphans become our children instead of init's, so even a daemon that a rank started is found.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    ranks = _Ranks(launch.run_dir)
    with _collect_stop_signals() as received:
        # Its own session keeps the terminal's Ctrl-C from it: the ranks get each signal once, from here.
        starter = subprocess.Popen(launch.command, env=launch.env, pass_fds=launch.pass_fds, start_new_session=True)
        try:
            _watch(starter, ranks, launch.run_dir, received)
            stop_signal = received[0] if received else None
            if stop_signal:
                if launch.stand_down_signal:
                    starter.send_signal(launch.stand_down_signal)
                _stop_ranks(ranks, received, shutdown_timeout)
        finally:
            starter.kill()
            starter.wait()
            _end_leftovers(ranks)

    failure = first_failure(launch.run_dir, ranks.last_seen_alive)
    if stop_signal:
        if failure and failure.message:
            _say(failure.describe())
        return 128 + stop_signal
    if starter.returncode == 0:
        return 0
    if failure:
        _say(failure.describe())
        return failure.shell_exit_code
    _say(f"the process that starts the ranks ended with code {starter.returncode}; any message from it is above.")
    return 1


@contextmanager
def _collect_stop_signals() -> Iterator[list[signal.Signals]]:
    received: list[signal.Signals] = []
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Respect nohup.
        numbers.append(signal.SIGHUP)
    previous = {
        number: signal.signal(number, lambda got, _: received.append(signal.Signals(got))) for number in numbers
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _watch(starter: subprocess.Popen[bytes], ranks: _Ranks, run_dir: Path, received: list[signal.Signals]) -> None:
    while starter.poll() is None and not received:
        ranks.alive()
        if any(time.time() > failure.time + _SECONDS_AFTER_FAILURE for failure in reported_failures(run_dir)):
            return
        time.sleep(_POLL_SECONDS)


def _stop_ranks(ranks: _Ranks, received: list[signal.Signals], timeout: float) -> None:
    stop_signal = received[0]
    _say(f"got {stop_signal.name}; the ranks have {timeout:g} s to finish. Press Ctrl-C to end them now.")
    deadline = time.monotonic() + timeout
    signalled: set[int] = set()
    while alive := ranks.alive():
        for pid in {process.pid for process in alive} - signalled:
            signalled.add(pid)
            with suppress(ProcessLookupError):
                # Ctrl-C reaches a rank's children too, as in a terminal. SIGTERM must not: a data loader
                # whose worker dies raises an error in the rank, in the middle of its save.
                whole_group = stop_signal == signal.SIGINT and os.getpgid(pid) == pid
                (os.killpg if whole_group else os.kill)(pid, stop_signal)
        if time.monotonic() > deadline or signal.SIGINT in received[1:]:
            _say(f"killing {len(alive)} rank(s) that did not finish. --shutdown_timeout sets how long they may take.")
            _send(alive, signal.SIGKILL)
            return
        time.sleep(_POLL_SECONDS)


def _end_leftovers(ranks: _Ranks) -> None:
    # SIGKILL goes twice, for whatever was forked while the first was on its way.
    for number in (signal.SIGTERM, signal.SIGKILL, signal.SIGKILL):
        leftovers = list({*ranks.alive(), *psutil.Process().children(recursive=True)})
        _send(leftovers, number)
        psutil.wait_procs(leftovers, timeout=_SECONDS_FOR_LEFTOVERS)


def _send(processes: list[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            process.send_signal(number)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _say(message: str) -> None:
    with suppress(OSError):  # After a hang-up there is no terminal, but the ranks still need stopping.
        print(f"gaudi-spawn: {message}", file=sys.stderr, flush=True)
