"""When a job starts again, and when the watchdog ends it. The scripts report as a trainer would, and train nothing."""

import os
import signal
import textwrap
import time

import psutil
import pytest

from .launches import CHECKOUT
from .starters import needs_mpi, under

pytestmark = pytest.mark.host
PRELUDE = f"""
sys.path.insert(0, {str(CHECKOUT)!r})
from optimum_gaudi.job import report
start = int(os.environ.get("GAUDI_SPAWN_RESTART", 0))
"""


@pytest.fixture
def job(new_job, starter):
    return new_job(starter)


def start(job, body, *options):
    job.start(PRELUDE + textwrap.dedent(body), options)


def run(job, body, *options):
    start(job, body, *options)
    return job.finish()


@under(quick=["mpirun"], slow=["torchrun", "deepspeed"])
def test_a_crash_a_kill_and_a_hang_are_each_followed_by_a_new_start(job):
    body = """
        def stuck_here():
            time.sleep(200)
        ready(subprocess.Popen(["sleep", "200"], start_new_session=True).pid)
        Path(f"job{start}-{rank}").write_text(os.environ["GAUDI_SPAWN_JOB"])
        wait_for(f"job{start}-{1 - rank}")
        report(doing="step 7")
        if (start, rank) == (0, 1):
            raise ValueError("a crash")
        if (start, rank) in [(1, 0), (2, 1)]:
            os.kill(os.getpid(), signal.SIGKILL if start == 1 else signal.SIGSTOP)
        if start < 3:
            stuck_here()
    """
    code, output = run(job, body, "--max_restarts", "3", "--hang_timeout", "2")
    assert code == 0, output
    for number, cause in enumerate(["ValueError", "exit code 137", "a hang"], 1):
        assert f"starting the job again after {cause} (restart {number} of 3)" in output
    first, second = output.partition("Rank 0 has been in step 7")[2].split("Rank 1 has been in step 7")
    assert "in stuck_here" in first and "It was stopped by a signal" in second
    assert len({path.read_text() for path in job.folder.glob("job*")}) == 1
    assert job.survivors() == []


@under(quick=[], slow=["mpirun"])
@pytest.mark.parametrize(
    ("progress", "starts", "last_line"),
    [
        ("step=5, saved='checkpoint-4'", 3, "KeyError has ended the job 3 times, and it got no further in between."),
        ("step=start + 1", 5, "--max_restarts 4 is used up."),
        ("saved=f'checkpoint-{start}'", 5, "--max_restarts 4 is used up."),
    ],
)
def test_only_a_job_that_gets_further_keeps_starting(job, progress, starts, last_line):
    code, output = run(job, f"report({progress}); raise KeyError(os.getpid())", "--max_restarts", "4")
    assert code == 1 and output.endswith(f"giving up: {last_line}\n")
    assert output.count("starting the job again") == starts - 1


@under(quick=["mpirun"], slow=["torchrun"])
@pytest.mark.parametrize(
    ("target", "number"),
    [
        ("rank", signal.SIGTERM),
        *(pytest.param("launcher", each, marks=pytest.mark.slow) for each in (signal.SIGTERM, signal.SIGINT)),
        pytest.param("rank", signal.SIGINT, marks=pytest.mark.slow),
    ],
)
def test_a_stop_by_the_user_is_final(job, target, number):
    start(job, "Path(f'pid{rank}').write_text(str(os.getpid())); ready(); time.sleep(200)", "--max_restarts", "3")
    job.wait_for("ready0", "ready1")
    os.kill(job.process.pid if target == "launcher" else int((job.folder / "pid1").read_text()), number)
    code, output = job.finish()
    assert code == 128 + number and "again" not in output


@under(quick=[], slow=["mpirun"])
def test_the_watchdog_leaves_room_for_slow_work_and_ends_an_idle_script(job):
    body = """
        until = time.monotonic() + 9
        while rank == 0 and time.monotonic() < until:  # as when rank 0 prepares the data
            pass
        ready()
        wait_for("ready0")
        report(doing="the evaluation", slow=True)
        time.sleep(4)
        for step in range(10):
            report(doing=f"step {step}", slow=False)
            time.sleep(0.3)
        print("trained")
        report(doing="")
        time.sleep(200)
    """
    code, output = run(job, body, "--hang_timeout", "1")
    assert code == 124 and output.count("trained") == 2
    assert "Rank 1 has been in the script's own code" in output and "again" not in output


@under(quick=[], slow=["mpirun"])
def test_a_job_that_is_suspended_as_a_whole_does_not_hang(job):
    start(job, "report(doing='step 1'); ready(); wait_for('go')", "--hang_timeout", "4")
    job.wait_for("ready0", "ready1")
    everyone = [psutil.Process(job.process.pid), *job.family()]
    for action in (psutil.Process.suspend, lambda _: time.sleep(6 / len(everyone)), psutil.Process.resume):
        for process in everyone:
            action(process)
    time.sleep(0.5)
    (job.folder / "go").touch()
    assert job.finish()[0] == 0


@under(quick=[], slow=["mpirun"])
def test_the_launcher_keeps_the_claim_between_starts_and_removes_it_at_the_end(job):
    body = """
        claim = Path("_claim.json").absolute()
        if rank == 0 and start == 0:
            claim.write_text(os.environ["GAUDI_SPAWN_JOB"])
            report(claim=str(claim))
            os.kill(os.getpid(), signal.SIGKILL)
        before = start and claim.stat().st_mtime_ns
        time.sleep(3)
        assert claim.stat().st_mtime_ns > before
    """
    assert run(job, body, "--max_restarts", "1")[0] == 0
    assert not (job.folder / "_claim.json").exists()


@pytest.mark.slow
@needs_mpi
def test_a_job_on_two_hosts_starts_again_when_one_of_them_goes_down(new_job, monkeypatch):
    """Both hosts are this machine, and a script stands in for ssh."""
    job = new_job("mpirun")
    (job.folder / "hosts").write_text("node-a slots=1\nnode-b slots=1\n")
    ssh = job.folder / "remote"
    ssh.write_text(
        '#!/bin/sh\nexport HOST=$1 SSH_CLIENT=127.0.0.1 TMPDIR=$(mktemp -d -p "$PWD")\nshift\nexec sh -c "$*"\n'
    )
    ssh.chmod(0o755)
    monkeypatch.setenv("OMPI_MCA_plm_rsh_agent", str(ssh))
    monkeypatch.setenv("OMPI_MCA_oob_tcp_if_include", "127.0.0.1/8")
    monkeypatch.setenv("OMPI_MCA_if_base_do_not_resolve", "1")
    body = """
        ready()
        wait_for(f"ready{1 - rank}")
        print(f"start {start} on {os.environ['HOST']}")
        if (start, rank) == (0, 1):
            os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(0 if start else 200)
    """
    code, output = run(job, body, "--hostfile", "hosts", "--max_restarts", "1")
    assert code == 0, output
    assert "Contact with it was lost" in output and "start 1 on node-a" in output and "start 1 on node-b" in output
    assert job.survivors() == []
