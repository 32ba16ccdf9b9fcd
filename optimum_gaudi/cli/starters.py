"""The torchrun, mpirun and deepspeed command lines. Each is followed by the command that it runs once per rank."""

import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from . import monitor
from .hostfile import LOOPBACK, is_local

_CPUS = Path("/sys/devices/system/cpu")


def torchrun_arguments(hosts: Mapping[str, int], port: int, run_dir: Path) -> list[str]:
    return [
        *("--nnodes=1", f"--nproc_per_node={sum(hosts.values())}", "--rdzv_backend=static"),
        *(f"--master_addr={LOOPBACK}", f"--master_port={port}", f"--local_addr={LOOPBACK}"),
        *(f"--log_dir={run_dir / 'torchrun'}", "--no_python"),
    ]


def mpirun(hosts: Mapping[str, int]) -> list[str]:
    version, world_size = _open_mpi_version(), sum(hosts.values())
    names = {"localhost": world_size} if is_local(hosts) else hosts
    command = ["mpirun", "-n", str(world_size), "--host", ",".join(f"{host}:{slots}" for host, slots in names.items())]
    if os.geteuid() == 0:
        command.append("--allow-run-as-root")
    if not is_local(hosts):
        # Every ssh connection then comes from this machine, which is how monitors find it.
        command += (
            ["--mca", "plm_rsh_no_tree_spawn", "1"] if version < 5 else ["--prtemca", "plm_ssh_no_tree_spawn", "1"]
        )
        # Intel's image has Open MPI on the path only through Docker's environment, which an ssh login lacks.
        folder = Path(str(shutil.which("mpirun"))).resolve().parent
        if folder.name == "bin" and folder != Path("/usr/bin"):  # that one would go ahead of a venv on the ranks' PATH
            command += ["--prefix", str(folder.parent)]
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


def deepspeed(hosts: Mapping[str, int], address: str, port: int, run_dir: Path) -> list[str]:
    if find_spec("deepspeed") is None:
        raise ValueError("--use_deepspeed needs DeepSpeed. Install it (on Gaudi, Intel's fork), or leave the flag out.")
    if is_local(hosts):
        # Without a hostfile it would read /job/hostfile.
        where = [f"--hostfile={os.devnull}", "--num_nodes=1", f"--num_gpus={sum(hosts.values())}"]
    else:
        for path in (sys.executable, monitor.__file__, os.getcwd()):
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
