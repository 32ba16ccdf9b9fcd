"""Sends examples from host to host, through key-value stores, so that no device waits and nodes need no new link."""

import os
import socket
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import count

import torch.distributed as dist
from safetensors.torch import load, save

from .. import ranks
from ..batching.buckets import Batch
from ..internals.distributed import default_store

_LOOPBACK = "127.0.0.1"
_PART = 1 << 22  # a store refuses values of more than 8 MiB
Parcel = dict[str, Batch]  # examples by name


class Exchange:
    """Every rank must build it, and make the same calls of `swap`."""

    _numbers = count()

    def __init__(self) -> None:
        first_here = ranks.rank() - int(os.environ.get("LOCAL_RANK", ranks.rank()))
        self.nodes = ranks.all_gather_json("finding the nodes", f"{socket.gethostname()} {first_here}")  # by rank
        self._node_store = self._connect_node() if len(set(self.nodes)) > 1 else None
        self._prefix, self._round = f"optimum_gaudi/examples{next(self._numbers)}", 0

    def _connect_node(self) -> dist.Store:
        """What stays within a node does not pass through the job's store, which is on the first one."""
        host, store, port = self.nodes.index(self.nodes[ranks.rank()]), None, 0
        timeout = default_store().timeout  # type: ignore[attr-defined]
        if host == ranks.rank():
            listener = socket.create_server((_LOOPBACK, 0))  # else it would listen on every interface
            port = listener.getsockname()[1]
            store = dist.TCPStore(_LOOPBACK, port, is_master=True, timeout=timeout, master_listen_fd=listener.detach())
        ports = ranks.all_gather_json("connecting each node", port)
        return store or dist.TCPStore(_LOOPBACK, ports[host], timeout=timeout)

    def swap(self, outgoing: Mapping[int, Parcel], senders: Iterable[int]) -> Parcel:
        """Sends each rank its parcel, and returns what the `senders` have for this one."""
        own, arrived = ranks.rank(), defaultdict[str, Batch](dict)
        self._round += 1
        for receiver, parcel in outgoing.items():
            data = save({f"{name}/{key}": value for name, example in parcel.items() for key, value in example.items()})
            for start in range(0, len(data) + 1, _PART):  # a part that is not full ends it
                self._store(receiver).set(self._key(own, receiver, start), data[start : start + _PART])  # type: ignore[arg-type]
        for sender in senders:
            for path, value in load(self._receive(sender)).items():
                name, _, key = path.partition("/")
                arrived[name][key] = value
        return dict(arrived)

    def _receive(self, sender: int) -> bytes:
        store, parts = self._store(sender), list[bytes]()
        while not parts or len(parts[-1]) == _PART:
            parts.append(store.get(key := self._key(sender, ranks.rank(), len(parts) * _PART)))
            store.delete_key(key)
        return b"".join(parts)

    def _store(self, other: int) -> dist.Store:
        is_near = self.nodes[other] == self.nodes[ranks.rank()]
        return self._node_store if self._node_store and is_near else default_store()

    def _key(self, sender: int, receiver: int, start: int) -> str:
        return f"{self._prefix}/{self._round}/{sender}/{receiver}/{start}"
