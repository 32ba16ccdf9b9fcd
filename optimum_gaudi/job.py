"""What a rank knows of the `gaudi-spawn` job that it belongs to, and what it tells the launcher.

The launcher uses it too, so it does not import torch. Without that launcher there is no job, and reports go nowhere.
"""

import json
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import TypedDict, Unpack

from .cli.rank import RUN_DIR_VARIABLE

JOB_VARIABLE = "GAUDI_SPAWN_JOB"  # the same in every start of a job
LAUNCHER_VARIABLE = "GAUDI_SPAWN_LAUNCHER"
RESTART_VARIABLE = "GAUDI_SPAWN_RESTART"  # 0 in the first start; unset if there can be no second
PAST_FIRST_RUN_VARIABLE = "GAUDI_SPAWN_PAST_FIRST_RUN"  # set if an earlier start got beyond its first call of `train`
PROGRESS_PIPE = "progress"


class Progress(TypedDict, total=False):
    doing: str  # such as "step 12"; empty outside `train`
    slow: bool  # whether that may take far longer than a step
    step: int
    saved: str  # the newest checkpoint
    past_first_run: bool
    claim: str  # the file by which the job holds its output folder


def job_id() -> str | None:
    return os.environ.get(JOB_VARIABLE)


def may_restart() -> bool:
    return RESTART_VARIABLE in os.environ


def restarts() -> int:
    return int(os.environ.get(RESTART_VARIABLE, 0))


def machine() -> str:
    """A name for the processes that can see each other. Containers often share their host's name, and not its pids."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return socket.gethostname()


def process_name() -> str:
    return f"{machine()} {os.getpid()}"


def report(**progress: Unpack[Progress]) -> None:
    """Each report is also a sign of life for the watchdog. It never waits."""
    if run_dir := os.environ.get(RUN_DIR_VARIABLE):
        with suppress(OSError), open(os.open(Path(run_dir, PROGRESS_PIPE), os.O_WRONLY | os.O_NONBLOCK), "w") as pipe:
            pipe.write(json.dumps(progress) + "\n")
