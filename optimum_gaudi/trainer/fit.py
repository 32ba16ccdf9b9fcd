"""Plans a trainer's own job, to warn before one that cannot fit, and to advise after one that did not."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from statistics import mean
from typing import TYPE_CHECKING, cast

from accelerate.utils.memory import should_reduce_batch_size
from torch import nn

from .. import ranks
from ..batching.known import find_foreign
from ..devices.base import Device
from ..fp8.frozen import showing_plain_structure
from ..messages import in_one_line, in_units, warn_rank_zero
from ..planning.advice import cheapest_changes
from ..planning.estimate import MARGIN
from ..planning.flops import Flops
from ..planning.plan import Job, Plan, Shape, checkpointable
from ..planning.rehearsal import Rehearsal, UntraceableError
from ..planning.report import describe_advice, describe_memory, explain
from ..planning.twin import twin_of
from ..settings.plan import PlanSettings
from ..structure import find_blocks, unique_tensors

if TYPE_CHECKING:
    from datasets import Dataset

    from .mixin import GaudiTrainerMixin

_SAMPLE = 1000  # rows from which to judge their usual length
_AFTER_FAILURE = 0.85  # the share of a plan that failed within which its advice stays
_AMPLE_BYTES = 24  # for each weight, and for each value that goes into or out of a matrix


class Fit:
    def __init__(self, model: nn.Module, device: Device) -> None:
        """The model must not have been sharded or converted yet."""
        self.model, self.device = model, device
        self._take_twin()

    def _take_twin(self) -> None:
        self.blocks, self.structure = find_blocks(self.model), nn.Module()
        self.rehearsals: dict[object, Rehearsal] = {}
        # A model that cannot be copied still trains. It gets no plan, and a budget is refused at its first pass.
        with suppress(Exception), showing_plain_structure(self.model):
            self.structure = twin_of(self.model)

    def flops(self) -> Flops:
        with suppress(Exception):  # likewise
            return Flops.of(self.structure)
        return Flops.of(nn.Module())

    def recomputed(self) -> frozenset[int]:
        return frozenset(n for n, block in enumerate(self.blocks) if vars(block).get("gradient_checkpointing"))

    def follow_model(self) -> None:
        """A script may add adapters, or freeze and unfreeze weights, after the model's first use."""
        with showing_plain_structure(self.model):
            real = {name: t.requires_grad for name, t in unique_tensors(self.model).items() if t.is_floating_point()}
            known = dict(self.structure.named_parameters())
        if not {name for name, trained in real.items() if trained} <= known.keys():
            self._take_twin()
            return
        self.rehearsals = {}
        for name, weight in known.items():
            weight.requires_grad_(real.get(name, False) and weight.is_floating_point())

    def job(self, trainer: "GaudiTrainerMixin", length: int = 0) -> Job:
        """For full rows of that length. With none, it has no pass."""
        args, device = trainer.args, self.device
        settings = PlanSettings.of(args, device.settings, device.count, on_gaudi=device.torch_device.type == "hpu")
        recomputed = self.recomputed()
        if args.activation_checkpointing and not recomputed:  # stock turns it on as training begins
            recomputed = checkpointable(self.structure)
        shape = Shape(args.per_device_train_batch_size, length)
        return Job(self.structure, settings, device.memory().total, shape, recomputed, rehearsals=self.rehearsals)

    def expected_job(self, trainer: "GaudiTrainerMixin") -> Job:
        """For rows of the data's usual length, if that can be told."""
        return self.job(trainer, round(mean(dataset_lengths(trainer, _SAMPLE) or [0])))

    def check(self, trainer: "GaudiTrainerMixin") -> None:
        """Before the weights are sent. A budget that is too small for them alone is refused here already."""
        if trainer.args.memory_budget is not None:
            with ranks.together("checking memory_budget"):
                if not self.job(trainer).plan().fits:
                    raise unmet_budget(_planned(self.job(trainer, max(dataset_lengths(trainer), default=0))))
        elif self.device.has_own_memory and ranks.rank() == 0:
            with suppress(Exception):  # no run should end for the sake of a warning
                # A trace would run the model's own code, which may count its calls or draw from a generator of its own.
                own_code = any(not code.is_hook for code in find_foreign(self.structure))
                job = self.job(trainer) if own_code else self.expected_job(trainer)
                if self._may_be_tight(job) and (plan := _planned(job)).peak.total > job.capacity * (1 + MARGIN):
                    warn_rank_zero(f"This job will not fit on the card. {explain(plan)}")

    def _may_be_tight(self, job: Job) -> bool:
        """Spares a small model the trace."""
        weights, tokens = list(self.structure.parameters()), job.shape.rows * job.shape.length
        values = sum(weight.numel() + tokens * sum(weight.shape[-2:]) for weight in weights)
        return _AMPLE_BYTES * values > job.capacity


