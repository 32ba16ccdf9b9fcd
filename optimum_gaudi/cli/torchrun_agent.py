"""The process that runs `torch.distributed.run`. Started by path, so it imports nothing from the package.

Usage: torchrun_agent.py LISTENER_FD RUN_DIR [torchrun arguments ...]
With no torchrun arguments it only serves the store, for ranks that another program starts.
"""

import ctypes
import json
import logging
import os
import signal
import socket
import sys
import time
from pathlib import Path

STAND_DOWN_SIGNAL = signal.SIGUSR2
EXIT_CODES_FILE = "exit-codes.json"
_PR_SET_PDEATHSIG = 1


def _stand_down(*_: object) -> None:
    # torchrun kills the ranks 30 s after a signal or a first non-zero exit. torch 2.9 has no setting for that,
    # and 2.13's covers only the signal. Parking this thread stops the clock; the store's own thread serves on.
    launcher = os.getppid()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_IGN)  # Schedulers may signal every process of a job.
    while os.getppid() == launcher:
        time.sleep(0.5)
    sys.exit(1)  # The launcher was killed. torchrun ends the ranks on its way out.


def main(listener_fd: int, run_dir: Path, torchrun_argv: list[str]) -> int:
    signal.signal(STAND_DOWN_SIGNAL, _stand_down)
    if sys.platform == "linux":
        # If the launcher is killed outright, torchrun still ends the ranks.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM), 0, 0, 0)

    from torch.distributed import TCPStore
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # Its account of a failure would bury the script's own message.
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)

    # torchrun's store listens on every interface, whatever address it is given. Multi-tenant stores on
    # one port share a server, so opening it first on the launcher's socket keeps it on loopback.
    listener = socket.socket(fileno=listener_fd)
    address, port = listener.getsockname()
    _store = TCPStore(address, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())

    while not torchrun_argv:
        signal.pause()
    try:
        torchrun.run(torchrun.parse_args(torchrun_argv))
    except ChildFailedError as error:
        exit_codes = {rank: failure.exitcode for rank, failure in error.failures.items()}
        (run_dir / EXIT_CODES_FILE).write_text(json.dumps(exit_codes))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
