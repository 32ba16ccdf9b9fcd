"""Whatever befalls a job under --max_restarts, it ends with the unbroken run's weights."""

import json
import os
import pickle
import random
import re
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from ..support.ranks import on_ranks
from ..support.runs import assert_same_files, train
from .starters import FLAGS, needs_deepspeed, needs_mpi

pytestmark = [pytest.mark.host, pytest.mark.slow]
CHECKOUT = Path(__file__).parents[2]
STEPS_PER_FAULT = 6
KINDS = {"kill one": 8, "kill all": 6, "stop": 2, "full disk": 3}


def draw_faults(seed, count):
    rng = random.Random(seed)
    kinds = [*KINDS, *rng.choices([*KINDS], KINDS.values(), k=count)][:count]
    faults = []
    for index, kind in enumerate(rng.sample(kinds, count), 1):
        moment = {"change": rng.randrange(24)} if rng.random() < 0.5 else {"delay": rng.random() / 20}
        faults.append({"kind": kind, "rank": rng.randrange(2), "step": index * STEPS_PER_FAULT - rng.randrange(2)})
        faults[-1] |= moment
    return faults


def processes_with(marker):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] * (marker in " ".join(process.cmdline()) and process.status() != psutil.STATUS_ZOMBIE)
    return found


def run_through(faults, run, folder, options):
    """Returns the launcher's output, once the job has ended well and has left nothing behind."""
    (folder / "job").write_bytes(pickle.dumps((run.but(output_dir=str(folder / "out")), faults)))
    command = [sys.executable, CHECKOUT / "examples/gaudi_spawn.py", *options, "--max_restarts", str(len(faults))]
    command += ["--hang_timeout", "5", Path(__file__).with_name("faulty_script.py"), folder]
    environment = os.environ | {"PYTHONPATH": str(CHECKOUT)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        try:
            output = job.communicate(timeout=120 * (len(faults) + 1))[0]
        finally:
            job.terminate()
    (folder / "log").write_text(output)
    assert job.returncode == 0, output[-6000:]
    assert processes_with(str(folder)) == []
    assert output.count("starting the job again") == len(faults)
    return output


@pytest.mark.parametrize("async_save", [False, True], ids=["blocking", "async"])
@pytest.mark.parametrize(
    ("starter", "count"),
    [
        ("torchrun", 20),
        pytest.param("mpirun", 70, marks=needs_mpi),
        pytest.param("deepspeed", 10, marks=needs_deepspeed),
    ],
)
def test_two_hundred_faults(job, tmp_path, starter, count, async_save):
    faults = draw_faults(f"{starter} {async_save}", count)
    run = job(fsdp=True, fp8=True, config={"attention_dropout": 0.1}, max_steps=count * STEPS_PER_FAULT + 20)
    on_ranks(2, train, run, save=tmp_path / "unbroken", deadline=900)
    run = run.saving(tmp_path, save_total_limit=1, async_save=async_save)
    output = run_through(faults, run, tmp_path, ["--world_size", "2", *FLAGS[starter]])

    assert_same_files(tmp_path / "final", tmp_path / "unbroken", tolerance=0)
    assert os.listdir(tmp_path / "out") == [f"checkpoint-{run.args['max_steps']}"]
    struck = [json.loads(line) for line in (tmp_path / "struck").read_text().splitlines()]
    assert [kind for kind, _ in struck] == [fault["kind"] for fault in faults]
    assert output.count("It was stopped by a signal") == sum(kind == "stop" for kind, _ in struck) > 0
    # No start goes back further than the save that was on its way.
    resumed = [int(step) for step in re.findall(r"Resuming from \S+checkpoint-(\d+)", output)]
    assert all(step >= fault["step"] - 4 for step, fault in zip(resumed, faults, strict=True))
    assert any(in_save for _, in_save in struck)
    print(f"{Counter(kind for kind, _ in struck)}; {sum(in_save for _, in_save in struck)} during a save")
