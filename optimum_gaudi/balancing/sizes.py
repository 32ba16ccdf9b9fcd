"""The sizes that a plan is made from. They hold no tokens, so they are cheap to send."""

from typing import NamedTuple

from ..batching.packing import Room


class Size(NamedTuple):
    """Of one example. A preference pair has two rows."""

    replica: int  # the one that has read it
    batch: int  # its micro-batch there
    place: int  # in that micro-batch
    width: int  # of its rows, without the padding on their right
    labels: int  # the positions on which the head runs
    lengths: tuple[int, ...]  # the positions that each row takes when it is packed
    positions: int  # their sum


class MicroBatch(NamedTuple):
    """As the collator made it."""

    rows: int
    width: int
    examples: list[Size]


class Pass(NamedTuple):
    """One forward and backward pass of all replicas."""

    room: Room  # the most that any of them may compute
    shares: dict[int, list[Size]]  # by replica. One that is dealt nothing has an empty share
