"""Run an example script as a user would, and read what it wrote."""

import json
import os
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def on_two_ranks(script, *flags, timeout=400):
    """The exit code, and all that was printed."""
    command = [sys.executable, EXAMPLES / "gaudi_spawn.py", "--world_size", 2, script.__file__, "--use_cpu", *flags]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(list(map(str, command)), env=loopback, text=True, **pipes) as launcher:
        try:
            output = launcher.communicate(timeout=timeout)[0]
        finally:
            launcher.terminate()  # unlike `kill`, this lets it end its ranks
    return launcher.returncode, output


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def results(folder):
    return json.loads((folder / "all_results.json").read_text())
