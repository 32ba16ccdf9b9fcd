"""The mpirun and deepspeed commands. Each starts one keeper per rank."""

import math
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from . import keeper, torchrun_agent
from .hostfile import HOST_NAME, is_loopback
from .launch import LOOPBACK, Launch, lazy_mode, single_node_env
from .tracking import KeptRanks

_FORWARDED_PREFIXES = ("PT_", "HCCL_", "HABANA_", "DEEPSPEED_")
_FORWARDED_NAMES = ("PYTHONPATH", "LD_LIBRARY_PATH", "GC_KERNEL_PATH", "OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME")
_CPUS = Path("/sys/devices/system/cpu")


def is_local(hosts: Mapping[str, int]) -> bool:
    return all(map(is_loopback, hosts))


def kept_launch(
    starter: str,
    script_argv: Sequence[str],
    hosts: Mapping[str, int],
    rendezvous: socket.socket | int,
    ranks: KeptRanks,
    run_dir: Path,
) -> Launch:
    """`rendezvous` is a listening socket for ranks on this machine, or else a port of the first host."""
    world_size, store_command = sum(hosts.values()), None
    pass_fds: tuple[int, ...] = ()
    if isinstance(rendezvous, socket.socket):
        env, launcher = single_node_env(script_argv, world_size, run_dir), LOOPBACK
        address, port = rendezvous.getsockname()
        # Rank 0 would listen on every interface, so the store is served for it, as under torchrun.
        env |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}
        store_command = [sys.executable, "-P", torchrun_agent.__file__, str(rendezvous.fileno()), str(run_dir)]
        pass_fds = (rendezvous.fileno(),)
    else:
        env, launcher = dict(os.environ) | {"PT_HPU_LAZY_MODE": lazy_mode(script_argv)}, socket.gethostname()
        address, port = os.environ.get("MASTER_ADDR") or next(iter(hosts)), rendezvous
        if not HOST_NAME.fullmatch(address) or (len(hosts) > 1 and is_loopback(address)):
            raise ValueError(f"MASTER_ADDR={address!r} is not the first host's name or IPv4 address. Unset it.")
    if world_size > 1:
        env.setdefault("OMP_NUM_THREADS", "1")

    forwarded = {name: env[name] for name in env if name.startswith(_FORWARDED_PREFIXES) or name in _FORWARDED_NAMES}
    forwarded |= {"MASTER_ADDR": address, "MASTER_PORT": str(port)}
    keeper_command = [
        *(sys.executable, keeper.__file__),
        keeper.pack("starter", starter),
        keeper.pack("launcher", f"{launcher}:{ranks.port}"),
        keeper.pack("token", ranks.token),
        keeper.pack("cwd", os.getcwd()),
        *(keeper.pack("env", f"{name}={value}") for name, value in sorted(forwarded.items())),
        *(keeper.pack("arg", word) for word in script_argv),
    ]
    command = _mpirun(hosts) if starter == "mpirun" else _deepspeed(hosts, address, port, run_dir)
    return Launch([*command, *keeper_command], env, ranks, pass_fds, store_command=store_command)


def _mpirun(hosts: Mapping[str, int]) -> list[str]:
    version, world_size = _open_mpi_version(), sum(hosts.values())
    names = {"localhost": world_size} if is_local(hosts) else hosts
    command = ["mpirun", "-n", str(world_size), "--host", ",".join(f"{host}:{slots}" for host, slots in names.items())]
    if os.geteuid() == 0:
        command.append("--allow-run-as-root")
    if not is_local(hosts):
        # Every ssh connection then comes from this machine, which is how keepers find it.
        command += (
            ["--mca", "plm_rsh_no_tree_spawn", "1"] if version < 5 else ["--prtemca", "plm_ssh_no_tree_spawn", "1"]
        )
    elif version < 5:
        command += ["--mca", "oob_tcp_if_include", f"{LOOPBACK}/8"]
    # Jobs that share a machine's cards would all be bound to its first cores.
    may_bind = is_local(hosts) and world_size > 1 and not os.environ.get("HABANA_VISIBLE_MODULES")
    if may_bind and (cores := _cores_per_rank(world_size)):
        package, rank_by = ("socket", "core") if version < 5 else ("package", "slot")
        return [*command, "--bind-to", "core", "--map-by", f"{package}:PE={cores}", "--rank-by", rank_by]
    return [*command, "--bind-to", "none", "--map-by", "slot"]


def _open_mpi_version() -> int:
    if shutil.which("mpirun") is None:
        raise ValueError("--use_mpi needs mpirun, which is not on PATH. Install Open MPI, or leave the flag out.")
    answer = subprocess.run(["mpirun", "--version"], capture_output=True, text=True, errors="replace")
    banner = (answer.stdout + answer.stderr).strip()
    version = re.search(r"\((?:Open MPI|OpenRTE)\) (\d+)\.", banner)
    if not version or int(version[1]) < 4:
        raise ValueError(f"--use_mpi needs Open MPI 4 or later, but mpirun says {banner[:200]!r}. Leave the flag out.")
    return int(version[1])


def _cores_per_rank(ranks: int) -> int:
    """0 if there are too few cores, or if this process may use only some of them."""
    if sys.platform != "linux" or len(os.sched_getaffinity(0)) != os.cpu_count():
        return 0
    packages = defaultdict(set)
    try:
        for cpu in os.sched_getaffinity(0):
            topology = _CPUS / f"cpu{cpu}" / "topology"
            packages[(topology / "physical_package_id").read_text()].add((topology / "core_id").read_text())
    except OSError:
        return 0
    return min(map(len, packages.values())) // math.ceil(ranks / len(packages))


def _deepspeed(hosts: Mapping[str, int], address: str, port: int, run_dir: Path) -> list[str]:
    if find_spec("deepspeed") is None:
        raise ValueError("--use_deepspeed needs DeepSpeed. Install it (on Gaudi, Intel's fork), or leave the flag out.")
    if is_local(hosts):
        # Without a hostfile it would read /job/hostfile.
        where = [f"--hostfile={os.devnull}", "--num_nodes=1", f"--num_gpus={sum(hosts.values())}"]
    else:
        for path in (sys.executable, keeper.__file__, os.getcwd()):
            if shlex.quote(path) != path or "%" in path:
                raise ValueError(f"deepspeed would hand {path!r} to a shell unquoted. Use a plain path, or --use_mpi.")
        # Its own parser knows neither a BOM nor every comment.
        hostfile = run_dir / "hostfile"
        hostfile.write_text("".join(f"{host} slots={slots}\n" for host, slots in hosts.items()))
        where = [f"--hostfile={hostfile}", "--force_multi"]
    return [
        *(sys.executable, "-P", "-m", "deepspeed.launcher.runner", *where),
        *(f"--master_addr={address}", f"--master_port={port}", "--no_local_rank", "--no_python"),
    ]
