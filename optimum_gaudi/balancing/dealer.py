"""What cuts a step's examples into passes. There is one kind for packed batches, and one for padded ones."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from operator import itemgetter

from ..batching.packing import Planner, Room
from .sizes import MicroBatch, Pass, Size


@dataclass
class Pool:
    """The examples that some replicas share out among themselves."""

    replicas: list[int]
    examples: list[Size]


@dataclass(frozen=True)
class Cluster:
    nodes: list[list[int]]  # the replicas on each
    parameters: int  # that one rank computes with
    meets_each_pass: bool  # whether the ranks wait for each other in each pass, or only in a step's last
    head_share: float = 0.0  # the head's weights over the model's


@dataclass(frozen=True)
class Dealer(ABC):
    planner: Planner
    cluster: Cluster
    room: Room  # the step's largest micro-batch
    most_rows: int  # of a pass, as the trainer's step gets it
    rows_each: int  # of an example

    @abstractmethod
    def deal(self, pools: list[Pool], most: int) -> list[Pass] | None:
        """None if that takes more than the `most` passes."""

    @abstractmethod
    def cost(self, share: list[Size], room: Room) -> float:
        """In the unit of `Planner.cost`."""

    @abstractmethod
    def cost_as_it_is(self, batch: MicroBatch) -> float: ...

    @abstractmethod
    def filled_rows(self, rows: int) -> int:
        """The number to which buckets bring a pass's rows."""

    def _handed_out(self, dealt: Pass, pools: list[Pool], totals: dict[int, float]) -> Pass:
        """With the largest share for the replica that has had least. Adds to their `totals`."""
        shares = {}
        for pool in pools:
            priced = [(self.cost(dealt.shares[at], dealt.room), dealt.shares[at]) for at in pool.replicas]
            priced.sort(key=itemgetter(0), reverse=True)
            for replica, (cost, share) in zip(sorted(pool.replicas, key=totals.__getitem__), priced, strict=True):
                shares[replica] = share
                totals[replica] += cost
        return Pass(dealt.room, shares)
