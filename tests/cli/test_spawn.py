"""How real runs start and end, on two ranks whose scripts train nothing."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from optimum_gaudi.cli.spawn import main

from .launches import DEADLINE, LAUNCHER
from .starters import INSTALLED, under

pytestmark = pytest.mark.host


@pytest.fixture
def job(new_job, starter):
    return new_job(starter)


@under(quick=["mpirun", "deepspeed"], slow=["torchrun"])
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


@under(quick=["torchrun"], slow=["mpirun", "deepspeed"])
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
    family = [psutil.Process(job.process.pid), *job.family()]
    family = [process for process in family if process.name() != "mpirun"]  # It has no setting for where it listens.
    addresses = {each.laddr.ip for process in family for each in process.net_connections("inet")}
    (job.folder / "go").touch()
    code, output = job.finish()
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
    assert code == 1
    assert output.endswith("ValueError: the real error\n")
    assert "gaudi-spawn: rank 1 failed" in output


@under(quick=["mpirun"], slow=["torchrun", "deepspeed"])
def test_a_message_that_every_rank_exits_with_is_shown_once(job):
    job.start('sys.exit("data.csv, line 3: no label")')
    code, output = job.finish()
    assert code == 1
    assert output.endswith(" failed:\ndata.csv, line 3: no label\n")
    assert output.count("no label") == 1 and "Traceback" not in output


@under(quick=["mpirun"], slow=["torchrun"])
@pytest.mark.parametrize("collective", ["pipe", pytest.param("gloo", marks=pytest.mark.slow)])
def test_a_rank_that_waits_for_one_that_exits_with_a_message_adds_no_traceback(job, collective):
    # As when rank 0 reads the data first. A pipe breaks as a collective does, and needs no torch.
    broken = 'RuntimeError("Connection closed by peer")'
    connect, wait = {
        "gloo": ('import torch.distributed as dist; dist.init_process_group("gloo")', "dist.barrier()"),
        "pipe": ('pipe = os.open("pipe", os.O_RDONLY if rank else os.O_WRONLY)', f"os.read(pipe, 1); raise {broken}"),
    }[collective]
    os.mkfifo(job.folder / "pipe")
    job.start(f"""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # so that rank 1 lives to see its wait fail
        {connect}
        if rank == 0:
            raise SystemExit("data.csv, line 3: no label")
        {wait}
    """)
    code, output = job.finish()
    assert code == 1
    assert output.endswith("gaudi-spawn: rank 0 failed:\ndata.csv, line 3: no label\n")
    assert output.count("no label") == 1 and "Traceback" not in output


@under(quick=["mpirun"])
def test_an_error_of_its_own_is_shown_after_another_rank_exited_with_a_message(job):
    job.start("""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        import atexit
        if rank == 0:
            wait_for("ready1")
            atexit.register(ready)
            sys.exit("stopping")
        ready()
        wait_for("ready0")
        raise OSError("the save failed")
    """)
    code, output = job.finish()
    assert code == 1 and "OSError: the save failed" in output and output.endswith("rank 0 failed:\nstopping\n")


@under(quick=[], slow=["torchrun"])
def test_a_background_job_lives_until_the_last_rank_ends(job):
    job.start("""
        if rank == 0:
            ready(subprocess.Popen(["sh", "-c", "sleep 2; touch uploaded; exec sleep 300"]).pid)
        else:
            ready()
            wait_for("uploaded")
    """)
    assert job.finish() == (0, "")
    assert job.survivors() == []


@under(quick=[], slow=["torchrun"])
def test_ranks_get_sigterm_when_the_starter_is_killed(job):
    job.start("""
        signal.signal(signal.SIGTERM, lambda *_: (Path(f"saved{rank}").touch(), sys.exit()))
        ready()
        time.sleep(300)
    """)
    job.wait_for("ready0", "ready1")
    (starter,) = psutil.Process(job.process.pid).children()
    starter.kill()
    code, output = job.finish()
    assert code == 1 and "the process that starts the ranks ended with code -9" in output
    assert (job.folder / "saved0").exists() and (job.folder / "saved1").exists()


@under(quick=["mpirun"])
def test_no_message_is_lost_when_ranks_exit_with_different_ones(job):
    job.start("""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        import atexit
        if rank == 0:
            ready()
            wait_for("ready1")
        else:
            wait_for("ready0")  # or SIGTERM could reach rank 0 before it ignores it
            atexit.register(ready)
        sys.exit(f"fault {rank}")
    """)
    assert job.finish() == (1, "gaudi-spawn: rank 0 failed:\nfault 0\ngaudi-spawn: rank 1 failed:\nfault 1\n")


@under(quick=["mpirun"], slow=["torchrun", "deepspeed"])
@pytest.mark.parametrize(
    ("ending", "exit_code", "last_line"),
    [
        ("sys.exit(7)", 7, "rank 1 exited with code 7"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "rank 1 was ended by signal 9"),
    ],
    ids=["exit", "kill"],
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


@under(quick=["mpirun"], slow=["torchrun"])
def test_a_killed_monitor_takes_its_rank_along_and_ends_the_run(job):
    job.start("ready(); time.sleep(200)")
    job.wait_for("ready0", "ready1")
    (rank,) = json.loads((job.folder / "ready1").read_text())
    psutil.Process(rank).parent().kill()
    code, output = job.finish()
    assert code == 1
    assert "gaudi-spawn: rank 1 failed:\nContact with it was lost" in output
    assert job.survivors() == []


def start_saver(job, save_seconds):
    """After SIGTERM, rank 1 dies at once and rank 0 takes its time."""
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


def assert_saved(job):
    code, output = job.finish()
    assert code == 143
    assert "signals: 1 worker alive: True" in output
    assert job.survivors() == []


@under(quick=["torchrun", "mpirun"])
def test_after_sigterm_a_rank_saves_undisturbed_though_its_peer_died(job):
    start_saver(job, save_seconds=1)
    job.process.terminate()
    assert_saved(job)


# The next two tests each wait for over 30 s, so the starters run side by side.
@pytest.mark.slow
def test_a_save_may_outlast_the_starters_own_limits(new_job):
    jobs = {starter: new_job(starter) for starter in INSTALLED}
    for starter, job in jobs.items():
        start_saver(job, save_seconds=35)
        if starter == "torchrun":  # It alone can be kept from acting on a signal of its own.
            psutil.Process(job.process.pid).children()[0].terminate()
        job.process.terminate()
    for job in jobs.values():
        assert_saved(job)


@pytest.mark.slow
def test_rank_that_raises_and_then_hangs_still_ends_the_run(new_job):
    jobs = [new_job(starter) for starter in INSTALLED]
    for job in jobs:
        job.start("""
            import threading
            threading.Thread(target=time.sleep, args=[200]).start()
            ready()
            if rank == 1:
                raise ValueError("the real error")
        """)
    for job in jobs:
        code, output = job.finish()
        assert code == 1
        assert output.endswith("ValueError: the real error\n")
        assert job.survivors() == []


@under(quick=["torchrun"])
def test_a_signal_before_the_ranks_have_started_ends_the_run(job):
    job.start("ready(); time.sleep(200)")
    while not (family := job.family()):
        assert job.process.poll() is None
        time.sleep(0.01)
    job.process.terminate()
    assert job.finish()[0] == 143
    assert not any(process.is_running() for process in family)


@under(quick=["mpirun"], slow=["torchrun", "deepspeed"])
def test_ranks_do_not_outlive_a_killed_launcher(job):
    job.start("ready(); time.sleep(200)")
    job.wait_for("ready0", "ready1")
    job.process.kill()
    job.finish()
    assert job.survivors() == []


@under(quick=["mpirun"], slow=["torchrun"])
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
        (["--max_restarts", "-1", __file__], "--max_restarts -1 is negative"),
        (["--hang_timeout", "-1", __file__], "--hang_timeout -1 is negative"),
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


@under(quick=["mpirun"])
@pytest.mark.parametrize(("ranks", "card"), [("1", "3"), ("2", "None")])
def test_one_card_is_not_handed_to_several_ranks(job, monkeypatch, ranks, card):
    monkeypatch.setenv("HLS_MODULE_ID", "3")
    job.start('Path(f"card{rank}").write_text(str(os.getenv("HLS_MODULE_ID")))', ["--world_size", ranks])
    assert job.finish()[0] == 0
    assert (job.folder / "card0").read_text() == card


def test_help_works_from_a_checkout_with_neither_the_package_nor_torch_installed(tmp_path):
    (tmp_path / "psutil").symlink_to(Path(psutil.__file__).parent)
    command = [sys.executable, "-S", LAUNCHER, "--help"]
    output = subprocess.check_output(command, env={"PYTHONPATH": str(tmp_path)}, text=True, timeout=DEADLINE)
    assert "--world_size" in output
