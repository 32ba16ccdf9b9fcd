"""Serves the ranks' rendezvous store on the launcher's loopback socket, and runs torchrun if given its arguments.

Usage: store.py LISTENER_FD [torchrun arguments ...]
torch's TCPStore listens on every interface, whatever address it is given, unless it is handed an open socket.
"""

import logging
import signal
import socket
import sys


def main(listener_fd: int, torchrun_argv: list[str]) -> int:
    # A scheduler may signal every process of a job. torchrun would then kill the ranks after 30 s, in the middle of
    # their save, and torch 2.9 has no setting for that.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP])

    from torch.distributed import TCPStore
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # Multi-tenant stores on one port share a server, so torchrun's own store joins this one.
    listener = socket.socket(fileno=listener_fd)
    address, port = listener.getsockname()
    _store = TCPStore(address, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    if not torchrun_argv:
        sys.stdin.read()  # A pipe from the launcher, so this returns even if the launcher is killed.
        return 0

    # Only a lost monitor is a failure to torchrun. The launcher reports that, and torchrun's account would bury it.
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    try:
        torchrun.run(torchrun.parse_args(torchrun_argv))
    except ChildFailedError:
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
