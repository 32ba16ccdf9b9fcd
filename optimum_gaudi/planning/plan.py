"""A job as the planner sees it, and the memory that it needs."""

import operator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..batching.buckets import Batch
from ..settings.plan import PlanSettings
from ..settings.sizes import budget_in_bytes
from ..structure import find_blocks, pretrained_model
from .estimate import Choice, Estimate, Peak
from .rehearsal import Rehearsal


class Shape(NamedTuple):
    """Of a pass of text."""

    rows: int
    length: int
    padded: bool = False  # whether attention needs a mask

    def covers(self, other: "Shape") -> bool:
        larger = self.rows * self.length >= other.rows * other.length and self.length >= other.length
        return larger and self.padded >= other.padded

    def batch(self, structure: nn.Module) -> Batch:
        inner = pretrained_model(structure)
        tokens = torch.ones(self.rows, self.length, dtype=torch.long)
        batch = {"input_ids": tokens, "attention_mask": tokens.clone()}
        batch["attention_mask"][-1, -1] = not self.padded
        predicts_tokens = inner is not None and inner.get_output_embeddings() is not None
        return batch | {"labels": tokens} if predicts_tokens else batch


@dataclass(frozen=True)
class Job:
    structure: nn.Module  # a twin of the model
    settings: PlanSettings
    capacity: int  # the card's memory
    shape: Shape  # with a length of 0, and no `batch`, only what the card holds at rest is planned
    recomputed: frozenset[int]  # the blocks that are without a budget
    batch: Batch | None = None  # in place of text of that shape
    others: int = 0  # the bytes of what else is on the card
    watched: frozenset[int] = frozenset()  # the blocks that the user's code would notice being recomputed
    rehearsals: dict[object, Rehearsal] = field(
        default_factory=dict
    )  # shared with the jobs that are made from this one

    @property
    def limit(self) -> int:
        budget = self.settings.memory_budget
        return self.capacity if budget is None else budget_in_bytes(budget, self.capacity)

    @property
    def is_text(self) -> bool:
        return self.batch is None and self.shape.length > 0

    def covers(self, other: "Job") -> bool:
        """Whether its pass takes at least as much memory."""
        if self.settings != other.settings or (self.batch is None) != (other.batch is None):
            return False
        if self.batch is None or other.batch is None:
            return self.shape.covers(other.shape)
        own = {name: value.shape for name, value in self.batch.items()}
        return all(name in own and all(map(operator.ge, own[name], v.shape)) for name, v in other.batch.items())

    @property
    def rehearsal(self) -> Rehearsal:
        if (key := (self.structure, repr(self.settings))) not in self.rehearsals:
            self.rehearsals[key] = Rehearsal(self.structure, self.settings)
        return self.rehearsals[key]

    def at_rest(self) -> Estimate:
        """Without any pass, which takes no trace."""
        return Estimate(self.rehearsal.footprint, [], self.rehearsal.casts, self.others)

    def estimate(self) -> Estimate:
        if (batch := self.shape.batch(self.structure) if self.is_text else self.batch) is None:
            return self.at_rest()
        return self.at_rest()._replace(timelines=self.rehearsal.trace(batch, bool(self.recomputed)))

    def plan(self, estimate: Estimate | None = None) -> "Plan":
        estimate, choice = estimate or self.estimate(), Choice(self.recomputed)
        if self.settings.memory_budget is not None:
            choice = estimate.cheapest(self.limit, self.settled(estimate))
        return Plan(self, estimate, choice, estimate.peak(choice))

    def settled(self, estimate: Estimate) -> dict[int, bool]:
        """The blocks that a budget must leave as they are, and whether those are recomputed."""
        fixed = set(range(len(find_blocks(self.structure)))) - checkpointable(self.structure) | self.watched
        return {n: n in self.recomputed for n in fixed.union(*(timeline.fragile for timeline in estimate.timelines))}


class Plan(NamedTuple):
    job: Job
    estimate: Estimate
    choice: Choice
    peak: Peak

    @property
    def fits(self) -> bool:
        return self.peak.total <= self.job.limit

    def leanest(self) -> Choice:
        """What a budget falls back to. Without one there is nothing to choose."""
        has_budget = self.job.settings.memory_budget is not None
        return self.estimate.cheapest(0, self.job.settled(self.estimate)) if has_budget else self.choice


def checkpointable(model: nn.Module) -> frozenset[int]:
    """The numbers of the blocks that activation checkpointing would recompute."""
    if (inner := pretrained_model(model)) is None or not inner.supports_gradient_checkpointing:
        return frozenset()
    return frozenset(n for n, block in enumerate(find_blocks(model)) if isinstance(block, GradientCheckpointingLayer))
