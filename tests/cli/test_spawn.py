import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from optimum_gaudi.cli.launch import single_node_env
from optimum_gaudi.cli.spawn import main

from .starters import needs_deepspeed, needs_mpi

pytestmark = pytest.mark.host
CHECKOUT = Path(__file__).parents[2]
LAUNCHER = CHECKOUT / "examples" / "gaudi_spawn.py"
DEADLINE = 120
PRELUDE = """
import json, os, signal, subprocess, sys, time
from pathlib import Path
rank = int(os.environ["RANK"])
def ready(*pids):
    Path(f"draft{rank}").write_text(json.dumps([os.getpid(), *pids]))
    os.rename(f"draft{rank}", f"ready{rank}")
def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.02)
"""


class Job:
    """A script on two ranks, run through the launcher as a user would."""

    def __init__(self, folder, starter):
        self.starter = starter
        self.folder = folder
        self.process = None

    def start(self, body, options=(), arguments=()):
        (self.folder / "my script.py").write_text(PRELUDE + textwrap.dedent(body))
        self.process = subprocess.Popen(
            [sys.executable, LAUNCHER, "--world_size", "2", *self.starter, *options, "my script.py", *arguments],
            cwd=self.folder,
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def wait_for(self, *names):
        deadline = time.monotonic() + DEADLINE
        while not all((self.folder / name).exists() for name in names):
            assert self.process.poll() is None, self.process.stdout.read()
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def finish(self):
        output, _ = self.process.communicate(timeout=DEADLINE)
        return self.process.returncode, output

    def survivors(self):
        pids = [pid for rank in (0, 1) for pid in json.loads((self.folder / f"ready{rank}").read_text())]
        return [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE]


@pytest.fixture(
    params=[
        pytest.param([], id="torchrun"),
        pytest.param(["--use_mpi"], id="mpirun", marks=needs_mpi),
        pytest.param(["--use_deepspeed"], id="deepspeed", marks=[needs_deepspeed, pytest.mark.slow]),
    ]
)
def job(tmp_path, request):
    job = Job(tmp_path, request.param)
    yield job
    if job.process and job.process.poll() is None:
        for child in psutil.Process(job.process.pid).children(recursive=True):
            child.kill()
        job.process.kill()
        job.process.wait()


def test_script_runs_as_under_python_with_its_arguments_unchanged(job):
    arguments = [
        "--",
        "a b",
        "",
        "'\"q\"'",
        "$x",
        "$$",
        "${local_rank}",
        "*",
        "é\n\\",
        "--m",
        "--master_port",
        "x",
        "-h",
        ":",
        "%n+41~",
        "; echo x",
    ]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    (job.folder / "sibling.py").write_text("")
    body = """
        import multiprocessing, sibling
        def double(number):
            return 2 * number
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                seen = [sys.argv, os.environ["LOCAL_RANK"], os.environ["MASTER_PORT"], pool.apply(double, [2])]
            Path(f"seen{rank}").write_text(json.dumps(seen))
    """
    job.start(body, ["--master_port", port], arguments)
    code, output = job.finish()
    assert code == 0, output
    for rank in "01":
        assert json.loads((job.folder / f"seen{rank}").read_text()) == [["my script.py", *arguments], rank, port, 4]


def test_ranks_meet_on_loopback_and_the_first_error_outranks_the_broken_collective(job):
    job.start("""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        ready()
        wait_for("go")
        if rank == 1:
            raise ValueError("the real error")
        dist.barrier()
    """)
    job.wait_for("ready0", "ready1")
    family = psutil.Process(job.process.pid).children(recursive=True)
    family = [process for process in family if process.name() != "mpirun"]  # It has no setting for where it listens.
    addresses = {each.laddr.ip for process in family for each in process.net_connections("inet")}
    (job.folder / "go").touch()
    code, output = job.finish()
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
    assert code == 1
    assert output.endswith("ValueError: the real error\n")
    assert "gaudi-spawn: rank 1 failed" in output


@pytest.mark.parametrize(
    ("ending", "exit_code", "last_line"),
    [
        ("sys.exit(7)", 7, "rank 1 exited with code 7"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "rank 1 was ended by signal 9"),
    ],
)
def test_failure_is_named_and_leaves_no_process(job, ending, exit_code, last_line):
    job.start(f"""
        daemon = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(200)"], start_new_session=True)
        ready(daemon.pid)
        if rank == 1:
            wait_for("ready0")
            {ending}
        time.sleep(200)
    """)
    code, output = job.finish()
    assert code == exit_code
    assert last_line in output.splitlines()[-1]
    assert job.survivors() == []


@pytest.mark.parametrize("save_seconds", [1, pytest.param(35, marks=pytest.mark.slow)])
def test_after_sigterm_a_rank_saves_undisturbed_though_its_peer_died(job, save_seconds):
    job.start(f"""
        received = []
        if rank == 0:
            signal.signal(signal.SIGTERM, lambda *_: received.append(1))
        worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(200)"])
        ready(worker.pid)
        while not received:
            time.sleep(0.02)
        time.sleep({save_seconds})
        print("signals:", len(received), "worker alive:", worker.poll() is None)
    """)
    job.wait_for("ready0", "ready1")
    job.process.terminate()
    code, output = job.finish()
    assert code == 143
    assert "signals: 1 worker alive: True" in output
    assert job.survivors() == []


@pytest.mark.slow
def test_rank_that_raises_and_then_hangs_still_ends_the_run(job):
    job.start("""
        import threading
        threading.Thread(target=time.sleep, args=[200]).start()
        ready()
        if rank == 1:
            raise ValueError("the real error")
    """)
    code, output = job.finish()
    assert code == 1
    assert output.endswith("ValueError: the real error\n")
    assert job.survivors() == []


def test_ranks_do_not_outlive_a_killed_launcher(job):
    job.start("ready(); time.sleep(200)")
    job.wait_for("ready0", "ready1")
    job.process.kill()
    job.finish()
    assert job.survivors() == []


@pytest.mark.parametrize("ended_by", ["second Ctrl-C", "timeout"])
def test_ctrl_c_reaches_every_rank_and_stubborn_ones_are_killed(job, ended_by):
    body = """
        signal.signal(signal.SIGINT, lambda *_: Path(f"interrupted{rank}").touch())
        ready()
        time.sleep(200)
    """
    job.start(body, ["--shutdown_timeout", "1"] if ended_by == "timeout" else [])
    job.wait_for("ready0", "ready1")
    job.process.send_signal(signal.SIGINT)
    job.wait_for("interrupted0", "interrupted1")
    if ended_by == "second Ctrl-C":
        job.process.send_signal(signal.SIGINT)
    code, output = job.finish()
    assert code == 130
    assert "killing 2 rank(s)" in output
    assert job.survivors() == []


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "no script was given"),
        (["absent.py"], "'absent.py' is not a file"),
        (["--world_size", "0", __file__], "--world_size 0 is below 1"),
        (["--world_size", "two", __file__], "invalid int value: 'two'"),
        (["--master_port", "70000", __file__], "70000 is not a port"),
        (["--shutdown_timeout", "-1", __file__], "-1 is negative"),
        (["--use_mpi", "--use_deepspeed", __file__], "not allowed with argument --use_mpi"),
        (["--hostfile", "hosts", __file__], "Add --use_mpi or --use_deepspeed"),
        (["--hostfile", "absent", "--use_mpi", __file__], "'absent' cannot be read"),
        (["--unknown", __file__], "--unknown is not an option of the launcher"),
    ],
)
def test_bad_command_line(argv, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert message in capsys.readouterr().err


def test_busy_port(capsys):
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(SystemExit, match="2"):
        main(["--master_port", str(busy.getsockname()[1]), __file__])
    assert "is already in use" in capsys.readouterr().err


def test_one_card_is_not_handed_to_several_ranks(monkeypatch, tmp_path):
    monkeypatch.setenv("HLS_MODULE_ID", "3")
    assert single_node_env(["train.py"], 1, tmp_path)["HLS_MODULE_ID"] == "3"
    assert "HLS_MODULE_ID" not in single_node_env(["train.py"], 2, tmp_path)


def test_help_works_from_a_checkout_with_neither_the_package_nor_torch_installed(tmp_path):
    (tmp_path / "psutil").symlink_to(Path(psutil.__file__).parent)
    command = [sys.executable, "-S", LAUNCHER, "--help"]
    output = subprocess.check_output(command, env={"PYTHONPATH": str(tmp_path)}, text=True, timeout=DEADLINE)
    assert "--world_size" in output


@pytest.mark.parametrize(
    ("exported", "flags", "expected"),
    [
        (None, [], "0"),
        (None, ["--use_lazy_mode", "--bf16"], "1"),
        (None, ["--use_lazy_mode", "False"], "0"),
        (None, ["--use_lazy_mode=True"], "1"),
        ("1", ["--use_lazy_mode", "False"], "1"),
    ],
)
def test_the_mode_is_exported(monkeypatch, tmp_path, exported, flags, expected):
    monkeypatch.setenv("PT_HPU_LAZY_MODE", exported or "")
    assert single_node_env(["train.py", *flags], 1, tmp_path)["PT_HPU_LAZY_MODE"] == expected
