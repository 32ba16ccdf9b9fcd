"""Refuses more ranks than cards, without importing torch or opening a card in this process."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping
from importlib.util import find_spec

from .hostfile import is_this_machine

# device_count() does not open a card.
_PROBE = "import torch, habana_frameworks.torch.hpu as hpu; print('\\ncards:', hpu.device_count())"
_PROBE_SECONDS = 120
_CURE = "Each rank needs a card of its own. Ask for fewer ranks, or give the script --use_cpu to rehearse on the CPU."


def require_cards(hosts: Mapping[str, int]) -> None:
    if find_spec("habana_frameworks") is None:
        return
    if modules := os.environ.get("HABANA_VISIBLE_MODULES"):
        ids = [each.strip() for each in modules.split(",")]
        if not all(each.isdecimal() for each in ids) or len(set(ids)) < len(ids):
            raise ValueError(f"HABANA_VISIBLE_MODULES={modules!r} is not a list of distinct module ids, such as 0,1.")
        if (ranks := max(hosts.values())) > len(ids):
            raise ValueError(f"{ranks} ranks, but HABANA_VISIBLE_MODULES={modules} names {len(ids)} card(s). {_CURE}")
    # A single rank may go without a card: the trainer decides that, and says so.
    ranks = sum(slots for host, slots in hosts.items() if is_this_machine(host))
    if ranks > 1 and (cards := _count_cards()) is not None and ranks > cards:
        raise ValueError(f"{ranks} ranks, but this machine has {cards} card(s). {_CURE}")


def _count_cards() -> int | None:
    """None if the Gaudi software cannot tell; the ranks then fail with its own message."""
    try:
        probe = subprocess.run([sys.executable, "-P", "-c", _PROBE], capture_output=True, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return None
    answer = re.search(rb"^cards: (\d+)$", probe.stdout, re.MULTILINE)
    return int(answer[1]) if answer else None