@contextmanager
def advising(device: Device, failed_job: Callable[[], Job | None]) -> Iterator[None]:
    """Appends the plan's advice to an out-of-memory error."""
    try:
        yield
    except RuntimeError as error:
        if device.has_own_memory and should_reduce_batch_size(error):
            try:
                if job := failed_job():
                    error.args = (f"{error}\n\n[optimum_gaudi] {_after_failure(_planned(job))}",)
            except Exception as obstacle:  # it must not take the place of the real error
                error.add_note(f"No plan could be made for this job ({in_one_line(obstacle)}).")
        raise


def _after_failure(plan: Plan) -> str:
    if not plan.fits:
        return explain(plan)
    job, needed = plan.job, plan.peak.total
    smaller = replace(job, capacity=int(_AFTER_FAILURE * needed), recomputed=plan.choice.recomputed)
    advice = cheapest_changes(replace(smaller, settings=replace(job.settings, memory_budget=None)))
    return (
        f"The plan has {in_units(needed)} for this job, so the rest of the card went to something that it cannot see, "
        f"such as the card's workspace.\n{describe_memory(plan)}\n{describe_advice(advice)}"
    )


def unmet_budget(plan: Plan) -> ValueError:
    return ValueError(f"memory_budget={plan.job.settings.memory_budget!r} cannot be met. {explain(plan)}")


def _planned(job: Job) -> Plan:
    """Without its pass, if that cannot be traced."""
    try:
        return job.plan()
    except UntraceableError:
        return replace(job, shape=job.shape._replace(length=0), batch=None).plan()


def dataset_lengths(trainer: "GaudiTrainerMixin", most_rows: int | None = None) -> list[int]:
    """Of the training rows, if they are tokens and reading them runs none of the user's code."""
    rows, lengths = getattr(trainer, "train_dataset", None), list[int]()
    if type(rows) in (list, tuple):
        found = (row.get("input_ids") for row in cast(list[object], rows)[:most_rows] if isinstance(row, Mapping))
        lengths = [len(tokens) for tokens in found if isinstance(tokens, Sized) and getattr(tokens, "ndim", 1) == 1]
    elif _is_plain_table(rows):
        column = cast("Dataset", rows).select_columns("input_ids").with_format("arrow")
        for part in islice(column.iter(_SAMPLE), most_rows and most_rows // _SAMPLE):
            lengths += part["input_ids"].combine_chunks().value_lengths().fill_null(0).to_pylist()
    limits = (getattr(owner, "max_length", None) for owner in (trainer.args, getattr(trainer, "data_collator", None)))
    longest = min((limit for limit in limits if isinstance(limit, int)), default=sys.maxsize)
    return [min(length, longest) for length in lengths]


def _is_plain_table(rows: object) -> bool:
    """Whether it is a `Dataset` of the datasets library that has no transform, and lists of tokens."""
    if type(rows).__module__ != "datasets.arrow_dataset":
        return False
    table = cast("Dataset", rows)
    return table.format["type"] != "custom" and hasattr(table.features.get("input_ids"), "feature")
