"""Stands between mpirun or deepspeed and one rank, on any host, and answers to the launcher over a socket.

Those starters cannot pass a signal on and then wait, and do not say why a rank failed. A keeper does both, and ends
the rank's processes. Started by path, so it imports nothing from the package. Usage: keeper.py KIND:TEXT ...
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

_RUN_DIR_VARIABLE = "GAUDI_SPAWN_RUN_DIR"  # As in rank.py.
_RANK_VARIABLES = {
    "mpirun": {
        "RANK": "OMPI_COMM_WORLD_RANK",
        "LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_RANK",
        "WORLD_SIZE": "OMPI_COMM_WORLD_SIZE",
        "LOCAL_WORLD_SIZE": "OMPI_COMM_WORLD_LOCAL_SIZE",
    },
    "deepspeed": {"LOCAL_WORLD_SIZE": "LOCAL_SIZE"},
}
_POLL_SECONDS = 0.02
_CONNECT_SECONDS = 20
_SECONDS_WITHOUT_LAUNCHER = 30
_SECONDS_FOR_LEFTOVERS = 3
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def pack(kind: str, text: str) -> str:
    """One readable word that no shell, pdsh (which rewrites "%") or option parser changes."""
    return f"{kind}:" + quote(text, safe="/=,:", errors="surrogateescape").replace("~", "%7E").replace("%", "+")


def unpack(words: list[str]) -> dict[str, list[str]]:
    texts = defaultdict(list)
    for word in words:
        kind, _, text = word.partition(":")
        texts[kind].append(unquote(text.replace("+", "%"), errors="surrogateescape"))
    return texts


def adopt_orphans() -> None:
    """Orphans become our children instead of init's, so even a daemon that a rank started is found."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_descendants() -> None:
    # SIGKILL goes twice, for whatever was forked while the first was on its way.
    for number in (signal.SIGTERM, signal.SIGKILL, signal.SIGKILL):
        leftovers = psutil.Process().children(recursive=True)
        for process in leftovers:
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                process.send_signal(number)
        psutil.wait_procs(leftovers, timeout=_SECONDS_FOR_LEFTOVERS)


def signal_rank(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        # Ctrl-C reaches a rank's children too, as in a terminal. SIGTERM must not: a data loader
        # whose worker dies raises an error in the rank, in the middle of its save.
        whole_group = number == signal.SIGINT and os.getpgid(pid) == pid
        (os.killpg if whole_group else os.kill)(pid, number)


def _die_with_keeper() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def _tell(launcher: socket.socket, **message: object) -> None:
    with suppress(OSError):
        launcher.sendall(json.dumps(message).encode() + b"\n")


def _connect(address: str, token: str, rank: int) -> socket.socket:
    host, _, port = address.rpartition(":")
    candidates = [host]
    if host != "127.0.0.1":
        # Where ssh came from works even if this host cannot resolve the launcher's name.
        candidates[:0] = ["127.0.0.1"] * (host == socket.gethostname()) + os.getenv("SSH_CLIENT", "").split()[:1]
    for candidate in candidates:
        with suppress(OSError):
            launcher = socket.create_connection((candidate, int(port)), timeout=_CONNECT_SECONDS)
            _tell(launcher, token=token, rank=rank)
            if launcher.recv(1) == b"\0":
                launcher.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                return launcher
    raise SystemExit(
        f"gaudi-spawn: rank {rank} on {socket.gethostname()} cannot reach the launcher on port {port} of "
        f"{' or '.join(candidates)}. Allow TCP connections from the hosts to the machine that runs gaudi-spawn."
    )


def _keep(rank: subprocess.Popen[bytes], launcher: socket.socket, error_file: Path, wanted: set[int]) -> None:
    """Until the rank ends, pass it each signal once, and report its error as soon as it has one."""
    sent: set[int] = set()
    reported, kill_at, last_alive = False, None, time.time()
    while True:
        now, exit_code = time.time(), rank.poll()
        # Ages, not times: the hosts' clocks may differ.
        if not reported and (reported := error_file.exists()):
            error = json.loads(error_file.read_text())
            _tell(launcher, age=time.time() - error.pop("time"), **error)
        if exit_code is not None:
            _tell(launcher, age=time.time() - last_alive, exit_code=exit_code, ended=True)
            return
        last_alive = now
        if select.select([] if kill_at else [launcher], [], [], _POLL_SECONDS)[0]:
            try:
                numbers = launcher.recv(16)
            except OSError:
                numbers = b""
            wanted.update(numbers or [signal.SIGTERM])
            kill_at = None if numbers else now + _SECONDS_WITHOUT_LAUNCHER
        if kill_at and now > kill_at:
            wanted.add(signal.SIGKILL)
        for number in wanted - sent:
            sent.add(number)
            signal_rank(rank.pid, number)


def main(words: list[str]) -> None:
    """Exits with 0 however the rank ends, or the starter would kill the other ranks while they save."""
    order = unpack(words)
    env = dict(os.environ) | dict(setting.split("=", 1) for setting in order["env"])
    env |= {ours: env[theirs] for ours, theirs in _RANK_VARIABLES[order["starter"][0]].items()}
    if env["WORLD_SIZE"] != "1":
        env.pop("HLS_MODULE_ID", None)

    wanted: set[int] = set()
    adopt_orphans()
    with (
        _connect(order["launcher"][0], order["token"][0], int(env["RANK"])) as launcher,
        tempfile.TemporaryDirectory(prefix="gaudi-rank-") as run_dir,
    ):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, lambda got, _: wanted.add(got))
        try:
            rank = subprocess.Popen(
                [sys.executable, "-u", Path(__file__).with_name("rank.py"), json.dumps(order["arg"])],
                env=env | {_RUN_DIR_VARIABLE: run_dir},
                cwd=order["cwd"][0],
                close_fds=False,  # For a script that uses MPI itself.
                start_new_session=True,
                preexec_fn=_die_with_keeper,
            )
            _keep(rank, launcher, Path(run_dir, f"{env['RANK']}.error"), wanted)
        except OSError as error:
            _tell(launcher, age=0, exit_code=1, ended=True, message=f"On {socket.gethostname()}: {error}")
        finally:
            end_descendants()


if __name__ == "__main__":
    main(sys.argv[1:])
