"""Runs a function on several real ranks over loopback.

Ranks are forked from a server that has done the imports, so a launch takes about a second.
"""

import multiprocessing
import os
import pickle
import random
import signal
import socket
import sys
import time
import traceback
from contextlib import closing, suppress
from multiprocessing.connection import wait

from . import cards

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


def rank():
    return int(os.environ.get("RANK", 0))


def _save_coverage():
    """A rank is killed, so coverage.py's own exit handler never runs."""
    if (coverage := sys.modules.get("coverage")) and (measurement := coverage.Coverage.current()):
        measurement.save()


def _serve(pipe, environment):
    """Rank 0 hosts the store, so a rank that has reported stays, for another call or until it is killed."""
    os.environ.update(environment)
    cards.choose_own()
    multiprocessing.set_start_method("fork", force=True)  # as in a real rank; for data loader workers
    with suppress(EOFError):
        while call := pipe.recv_bytes():
            try:
                function, args, kwargs = pickle.loads(call)
                outcome = (True, function(*args, **kwargs))
            except BaseException:
                outcome = (False, traceback.format_exc())
            _save_coverage()
            pipe.send_bytes(pickle.dumps(outcome))
    os._exit(0)


class Ranks:
    """The processes of one launch. They run one function after another, until one fails or they are closed.

    With `own_machine`, they leave the simulated cards to other launches.
    """

    def __init__(self, count, per_node=None, own_machine=False):
        port, per_node = free_port(), per_node or count
        nodes = cards.for_nodes(count, per_node, own_machine)
        self.pipes, self.processes = [], []
        for index in range(count):
            environment = nodes[index // per_node] | {
                "RANK": str(index),
                "WORLD_SIZE": str(count),
                "LOCAL_RANK": str(index % per_node),
                "LOCAL_WORLD_SIZE": str(per_node),
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(port),
                "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            }
            ours, theirs = _context.Pipe()
            self.processes.append(_context.Process(target=_serve, args=(theirs, environment)))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def run(self, function, *args, deadline=180, grace=0, **kwargs):
        """The function's result on each rank. As under a launcher, the first rank to fail or die ends the others."""
        try:
            call = pickle.dumps((function, args, kwargs))
            for pipe in self.pipes:
                pipe.send_bytes(call)
            return self._results(deadline, grace)
        except BaseException:
            self.close()
            raise

    def _results(self, deadline, grace):
        results, end = {}, time.monotonic() + deadline
        while len(results) < len(self.pipes):
            ready = wait([pipe for pipe in self.pipes if pipe not in results], max(0, end - time.monotonic()))
            if not ready:
                raise TimeoutError(f"ranks still running after {deadline} s")
            for pipe in ready:
                try:
                    finished, results[pipe] = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionResetError):
                    time.sleep(grace)  # the survivors carry on meanwhile
                    raise RanksFailed(f"rank {self.pipes.index(pipe)} died") from None
                if not finished:
                    raise RanksFailed(f"rank {self.pipes.index(pipe)}:\n{results[pipe]}")
        return [results[pipe] for pipe in self.pipes]

    def set_awake(self, awake):
        """Each gloo group has a thread that polls, so a few dozen idle ranks take most of a core."""
        for process in self.processes:
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGCONT if awake else signal.SIGSTOP)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []


def on_ranks(count, function, *args, per_node=None, **kwargs):
    """`Ranks.run` in new processes: for a function that needs a clean one, or leaves its own unfit for another job."""
    with closing(Ranks(count, per_node)) as ranks:
        return ranks.run(function, *args, **kwargs)
