"""A keeper as another host would run it: with a bare environment, and no files shared with the launcher."""

import json
import socket
import subprocess
import sys
from contextlib import suppress

import pytest

from optimum_gaudi.cli import keeper
from optimum_gaudi.cli.tracking import KeptRanks

pytestmark = pytest.mark.host


@pytest.fixture
def ranks():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ranks = KeptRanks(listener)
        ranks.serve()
        yield ranks
        with suppress(OSError):  # Ends the accepting thread, on Linux.
            listener.shutdown(socket.SHUT_RDWR)


def keep(ranks, folder, script, **changes):
    (folder / "script.py").write_text(script)
    order = {"starter": "deepspeed", "launcher": f"127.0.0.1:{ranks.port}", "token": ranks.token, "cwd": str(folder)}
    order |= {"env": "PT_SETTING=a b=$c", "arg": "script.py"} | changes
    command = [sys.executable, keeper.__file__, *(keeper.pack(kind, text) for kind, text in order.items())]
    env = {"RANK": "9", "LOCAL_RANK": "1", "WORLD_SIZE": "16", "LOCAL_SIZE": "8", "HLS_MODULE_ID": "0"}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    ranks.read_last_reports()
    return result


def test_variables_reach_the_rank_and_its_error_reaches_the_launcher(ranks, tmp_path):
    result = keep(ranks, tmp_path, "import json, os\nprint(json.dumps(dict(os.environ)))\nraise KeyError('real')")
    env = json.loads(result.stdout)
    assert (env["PT_SETTING"], env["LOCAL_WORLD_SIZE"], env.get("HLS_MODULE_ID")) == ("a b=$c", "8", None)
    assert ranks.first_failure().rank == 9
    assert ranks.first_failure().message.endswith("KeyError: 'real'")


def test_missing_working_directory_is_named(ranks, tmp_path):
    keep(ranks, tmp_path, "", cwd=str(tmp_path / "absent"))
    assert str(tmp_path / "absent") in ranks.first_failure().message


def test_keeper_of_another_run_starts_nothing(ranks, tmp_path):
    result = keep(ranks, tmp_path, "print('started')", token="other")
    assert (result.returncode, result.stdout, ranks.failures()) == (1, "", [])
    assert "cannot reach the launcher" in result.stderr
