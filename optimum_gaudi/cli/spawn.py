"""`gaudi-spawn`: run a training script on several ranks."""

import argparse
import errno
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .launch import LOOPBACK, torchrun_launch
from .supervise import supervise


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit code."""
    parser = _parser()
    args = parser.parse_args(argv)
    script_argv = args.script_argv[1:] if args.script_argv[:1] == ["--"] else args.script_argv
    if args.world_size < 1:
        parser.error(f"--world_size {args.world_size} is below 1. Give the number of ranks, one per card.")
    if args.master_port is not None and not 1 <= args.master_port <= 65535:
        parser.error(f"--master_port {args.master_port} is not a port. Give 1 to 65535, or leave it out.")
    if args.shutdown_timeout < 0:
        parser.error(f"--shutdown_timeout {args.shutdown_timeout} is negative. Give a number of seconds.")
    if not script_argv:
        parser.error("no script was given. Put its path after the launcher's options.")
    if not Path(script_argv[0]).is_file():
        parser.error(f"the script {script_argv[0]!r} is not a file. Give a Python file's path from {Path.cwd()}.")

    try:
        # Held from here on, so that no other job can take the port while torch is imported.
        listener = socket.create_server((LOOPBACK, args.master_port or 0))
    except OSError as error:
        reason = "is already in use" if error.errno == errno.EADDRINUSE else f"cannot be opened ({error.strerror})"
        parser.error(f"--master_port {args.master_port or 0} {reason}. Name another, or leave it out for a free one.")

    with listener, tempfile.TemporaryDirectory(prefix="gaudi-spawn-") as run_dir:
        launch = torchrun_launch(script_argv, args.world_size, listener, Path(run_dir))
        return supervise(launch, args.shutdown_timeout)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        usage="%(prog)s [options] script [script arguments ...]",
        description="Run a training script on several ranks of this machine, one per card.",
        allow_abbrev=False,
    )
    parser.add_argument("--world_size", type=int, default=1, metavar="N", help="number of ranks (default: 1)")
    parser.add_argument("--master_port", type=int, metavar="PORT", help="rendezvous port (default: a free one)")
    parser.add_argument(
        "--shutdown_timeout",
        type=int,
        default=600,
        metavar="SECONDS",
        help="how long ranks may take to finish after SIGTERM or Ctrl-C (default: %(default)s)",
    )
    # One positional for both: with two, argparse drops a "--" that follows the script.
    parser.add_argument(
        "script_argv", nargs=argparse.REMAINDER, metavar="script", help="a Python file and its arguments"
    )
    return parser


if __name__ == "__main__":
    raise SystemExit(main())
