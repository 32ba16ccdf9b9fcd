"""Puts together what is started: the starter's command, the monitors' arguments and the environment."""

import os
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from ..mpi import is_loopback
from . import monitor, starters, store
from .connections import Monitors
from .hostfile import HOST_NAME, LOOPBACK
from .script_flags import switch

_FORWARDED_PREFIXES = ("PT_", "HCCL_", "HABANA_", "DEEPSPEED_", "FI_", "RDMA")  # the last two steer host NICs
_FORWARDED_NAMES = (
    *("PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD"),
    *("GC_KERNEL_PATH", "OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME"),
)


@dataclass(frozen=True)
class Launch:
    command: list[str]
    env: dict[str, str]
    store_command: list[str]  # Empty if the starter or rank 0 serves the rendezvous.
    listener_fds: list[int]  # For whichever of the two commands serves it.

    def start(self, cleanup: ExitStack) -> subprocess.Popen[bytes]:
        """Return the starter's process. `cleanup` kills what is started here."""

        def run(command: list[str], fds: Sequence[int], stdin: int | None = None) -> subprocess.Popen[bytes]:
            # Its own session keeps the terminal's Ctrl-C from it: the ranks get each signal once, from the launcher.
            process = subprocess.Popen(command, env=self.env, stdin=stdin, pass_fds=fds, start_new_session=True)
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            return process

        if not self.store_command:
            return run(self.command, self.listener_fds)
        run(self.store_command, self.listener_fds, stdin=subprocess.PIPE)
        return run(self.command, [])


def plan_launch(
    starter: str,
    script_argv: Sequence[str],
    hosts: Mapping[str, int],
    rendezvous: socket.socket | int,
    monitors: Monitors,
    run_dir: Path,
    job_variables: Mapping[str, str],
) -> Launch:
    """`rendezvous` is a listening socket for ranks on this machine, or else a port of the first host."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("GAUDI_SPAWN_")}  # an outer job's
    # Always set: transformers and Intel's bridge read an unset variable in opposite ways.
    env["PT_HPU_LAZY_MODE"] = env.get("PT_HPU_LAZY_MODE") or ("1" if switch(script_argv, "use_lazy_mode") else "0")
    if sum(hosts.values()) > 1:
        env.setdefault("OMP_NUM_THREADS", "1")
    if isinstance(rendezvous, socket.socket):
        launcher_host, (address, port), listener_fds = LOOPBACK, rendezvous.getsockname(), [rendezvous.fileno()]
        store_command = [sys.executable, "-P", store.__file__, str(rendezvous.fileno())]
        # With these, rank 0 joins that store. Otherwise it would open one on every interface.
        env |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}
        env["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    else:
        launcher_host, store_command, listener_fds = socket.gethostname(), [], []
        address, port = env.get("MASTER_ADDR") or next(iter(hosts)), rendezvous
        if not HOST_NAME.fullmatch(address) or (len(hosts) > 1 and is_loopback(address)):
            raise ValueError(f"MASTER_ADDR={address!r} is not the first host's name or IPv4 address. Unset it.")

    forwarded = {name: env[name] for name in env if name.startswith(_FORWARDED_PREFIXES) or name in _FORWARDED_NAMES}
    forwarded |= {"MASTER_ADDR": address, "MASTER_PORT": str(port), **job_variables}
    monitor_command = [
        *(sys.executable, monitor.__file__),
        monitor.pack("starter", starter),
        monitor.pack("launcher", f"{launcher_host}:{monitors.port}"),
        monitor.pack("token", monitors.token),
        monitor.pack("cwd", os.getcwd()),
        *(monitor.pack("env", f"{name}={value}") for name, value in sorted(forwarded.items())),
        *(monitor.pack("arg", word) for word in script_argv),
    ]
    if starter == "torchrun":  # It runs in the store's process, which spares one import of torch.
        command = [*store_command, *starters.torchrun_arguments(hosts, port, run_dir)]
        store_command = []
    else:
        command = starters.mpirun(hosts) if starter == "mpirun" else starters.deepspeed(hosts, address, port, run_dir)
    return Launch([*command, *monitor_command], env, store_command, listener_fds)
