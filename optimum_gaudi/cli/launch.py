"""Builds the command and environment that start the ranks. Nothing here starts a process."""

import json
import os
import signal
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import rank, torchrun_agent
from .script_flags import switch
from .tracking import KeptRanks, LocalRanks

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Launch:
    """All that the supervisor needs to know about the program that starts the ranks."""

    command: list[str]
    env: dict[str, str]
    ranks: LocalRanks | KeptRanks
    pass_fds: tuple[int, ...] = ()
    # Tells the program to stop policing the ranks, but to keep serving them.
    stand_down_signal: signal.Signals | None = None
    # Serves the rendezvous, and gets `pass_fds`, if the program does not.
    store_command: list[str] | None = None


def rank_command(script_argv: Sequence[str]) -> list[str]:
    """The command that each rank runs under torchrun."""
    # torchrun rejects script flags that abbreviate its own, and rewrites "$$" and "$local_rank".
    # One JSON word without a dollar sign passes through it untouched.
    packed = json.dumps(list(script_argv)).replace("$", "\\u0024")
    return [sys.executable, "-u", rank.__file__, packed]


def lazy_mode(script_argv: Sequence[str]) -> str:
    """PT_HPU_LAZY_MODE for the ranks: the user's value, else what the script's flags ask for, else eager."""
    return os.environ.get("PT_HPU_LAZY_MODE") or ("1" if switch(script_argv, "use_lazy_mode") else "0")


def single_node_env(script_argv: Sequence[str], world_size: int, run_dir: Path) -> dict[str, str]:
    """This process's environment, fitted for ranks that all run on this machine."""
    env = dict(os.environ)
    env[rank.RUN_DIR_VARIABLE] = str(run_dir)
    # Always set: transformers and the bridge read an unset variable in opposite ways.
    env["PT_HPU_LAZY_MODE"] = lazy_mode(script_argv)
    env["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    if world_size > 1:
        # If inherited, it would send every rank to the same card.
        env.pop("HLS_MODULE_ID", None)
    return env


def torchrun_launch(script_argv: Sequence[str], world_size: int, listener: socket.socket, run_dir: Path) -> Launch:
    """Ranks on this machine under torchrun, which meet on the listening socket."""
    address, port = listener.getsockname()
    command = [
        *(sys.executable, "-P", torchrun_agent.__file__, str(listener.fileno()), str(run_dir)),
        "--nnodes=1",
        f"--nproc_per_node={world_size}",
        "--rdzv_backend=static",
        f"--master_addr={address}",
        f"--master_port={port}",
        f"--local_addr={address}",
        f"--log_dir={run_dir / 'torchrun'}",
        "--no_python",
        *rank_command(script_argv),
    ]
    return Launch(
        command=command,
        env=single_node_env(script_argv, world_size, run_dir),
        ranks=LocalRanks(run_dir),
        pass_fds=(listener.fileno(),),
        stand_down_signal=torchrun_agent.STAND_DOWN_SIGNAL,
    )
