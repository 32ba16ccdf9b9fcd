"""Runs the script in one rank as `python script` would, and leaves its error for the rank's monitor.

Usage: rank.py '["script", "argument", ...]'
It imports nothing from the package, so that the script decides what is imported, and when.
"""

import faulthandler
import json
import os
import re
import signal
import sys
import time
import traceback
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

RUN_DIR_VARIABLE = "GAUDI_SPAWN_RUN_DIR"
ERROR_FILE = "error.json"
# Appears once the launcher holds a rank's sys.exit("message"). It prints that once, so the ranks need print nothing.
QUIET_FILE = "quiet"
# On this signal, which nothing else uses and which is ignored by default, a rank writes its stacks to this file.
STACK_SIGNAL, STACK_FILE = signal.SIGURG, "stacks"
_SECONDS_FOR_QUIET = 5
# The errors that a rank gets because another has left. Any other error is news, and is never kept quiet.
_LOST_RANK = re.compile(r"gloo|[hn]ccl|Connection (closed|reset)|Dist\w*Error|RankError", re.IGNORECASE)


def _report(error: BaseException, run_dir: Path) -> None:
    failed_at = time.time()
    if not isinstance(error, SystemExit):
        exit_code, message = 1, "".join(traceback.format_exception(error)).rstrip()
    elif error.code is None or isinstance(error.code, int):
        exit_code, message = (error.code or 0) % 256, ""
    else:
        exit_code, message = 1, str(error.code)
    quiet = isinstance(error, SystemExit) and bool(message)
    with suppress(OSError):  # A full disk must not replace the script's error with ours.
        draft = run_dir / "draft"
        draft.write_text(json.dumps({"time": failed_at, "exit_code": exit_code, "message": message, "quiet": quiet}))
        draft.replace(run_dir / ERROR_FILE)
        # Leaving breaks the other ranks' collectives. They must be quiet by then, or each prints a traceback.
        while quiet and not (run_dir / QUIET_FILE).exists() and time.time() < failed_at + _SECONDS_FOR_QUIET:
            time.sleep(0.02)


def main(script_argv: list[str]) -> None:
    run_dir, pid = Path(os.environ[RUN_DIR_VARIABLE]), os.getpid()
    script = os.path.abspath(script_argv[0])
    sys.argv = script_argv
    with suppress(OSError):
        faulthandler.register(STACK_SIGNAL, os.open(run_dir / STACK_FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND))
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    # Unlike runpy's, this __main__ outlives the script's last line, for exit handlers and threads that pickle.
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = script
    module.__loader__ = SourceFileLoader("__main__", script)

    try:
        exec(compile(Path(script).read_bytes(), script, "exec"), vars(module))
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        script_frames = error.__traceback__.tb_next if error.__traceback__ else None
        if is_rank := os.getpid() == pid:  # A forked child's error is not the rank's.
            _report(error.with_traceback(script_frames), run_dir)
        expected = isinstance(error, SystemExit) or _LOST_RANK.search(f"{type(error).__name__}: {error}")
        if is_rank and expected and (run_dir / QUIET_FILE).exists():
            sys.exit(1)
        if isinstance(error, SystemExit):
            raise
        sys.excepthook(type(error), error, script_frames)
        sys.exit(1)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
