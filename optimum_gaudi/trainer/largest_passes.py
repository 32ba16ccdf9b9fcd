"""The largest passes that a run has met or expects, and the plan that serves them all."""

from dataclasses import replace

from ..planning.estimate import Estimate
from ..planning.plan import Job, Plan
from ..planning.rehearsal import Rehearsal


class LargestPasses:
    def __init__(self) -> None:
        self.traced: list[tuple[Job, Estimate]] = []
        self._plan: Plan | None = None

    def add(self, job: Job) -> None:
        """It is traced only if none of the others covers it."""
        if not any(known.covers(job) for known, _ in self.traced):
            self.traced = [*(pair for pair in self.traced if not job.covers(pair[0])), (job, job.estimate())]
            self._plan = None

    def trace_again(self, rehearsals: dict[object, Rehearsal]) -> None:
        """After other weights have been frozen or unfrozen."""
        jobs = [replace(job, rehearsals=rehearsals) for job, _ in self.traced]
        self.traced, self._plan = [(job, job.estimate()) for job in jobs], None

    def plan(self, others: int, watched: frozenset[int]) -> Plan:
        """The arguments are as in `Job`. The plan's own job is the pass that takes the most memory."""
        if self._plan is None or (self._plan.job.others, self._plan.job.watched) != (others, watched):
            latest, estimate = self.traced[-1]
            timelines = [timeline for _, own in self.traced for timeline in own.timelines]
            plan = replace(latest, others=others, watched=watched).plan(
                estimate._replace(timelines=timelines, others=others)
            )
            largest = max(self.traced, key=lambda pair: pair[1].peak(plan.choice).total)[0]
            self._plan = plan._replace(job=replace(largest, others=others, watched=watched))
        return self._plan

    @property
    def block_calls(self) -> int:
        """In one forward pass."""
        moments = self.traced[-1][1].timelines[0].moments
        return sum(moment.phase == "forward pass" and moment.block is not None for moment in moments)
