"""`gaudi-spawn`: run a training script on several ranks."""

import argparse
import errno
import os
import shlex
import shutil
import socket
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from ..messages import did_you_mean
from .cards import require_cards
from .connections import Monitors
from .hostfile import LOOPBACK, is_local, read_hostfile
from .launch import Launch, plan_launch
from .restarts import Job
from .script_flags import quoted_twice, runs_on_cpu
from .supervisor import catching_stop_signals, say, supervise
from .watchdog import DEFAULT_SECONDS, SLOW_FACTOR

_PORT_ON_OTHER_HOSTS = 29500


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit code."""
    parser = _parser()
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        guess = did_you_mean(unknown[0].partition("=")[0], [f"--{name}" for name in vars(args)])
        cure = f"{guess} The script's own options go after its path.".lstrip()
        parser.error(f"{unknown[0]} is not an option of the launcher. {cure}")
    script_argv = args.script_argv[1:] if args.script_argv[:1] == ["--"] else args.script_argv
    if args.world_size is not None and args.world_size < 1:
        parser.error(f"--world_size {args.world_size} is below 1. Give the number of ranks, one per card.")
    if args.master_port is not None and not 1 <= args.master_port <= 65535:
        parser.error(f"--master_port {args.master_port} is not a port. Give 1 to 65535, or leave it out.")
    for name, unit in {"shutdown_timeout": "seconds", "hang_timeout": "seconds", "max_restarts": "restarts"}.items():
        if (getattr(args, name) or 0) < 0:
            parser.error(f"--{name} {getattr(args, name)} is negative. Give a number of {unit}.")
    if not script_argv:
        parser.error("no script was given. Put its path after the launcher's options.")
    if not Path(script_argv[0]).is_file():
        parser.error(f"the script {script_argv[0]!r} is not a file. Give a Python file's path from {Path.cwd()}.")

    if values := quoted_twice(script_argv):
        say(
            f"the script gets {', '.join(values)} with the quotes, since no second shell removes them. "
            "If they are not part of the value, quote it once."
        )

    try:
        hosts = _hosts(args)
        if not runs_on_cpu(script_argv):
            require_cards(hosts)
    except ValueError as error:
        parser.error(str(error))
    hang_timeout = args.hang_timeout if args.hang_timeout is not None else DEFAULT_SECONDS if args.max_restarts else 0
    with catching_stop_signals() as received, closing(Job(args.max_restarts)) as job:
        while True:
            with ExitStack() as held:
                try:
                    launch, monitors = _prepare(args, script_argv, hosts, job, held)
                except ValueError as error:
                    parser.error(str(error))
                if args.dry_run:
                    print(_describe(launch, hosts))
                    return 0
                ending = supervise(launch, monitors, received, args.shutdown_timeout, hang_timeout)
            if not job.restart(ending, list(monitors.progress.values()), received):
                return 128 + received[0] if received and ending.cause else ending.exit_code


def _prepare(
    args: argparse.Namespace, script_argv: list[str], hosts: dict[str, int], job: Job, held: ExitStack
) -> tuple[Launch, Monitors]:
    """Each start has ports and a token of its own, so that nothing left of an earlier one can join it."""
    local = is_local(hosts)
    # Held from here on, so that no other job can take the port while torch is imported.
    listener = held.enter_context(_listen(args.master_port or 0)) if local else None
    rendezvous = listener or args.master_port or _PORT_ON_OTHER_HOSTS
    monitors = Monitors(held.enter_context(socket.create_server((LOOPBACK if local or args.dry_run else "", 0))))
    monitors.on_claim = job.hold
    run_dir = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="gaudi-spawn-")))
    starter = "mpirun" if args.use_mpi else "deepspeed" if args.use_deepspeed else "torchrun"
    return plan_launch(starter, script_argv, hosts, rendezvous, monitors, run_dir, job.variables()), monitors


def _hosts(args: argparse.Namespace) -> dict[str, int]:
    if args.hostfile is None:
        return {LOOPBACK: args.world_size or 1}
    if not (args.use_mpi or args.use_deepspeed):
        raise ValueError("--hostfile needs a program that reaches other hosts. Add --use_mpi or --use_deepspeed.")
    hosts = read_hostfile(args.hostfile)
    if args.world_size not in (None, sum(hosts.values())):
        say(f"--world_size {args.world_size} has no effect: the hostfile gives {sum(hosts.values())} ranks.")
    if args.use_deepspeed and not (args.dry_run or is_local(hosts) or shutil.which("pdsh")):
        raise ValueError("deepspeed reaches other hosts with pdsh, which is not on PATH. Install it, or use --use_mpi.")
    return hosts


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK, port))
    except OSError as error:
        reason = "is already in use" if error.errno == errno.EADDRINUSE else f"cannot be opened ({error.strerror})"
        raise ValueError(f"--master_port {port} {reason}. Name another, or leave it out for a free one.") from error


def _describe(launch: Launch, hosts: dict[str, int]) -> str:
    added = [f"{name}={shlex.quote(value)}" for name, value in launch.env.items() if os.environ.get(name) != value]
    places = ", ".join(f"{slots} on {host}" for host, slots in hosts.items())
    return f"# Ranks: {places}\n" + " ".join([*added, shlex.join(launch.command)])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        usage="%(prog)s [options] script [script arguments ...]",
        description="Run a training script on several ranks, one per card.",
        allow_abbrev=False,
    )
    parser.add_argument("--world_size", type=int, metavar="N", help="number of ranks (default: 1)")
    starter = parser.add_mutually_exclusive_group()
    starter.add_argument("--use_mpi", action="store_true", help="start the ranks with Open MPI, not torchrun")
    starter.add_argument("--use_deepspeed", action="store_true", help="start the ranks with deepspeed, not torchrun")
    parser.add_argument("--hostfile", metavar="FILE", help="hosts to run on, one `host slots=N` per line")
    parser.add_argument("--dry_run", action="store_true", help="print the command, and start nothing")
    parser.add_argument(
        "--master_port",
        type=int,
        metavar="PORT",
        help=f"rendezvous port (default: a free one, or {_PORT_ON_OTHER_HOSTS} with other hosts)",
    )
    parser.add_argument(
        "--shutdown_timeout",
        type=int,
        default=600,
        metavar="SECONDS",
        help="how long ranks may take to finish after SIGTERM or Ctrl-C (default: %(default)s)",
    )
    parser.add_argument(
        "--max_restarts",
        type=int,
        default=0,
        metavar="N",
        help="start a failed job again from its newest whole checkpoint, up to N times (default: %(default)s)",
    )
    parser.add_argument(
        "--hang_timeout",
        type=int,
        metavar="SECONDS",
        help=f"end a job in which no batch finishes for this long; compiling, evaluating and saving get {SLOW_FACTOR} "
        f"times as long, and 0 is no limit (default: {DEFAULT_SECONDS} with --max_restarts, else 0)",
    )
    # One positional for both: with two, argparse drops a "--" that follows the script.
    parser.add_argument(
        "script_argv", nargs=argparse.REMAINDER, metavar="script", help="a Python file and its arguments"
    )
    return parser


if __name__ == "__main__":
    raise SystemExit(main())
