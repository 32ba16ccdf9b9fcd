"""A script that trains nothing, on two ranks of a real launch."""

import json
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from .starters import FLAGS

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
        self.flags = FLAGS[starter]
        self.folder = folder
        self.process = None

    def start(self, body, options=(), arguments=()):
        (self.folder / "my script.py").write_text(PRELUDE + textwrap.dedent(body))
        self.process = subprocess.Popen(
            [sys.executable, LAUNCHER, "--world_size", "2", *self.flags, *options, "my script.py", *arguments],
            cwd=self.folder,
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

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def survivors(self):
        pids = [pid for rank in (0, 1) for pid in json.loads((self.folder / f"ready{rank}").read_text())]
        return [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE]


@pytest.fixture
def new_job(tmp_path):
    jobs = []

    def make(starter):
        (folder := tmp_path / starter).mkdir()
        jobs.append(Job(folder, starter))
        return jobs[-1]

    yield make
    for job in jobs:
        if job.process and job.process.poll() is None:
            for process in [*job.family(), job.process]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            job.process.wait()
