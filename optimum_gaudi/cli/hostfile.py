"""Reads a hostfile: one `host slots=N` per line."""

import re
import socket
from collections.abc import Iterable
from pathlib import Path

from ..mpi import is_loopback

LOOPBACK = "127.0.0.1"
# Narrow on purpose: a name goes on to ssh, pdsh and mpirun, which give "-", ",", ":", "^" and "[" meanings.
HOST_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,252}")
_SLOTS = re.compile(r"slots=([1-9][0-9]{0,3})")


def read_hostfile(path: str) -> dict[str, int]:
    """The number of ranks on each host, in the file's order."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"--hostfile {path!r} cannot be read ({error.strerror}). Check the path.") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"--hostfile {path!r} is not UTF-8 text. Save it as UTF-8.") from error

    hosts: dict[str, int] = {}
    for number, line in enumerate(text.split("\n"), start=1):
        if not (words := line.partition("#")[0].split()):
            continue
        where = f"{path}, line {number}: {line.strip()!r}"
        if len(words) != 2 or not (slots := _SLOTS.fullmatch(words[1])):
            raise ValueError(f"{where} is not a host and its ranks. Write `host slots=N`, with N from 1 to 9999.")
        if not HOST_NAME.fullmatch(words[0]):
            raise ValueError(
                f"{where} has no valid host name. Use letters, digits, '.', '-' and '_', and start with a letter or "
                "digit. A user name, a port or an IPv6 address belongs in ~/.ssh/config."
            )
        if words[0].lower() in map(str.lower, hosts):
            raise ValueError(f"{where} repeats a host. Give each host one line, with all its slots.")
        hosts[words[0]] = int(slots[1])

    if not hosts:
        raise ValueError(f"--hostfile {path!r} names no host. Write one `host slots=N` per line.")
    if len(hosts) > 1 and (local := next(filter(is_loopback, hosts), None)):
        raise ValueError(f"{path}: other hosts cannot reach {local!r}. Use this machine's name on the network.")
    return hosts


def is_local(hosts: Iterable[str]) -> bool:
    return all(map(is_loopback, hosts))


def is_this_machine(host: str) -> bool:
    """Judged by the name alone, so that nothing is looked up on the network."""
    name = socket.gethostname().lower()
    return is_loopback(host) or host.lower() in (name, name.partition(".")[0])
