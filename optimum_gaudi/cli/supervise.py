"""Runs a launch to its end: passes signals on, leaves no process behind and reports the first failure."""

import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .keeper import adopt_orphans, end_descendants
from .launch import Launch
from .tracking import KeptRanks, LocalRanks

_POLL_SECONDS = 0.05
# A rank that raised can hang on its way out, on a thread or a child, and so never look failed to torchrun.
_SECONDS_AFTER_FAILURE = 30
_SECONDS_FOR_LAST_OUTPUT = 10


def supervise(launch: Launch, shutdown_timeout: float) -> int:
    """Return the exit code for the run. Takes charge of every child of this process."""
    adopt_orphans()
    ranks = launch.ranks
    with _collect_stop_signals() as received:
        starter = _start(launch)
        try:
            _watch(starter, ranks, received)
            stop_signal = received[0] if received else None
            if stop_signal:
                if launch.stand_down_signal:
                    starter.send_signal(launch.stand_down_signal)
                _stop_ranks(ranks, received, shutdown_timeout)
        finally:
            _end(starter, ranks)

    failure = ranks.first_failure()
    if stop_signal:
        if failure and failure.message:
            say(failure.describe())
        return 128 + stop_signal
    if failure and (starter.returncode or isinstance(ranks, KeptRanks)):
        say(failure.describe())
        return failure.shell_exit_code
    if starter.returncode == 0:
        return 0
    say(f"the process that starts the ranks ended with code {starter.returncode}; any message from it is above.")
    return 1


def _start(launch: Launch) -> subprocess.Popen[bytes]:
    if isinstance(launch.ranks, KeptRanks):
        launch.ranks.serve()
    # Their own sessions keep the terminal's Ctrl-C from them: the ranks get each signal once, from here.
    pass_fds = launch.pass_fds
    if launch.store_command:
        subprocess.Popen(launch.store_command, env=launch.env, pass_fds=pass_fds, start_new_session=True)
        pass_fds = ()
    return subprocess.Popen(launch.command, env=launch.env, pass_fds=pass_fds, start_new_session=True)


def _end(starter: subprocess.Popen[bytes], ranks: LocalRanks | KeptRanks) -> None:
    if isinstance(ranks, KeptRanks):
        # The ranks' output comes through the starter, which ends by itself after them.
        ranks.send_once(signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            starter.wait(_SECONDS_FOR_LAST_OUTPUT)
        ranks.read_last_reports()
    starter.kill()
    starter.wait()
    if sys.platform != "linux" and ranks.alive():  # Only Linux hands orphans to this process.
        ranks.send_once(signal.SIGKILL)
    end_descendants()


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


def _watch(starter: subprocess.Popen[bytes], ranks: LocalRanks | KeptRanks, received: list[signal.Signals]) -> None:
    while starter.poll() is None and not received:
        ranks.alive()
        failures = ranks.failures()
        if any(failure.ended for failure in failures):
            ranks.send_once(signal.SIGTERM)
        if any(time.time() > failure.time + _SECONDS_AFTER_FAILURE for failure in failures):
            return
        time.sleep(_POLL_SECONDS)


def _stop_ranks(ranks: LocalRanks | KeptRanks, received: list[signal.Signals], timeout: float) -> None:
    stop_signal = received[0]
    say(f"got {stop_signal.name}; the ranks have {timeout:g} s to finish. Press Ctrl-C to end them now.")
    deadline = time.monotonic() + timeout
    while alive := ranks.alive():
        ranks.send_once(stop_signal)
        if time.monotonic() > deadline or signal.SIGINT in received[1:]:
            say(f"killing {alive} rank(s) that did not finish. --shutdown_timeout sets how long they may take.")
            ranks.send_once(signal.SIGKILL)
            return
        time.sleep(_POLL_SECONDS)


def say(message: str) -> None:
    with suppress(OSError):  # After a hang-up there is no terminal, but the ranks still need stopping.
        print(f"gaudi-spawn: {message}", file=sys.stderr, flush=True)
