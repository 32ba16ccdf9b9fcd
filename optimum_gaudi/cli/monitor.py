"""Runs one rank, on any host: passes the launcher's signals to it, reports its failure and ends what it leaves behind.

torchrun, mpirun and deepspeed kill all ranks soon after a signal or a first failure, and do not say why a rank failed.
So they start monitors, which exit with 0 however their ranks end. Usage: monitor.py KIND:TEXT ...
"""

import ctypes
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

import psutil

if __name__ == "__main__":  # Started by path: on other hosts, the launcher's PYTHONPATH is not set.
    sys.path.insert(0, str(Path(__file__).parents[2]))

from optimum_gaudi.cli.observer import Observer
from optimum_gaudi.cli.rank import ERROR_FILE, QUIET_FILE, RUN_DIR_VARIABLE
from optimum_gaudi.mpi import rank_variables

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP)
# The launcher sends single bytes: WELCOME first, then signal numbers, QUIET or WHERE.
WELCOME, WHERE, QUIET = 0, 254, 255
_POLL_SECONDS = 0.02
_CONNECT_SECONDS = 20
_SECONDS_WITHOUT_LAUNCHER = 30
_SECONDS_FOR_LEFTOVERS = 3
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def pack(kind: str, text: str) -> str:
    """One readable word that no shell, option parser, pdsh (which rewrites "%") or torchrun ("$") changes."""
    return f"{kind}:" + quote(text, safe="/=,:", errors="surrogateescape").replace("~", "%7E").replace("%", "+")


def unpack(words: list[str]) -> dict[str, list[str]]:
    texts = defaultdict(list)
    for word in words:
        kind, _, text = word.partition(":")
        texts[kind].append(unquote(text.replace("+", "%"), errors="surrogateescape"))
    return texts


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def become_subreaper() -> None:
    """Orphans become our children instead of init's, so even a daemon that a rank started is found."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def end_descendants() -> None:
    # SIGKILL goes twice, for whatever was forked while the first was on its way.
    for number in (signal.SIGTERM, signal.SIGKILL, signal.SIGKILL):
        leftovers = psutil.Process().children(recursive=True)
        for process in leftovers:
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                process.send_signal(number)
        psutil.wait_procs(leftovers, timeout=_SECONDS_FOR_LEFTOVERS)


def _send(launcher: socket.socket, **message: object) -> None:
    with suppress(OSError):
        launcher.sendall(json.dumps(message).encode() + b"\n")


def _connect(address: str, token: str, rank: int) -> socket.socket:
    host, _, port = address.rpartition(":")
    candidates = [host]
    if host != "127.0.0.1":
        # Where ssh came from works even if this host cannot resolve the launcher's name.
        candidates[:0] = os.getenv("SSH_CLIENT", "").split()[:1]
    if host == socket.gethostname():
        candidates.insert(0, "127.0.0.1")
    for candidate in candidates:
        with suppress(OSError):
            launcher = socket.create_connection((candidate, int(port)), timeout=_CONNECT_SECONDS)
            _send(launcher, token=token, rank=rank)
            if launcher.recv(1) == bytes([WELCOME]):
                launcher.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                return launcher
    raise SystemExit(
        f"gaudi-spawn: rank {rank} on {socket.gethostname()} cannot reach the launcher on port {port} of "
        f"{' or '.join(candidates)}. Allow TCP connections from the hosts to the machine that runs gaudi-spawn."
    )


def _obey(order: int, rank: subprocess.Popen[bytes], run_dir: Path) -> None:
    with suppress(OSError):
        if order == QUIET:
            (run_dir / QUIET_FILE).touch()
        elif order == signal.SIGINT:  # Ctrl-C reaches a rank's children too, as in a terminal.
            os.killpg(rank.pid, order)
        else:  # SIGTERM must not: a data loader whose worker dies raises an error in the middle of the rank's save.
            rank.send_signal(order)


def _watch(rank: subprocess.Popen[bytes], launcher: socket.socket, observer: Observer, orders: set[int]) -> None:
    """Until the rank ends, carry out each order once, and report its progress, and its error as soon as it has one."""
    obeyed: set[int] = set()
    run_dir = observer.run_dir
    reported, kill_at, last_alive = False, None, time.time()
    while True:
        now, exit_code = time.time(), rank.poll()
        # A launcher that is suspended reads nothing, and must not hold the monitor up.
        if (news := observer.look(rank.pid)) and select.select([], [launcher], [], 0)[1]:
            _send(launcher, progress=news)
            news.clear()
        # Reports give ages, not times: the hosts' clocks may differ.
        if not reported and (reported := (run_dir / ERROR_FILE).exists()):
            error = json.loads((run_dir / ERROR_FILE).read_text())
            _send(launcher, age=time.time() - error.pop("time"), **error)
        if exit_code is not None:
            _send(launcher, age=time.time() - last_alive, exit_code=exit_code, ended=True)
            return
        last_alive = now
        if select.select([] if kill_at else [launcher], [], [], _POLL_SECONDS)[0]:
            try:
                received = launcher.recv(16)
            except OSError:
                received = b""
            orders.update(received or [signal.SIGTERM])  # Nothing received: the launcher is gone.
            kill_at = None if received else now + _SECONDS_WITHOUT_LAUNCHER
        if kill_at and now > kill_at:
            orders.add(signal.SIGKILL)
        for order in orders - obeyed:
            obeyed.add(order)
            _send(launcher, stacks=observer.stacks(rank.pid)) if order == WHERE else _obey(order, rank, run_dir)


def main(words: list[str]) -> None:
    given = unpack(words)
    env = dict(os.environ) | dict(setting.split("=", 1) for setting in given["env"])
    if given["starter"] == ["mpirun"]:
        env |= rank_variables(env)
    elif given["starter"] == ["deepspeed"]:
        env["LOCAL_WORLD_SIZE"] = env["LOCAL_SIZE"]
    if env["WORLD_SIZE"] != "1":
        env.pop("HLS_MODULE_ID", None)  # It would send every rank to the same card.

    orders: set[int] = set()
    become_subreaper()
    with (
        _connect(given["launcher"][0], given["token"][0], int(env["RANK"])) as launcher,
        tempfile.TemporaryDirectory(prefix="gaudi-rank-") as run_dir,
    ):
        for number in STOP_SIGNALS:
            signal.signal(number, lambda got, _: orders.add(got))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # store.py blocks them, and children inherit that.
        try:
            observer = Observer(Path(run_dir))
            rank = subprocess.Popen(
                [sys.executable, "-u", Path(__file__).with_name("rank.py"), json.dumps(given["arg"])],
                env=env | {RUN_DIR_VARIABLE: run_dir},
                cwd=given["cwd"][0],
                close_fds=False,  # For a script that uses MPI itself.
                start_new_session=True,
                preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),  # The rank dies with its monitor.
            )
            _watch(rank, launcher, observer, orders)
        except OSError as error:
            _send(launcher, age=0, exit_code=1, ended=True, message=f"On {socket.gethostname()}: {error}")
        finally:
            # A background job may go on until the last rank ends, when the launcher stops it. Only torchrun allows
            # that: the other starters wait for its output to close, and may be on another host than the launcher.
            if orders or given["starter"] != ["torchrun"]:
                end_descendants()


if __name__ == "__main__":
    main(sys.argv[1:])
