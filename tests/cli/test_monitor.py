"""A monitor as another host would run it: with a bare environment, and no files shared with the launcher."""

import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

import pytest

from optimum_gaudi.cli import monitor
from optimum_gaudi.cli.connections import Monitors

pytestmark = pytest.mark.host


@pytest.fixture
def launcher():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monitors = Monitors(listener)
        threading.Thread(target=monitors.serve, daemon=True).start()
        yield monitors
        with suppress(OSError):  # Ends the accepting thread, on Linux.
            listener.shutdown(socket.SHUT_RDWR)


def run_monitor(launcher, folder, script, **changes):
    (folder / "script.py").write_text(script)
    words = {"starter": "deepspeed", "launcher": f"127.0.0.1:{launcher.port}", "token": launcher.token}
    words |= {"cwd": str(folder), "env": "PT_SETTING=a b=$c", "arg": "script.py"} | changes
    command = [sys.executable, monitor.__file__, *(monitor.pack(kind, text) for kind, text in words.items())]
    env = {"RANK": "9", "LOCAL_RANK": "1", "WORLD_SIZE": "16", "LOCAL_SIZE": "8", "HLS_MODULE_ID": "0"}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    while launcher.running:  # until its last report is read
        time.sleep(0.01)
    return result


def test_variables_reach_the_rank_and_its_error_reaches_the_launcher(launcher, tmp_path):
    result = run_monitor(
        launcher, tmp_path, "import json, os\nprint(json.dumps({**os.environ}))\nraise KeyError('real')"
    )
    env = json.loads(result.stdout)
    assert (env["PT_SETTING"], env["LOCAL_WORLD_SIZE"], env.get("HLS_MODULE_ID")) == ("a b=$c", "8", None)
    assert launcher.failures[0].rank == 9
    assert launcher.failures[0].message.endswith("KeyError: 'real'")


def test_missing_working_directory_is_named(launcher, tmp_path):
    run_monitor(launcher, tmp_path, "", cwd=str(tmp_path / "absent"))
    assert str(tmp_path / "absent") in launcher.failures[0].message


def test_monitor_of_another_run_starts_nothing(launcher, tmp_path):
    result = run_monitor(launcher, tmp_path, "print('started')", token="other")
    assert (result.returncode, result.stdout, launcher.failures) == (1, "", [])
    assert "cannot reach the launcher" in result.stderr
