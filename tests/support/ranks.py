"""Runs a function on several real ranks over loopback.

Ranks are forked from a server that has done the imports, so a launch takes about a second.
"""

import multiprocessing
import os
import pickle
import random
import socket
import sys
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import wait

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preload"])


class RanksFailed(AssertionError):
    pass


def free_port():
    """Below the range that the system hands to outgoing connections, one of which could take it before rank 0 does."""
    while True:
        port = random.SystemRandom().randrange(15000, 30000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def _run_rank(pipe, environment, function, args, kwargs):
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # as in a real rank; for data loader workers
    try:
        outcome = (True, function(*args, **kwargs))
    except BaseException:
        outcome = (False, traceback.format_exc())
    pipe.send_bytes(pickle.dumps(outcome))
    pipe.recv()  # rank 0 hosts the store, so every rank stays until all are done
    sys.stdout.flush()
    os._exit(0)


def on_ranks(count, function, *args, per_node=None, deadline=180, grace=0, **kwargs):
    """The function's result on each rank. As under a launcher, the first rank to fail or die ends the others."""
    port, per_node = free_port(), per_node or count
    pipes, processes = [], []
    for rank in range(count):
        environment = {
            "RANK": str(rank),
            "WORLD_SIZE": str(count),
            "LOCAL_RANK": str(rank % per_node),
            "LOCAL_WORLD_SIZE": str(per_node),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        }
        ours, theirs = _context.Pipe()
        processes.append(_context.Process(target=_run_rank, args=(theirs, environment, function, args, kwargs)))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    results, end = {}, time.monotonic() + deadline
    try:
        while len(results) < count:
            ready = wait([pipe for pipe in pipes if pipe not in results], max(0, end - time.monotonic()))
            if not ready:
                raise TimeoutError(f"ranks still running after {deadline} s")
            for pipe in ready:
                try:
                    finished, results[pipe] = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionResetError):
                    time.sleep(grace)  # the survivors carry on meanwhile
                    raise RanksFailed(f"rank {pipes.index(pipe)} died") from None
                if not finished:
                    raise RanksFailed(f"rank {pipes.index(pipe)}:\n{results[pipe]}")
        return [results[pipe] for pipe in pipes]
    finally:
        for process in processes:
            process.kill()
            process.join()
