"""What cuts a step's examples into passes. There is one kind for packed batches, and one for padded ones."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from ..batching.packing import Planner, Room
from .sizes import MicroBatch, Pass, Size


@dataclass
class Pool:
    """The examples that some replicas share out among themselves."""

    replicas: list[int]
    examples: list[Size]


@dataclass(frozen=True)
class Dealer(ABC):
    planner: Planner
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
