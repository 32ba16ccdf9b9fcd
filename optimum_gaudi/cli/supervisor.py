"""Runs one start of a job to its end: passes signals on, leaves no process behind and reports the first failure."""

import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from .connections import Failure, Monitors
from .launch import Launch
from .monitor import STOP_SIGNALS, become_subreaper, end_descendants
from .watchdog import Watchdog

_HUNG = 124  # as `timeout` exits
_POLL_SECONDS = 0.05
_SECONDS_AFTER_FAILURE = 30
_SECONDS_FOR_LAST_OUTPUT = 10
_SECONDS_FOR_LAST_REPORTS = 3


@dataclass(frozen=True)
class Ending:
    exit_code: int
    cause: str | None = None  # What kind of fault it was. None after success, and if someone stopped the job.


@contextmanager
def catching_stop_signals() -> Iterator[list[signal.Signals]]:
    """Gives the list of those that have come."""
    received: list[signal.Signals] = []
    with ExitStack() as cleanup:
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Respect nohup.
                previous = signal.signal(number, lambda got, _: received.append(signal.Signals(got)))
                cleanup.callback(signal.signal, number, previous)
        yield received


def supervise(
    launch: Launch, monitors: Monitors, received: list[signal.Signals], shutdown_timeout: float, hang_timeout: float
) -> Ending:
    """Takes charge of every child of this process."""
    become_subreaper()
    threading.Thread(target=monitors.serve, daemon=True).start()
    watchdog = Watchdog(monitors, hang_timeout)
    with ExitStack() as cleanup:
        cleanup.callback(monitors.close)
        cleanup.callback(end_descendants)
        starter = launch.start(cleanup)
        cleanup.callback(_kill_ranks, starter, monitors)
        own_failures = _watch(starter, monitors, watchdog, received)
        if stop_signal := next(iter(received), None):
            patience = f"the ranks have {shutdown_timeout:g} s to finish"
            say(f"got {stop_signal.name}; {patience}. Press Ctrl-C to end them now.")
            _stop_ranks(monitors, stop_signal, received, shutdown_timeout)
        elif watchdog.barked:
            say(watchdog.describe())
            return Ending(_HUNG, "a hang")
        if starter_died := bool(starter.poll()) and not stop_signal and not monitors.failures:
            _stop_ranks(monitors, signal.SIGTERM, received, _SECONDS_AFTER_FAILURE)

    failure = None if starter_died else _first_failure(monitors.failures)
    if failure:
        # Ranks leave it to the launcher to print a sys.exit("message"). Most often they all have the same one.
        others = {each.message: each for each in monitors.failures if each.quiet and each.message != failure.message}
        for other in others.values():
            say(other.describe())
        if failure.message or not stop_signal:
            say(failure.describe())
    if stop_signal:
        return Ending(128 + stop_signal)
    if failure:
        stopped = any(each.status in (128 + signal.SIGTERM, 128 + signal.SIGINT) for each in own_failures)
        return Ending(failure.status, None if stopped else failure.kind)
    if starter.returncode:
        say(f"the process that starts the ranks ended with code {starter.returncode}; any message from it is above.")
        return Ending(1, "a failure of the starter")
    return Ending(0)


def _watch(
    starter: subprocess.Popen[bytes], monitors: Monitors, watchdog: Watchdog, received: list[signal.Signals]
) -> list[Failure]:
    """Until the starter ends, a signal comes, the job hangs, or the ranks have had their time after a failure.

    Returns the failures from before the launcher sent a signal.
    """
    own_failures = None
    while starter.poll() is None and not received and (monitors.failures or not watchdog.check()):
        if own_failures is None and any(failure.ended for failure in monitors.failures):
            own_failures = list(monitors.failures)
            monitors.send_once(signal.SIGTERM)
        if any(time.time() > failure.time + _SECONDS_AFTER_FAILURE for failure in monitors.failures):
            break
        time.sleep(_POLL_SECONDS)
    return own_failures or list(monitors.failures)


def _stop_ranks(monitors: Monitors, number: int, received: list[signal.Signals], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while running := len(monitors.running):
        monitors.send_once(number)
        if time.monotonic() > deadline or signal.SIGINT in received[1:]:
            say(f"killing {running} rank(s) that did not finish. --shutdown_timeout sets how long they may take.")
            return
        time.sleep(_POLL_SECONDS)


def _kill_ranks(starter: subprocess.Popen[bytes], monitors: Monitors) -> None:
    monitors.send_once(signal.SIGKILL)
    if monitors.any_connected:  # The ranks' last output comes through the starter, which ends by itself after them.
        with suppress(subprocess.TimeoutExpired):
            starter.wait(_SECONDS_FOR_LAST_OUTPUT)
    deadline = time.monotonic() + _SECONDS_FOR_LAST_REPORTS
    while monitors.running and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _first_failure(failures: list[Failure]) -> Failure | None:
    """The failure that ended the run, as opposed to those that it caused on other ranks."""
    # A rank's first report has its message; the second only tells that it has ended.
    first_reports = {failure.rank: failure for failure in reversed(failures)}
    # SIGTERM is how the survivors are stopped, so it is the cause only when there is no other.
    return min(first_reports.values(), key=lambda each: (each.exit_code == -signal.SIGTERM, each.time), default=None)


def say(message: str) -> None:
    with suppress(OSError):  # After a hang-up there is no terminal, but the ranks still need stopping.
        print(f"gaudi-spawn: {message}", file=sys.stderr, flush=True)
