"""Two ranks, started in each way that users start them, train as one process does."""

import os
import pickle
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from ..support.ranks import free_port
from ..support.runs import GLOBAL_BATCH, assert_same_run, oracle
from .starters import needs_deepspeed, needs_mpi

pytestmark = [pytest.mark.host, pytest.mark.slow]
CHECKOUT = Path(__file__).parents[2]
SCRIPT = Path(__file__).with_name("train_script.py")
DEADLINE = 240
SPAWN = [sys.executable, CHECKOUT / "examples" / "gaudi_spawn.py", "--world_size", "2"]
FSDP = {"fsdp": True}
ZERO3 = {
    "deepspeed": {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    }
}


@pytest.fixture
def check(job, tmp_path):
    """Runs each (command, variables) on the script at once, and compares every rank with stock Trainer."""
    processes = []

    def run(sharding, *nodes):
        # Given outright: under plain mpirun, WORLD_SIZE is not set until the arguments are built.
        (tmp_path / "job").write_bytes(pickle.dumps(job(per_device_train_batch_size=GLOBAL_BATCH // 2, **sharding)))
        env = os.environ | {"PYTHONPATH": str(CHECKOUT), "GLOO_SOCKET_IFNAME": "lo" if psutil.LINUX else "lo0"}
        with (tmp_path / "log").open("w") as log:
            for command, variables in nodes:
                options = {"env": env | variables, "cwd": tmp_path, "stdout": log, "stderr": log}
                processes.append(subprocess.Popen([*command, SCRIPT, tmp_path], **options))
        expected = oracle(job())
        for process in processes:
            assert process.wait(DEADLINE) == 0, (tmp_path / "log").read_text()
        for rank in (0, 1):
            result = pickle.loads((tmp_path / f"result{rank}").read_bytes())
            assert_same_run(result, expected, 1e-4)
            assert result.local_share < 0.6

    yield run
    for process in processes:
        if process.poll() is None:
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()


@pytest.mark.parametrize(
    ("flags", "sharding"),
    [
        pytest.param([], FSDP, id="torchrun"),
        pytest.param(["--use_mpi"], FSDP, id="mpirun", marks=needs_mpi),
        pytest.param(["--use_mpi"], ZERO3, id="mpirun-zero3", marks=[needs_mpi, needs_deepspeed]),
        pytest.param(["--use_deepspeed"], ZERO3, id="deepspeed", marks=needs_deepspeed),
    ],
)
def test_gaudi_spawn(check, flags, sharding):
    check(sharding, ([*SPAWN, *flags], {}))


@needs_mpi
def test_plain_mpirun(check):
    as_root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
    command = ["mpirun", "-n", "2", "--host", "localhost:2", "--bind-to", "none", *as_root, sys.executable]
    check(FSDP, (command, {"MASTER_PORT": str(free_port())}))


def test_plain_torchrun(check):
    rendezvous = ["--master_addr=127.0.0.1", "--local_addr=127.0.0.1", f"--master_port={free_port()}"]
    check(FSDP, ([sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", *rendezvous], {}))


def test_accelerate_launch(check, tmp_path):
    # --multi_gpu is accelerate's only way to start several local ranks, whatever the device.
    command = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    rendezvous = ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    check(FSDP, ([*command, *rendezvous], {"HF_HOME": str(tmp_path)}))


def test_two_nodes_with_only_the_standard_variables(check):
    shared = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    check(FSDP, *(([sys.executable], shared | {"RANK": rank}) for rank in "01"))
