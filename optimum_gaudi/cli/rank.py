"""Runs the script in one rank as `python script` would, and leaves its pid and error for the launcher.

Started by path, so it imports nothing from the package. Usage: rank.py '["script", "argument", ...]'
"""

import contextlib
import json
import os
import sys
import time
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

RUN_DIR_VARIABLE = "GAUDI_SPAWN_RUN_DIR"


def _publish(path: Path, content: object) -> None:
    # A full disk must not replace the script's error with ours.
    with contextlib.suppress(OSError):
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(content))
        draft.replace(path)


def _exit_code_and_message(error: BaseException) -> tuple[int, str]:
    if not isinstance(error, SystemExit):
        return 1, "".join(traceback.format_exception(error)).rstrip()
    if error.code is None or isinstance(error.code, int):
        return (error.code or 0) % 256, ""
    return 1, str(error.code)


def main(script_argv: list[str]) -> None:
    run_dir, rank, pid = Path(os.environ[RUN_DIR_VARIABLE]), os.environ["RANK"], os.getpid()
    script = os.path.abspath(script_argv[0])
    sys.argv = script_argv
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    # Unlike runpy's, this __main__ outlives the script's last line, for exit handlers and threads that pickle.
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = script
    module.__loader__ = SourceFileLoader("__main__", script)

    _publish(run_dir / f"{rank}.pid", pid)
    try:
        exec(compile(Path(script).read_bytes(), script, "exec"), vars(module))
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        failed_at = time.time()
        script_frames = error.__traceback__.tb_next if error.__traceback__ else None
        exit_code, message = _exit_code_and_message(error.with_traceback(script_frames))
        if exit_code and os.getpid() == pid:  # A forked child's error is not the rank's.
            _publish(run_dir / f"{rank}.error", {"time": failed_at, "exit_code": exit_code, "message": message})
        if isinstance(error, SystemExit):
            raise
        sys.excepthook(type(error), error, script_frames)
        sys.exit(exit_code)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
