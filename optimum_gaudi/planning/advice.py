"""What would make a job fit, and how far one that fits can grow."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ..batching.limits import UNLIMITED, Limits
from ..settings.fsdp import FsdpOptions
from ..structure import has_adapters
from .estimate import Choice
from .plan import Job, Plan, checkpointable
from .rehearsal import UntraceableError

_ADVISED_BUDGET = 0.9  # leaves the card some room for what a plan cannot know
MOST_TOKENS = 2**24  # in a batch that can be traced
_MOST_ROWS, _LONGEST, _LENGTH_STEP = 4096, 2**20, 64


class Change(NamedTuple):
    flags: str
    apply: Callable[[Job], Job]
    caveat: str = ""  # how it changes the result


def cheapest_changes(job: Job, lora: Callable[[], Change | None] = lambda: None) -> tuple[list[Change], Plan] | None:
    """Takes changes, the cheapest first, until the job fits. Then it drops those that were not needed after all."""
    taken: list[Change] = []
    for change in _changes(job, lora):
        trial = [*(other for other in taken if _option(other) != _option(change)), change]
        with suppress(ValueError):  # this model or layout does not allow it
            plan, taken = _fitting(job, trial), trial
            if plan:
                break
    else:
        return None
    for change in reversed(taken):
        dropped: list[list[Change]] = [] if change is taken[-1] else [[]]
        for cheaper in (*dropped, *([form] for form in _cheaper_forms(job, change))):
            trial = [form for other in taken for form in (cheaper if other is change else [other])]
            with suppress(ValueError):  # a later change needs it
                if found := _fitting(job, trial):
                    taken, plan = trial, found
                    break
    return taken, plan


def _option(change: Change) -> str:
    return change.flags.split()[0]


def _fitting(job: Job, changes: list[Change]) -> Plan | None:
    for change in changes:
        job = change.apply(job)
    if job.at_rest().peak(Choice()).total > job.limit:
        return None
    return plan if (plan := job.plan()).fits else None


def _setting(flags: str, caveat: str = "", **values: object) -> Change:
    return Change(flags, lambda job: replace(job, settings=replace(job.settings, **values)), caveat)  # type: ignore[arg-type]


def _changes(job: Job, lora: Callable[[], Change | None]) -> Iterator[Change]:
    """Those that keep the result come first, in the order of the time that they cost."""
    settings, blocks, is_text = job.settings, checkpointable(job.structure), job.is_text
    cuts_rows = is_text and settings.tensor_parallel_size == 1
    plain = settings.fsdp is None and settings.deepspeed is None
    yield from (_smaller_batch(job, rows) for rows in _fewer_rows(job))
    if settings.memory_budget is not None and job.limit < _ADVISED_BUDGET * job.capacity:
        yield _advised_budget(job)
    if settings.world_size > 1 and plain and not settings.device.use_lazy_mode:
        yield _setting("--fsdp True", fsdp=FsdpOptions.from_config({}))
    if blocks - job.recomputed:
        yield Change("--activation_checkpointing True", lambda job: replace(job, recomputed=blocks))
    for size in range(settings.context_parallel_size + 1, settings.world_size + 1) if cuts_rows else ():
        if settings.world_size % size == 0 and size.bit_count() == 1:
            caveat = "Fewer rows go into a step, unless gradient_accumulation_steps makes up for them."
            yield _setting(f"--context_parallel_size {size}", caveat, context_parallel_size=size)
    if settings.mixed_precision == "no":
        yield _setting("--bf16 True", "It computes in bf16.", mixed_precision="bf16")
    if not has_adapters(job.structure) and (adapters := lora()):
        yield adapters
    if not settings.fp8_frozen_weights and settings.deepspeed is None and settings.tensor_parallel_size == 1:
        yield _setting("--fp8_frozen_weights True", "It rounds the frozen weights.", fp8_frozen_weights=True)
    length = job.shape.length
    while is_text and (length := length // 2) >= 256:
        yield Change(f"--max_seq_length {length}", _with_length(length), "It cuts the rows shorter.")


def _cheaper_forms(job: Job, change: Change) -> Iterator[Change]:
    if _option(change) == "--activation_checkpointing" and job.settings.memory_budget is None:
        yield _advised_budget(job)
    if _option(change) == "--per_device_train_batch_size":
        yield from (_smaller_batch(job, rows) for rows in _fewer_rows(job) if rows > change.apply(job).shape.rows)


def _fewer_rows(job: Job) -> list[int]:
    """A half, a quarter and one, where accumulation can make up for that exactly."""
    rows = job.shape.rows if job.is_text else 1
    return sorted({rows // parts for parts in (2, 4, rows) if parts > 1 and rows % parts == 0}, reverse=True)


def _advised_budget(job: Job) -> Change:
    size = _ADVISED_BUDGET * job.capacity / 2**30
    budget = f"{int(size)}GiB" if size >= 16 else f"{int(size * 1024) or 1}MiB"
    return _setting(f"--memory_budget {budget}", memory_budget=budget)


def _smaller_batch(job: Job, rows: int) -> Change:
    steps = job.settings.gradient_accumulation_steps * job.shape.rows // rows

    def apply(job: Job) -> Job:
        settings = replace(job.settings, gradient_accumulation_steps=steps)
        return replace(job, shape=job.shape._replace(rows=rows), settings=settings)

    return Change(f"--per_device_train_batch_size {rows} --gradient_accumulation_steps {steps}", apply)


def _with_length(length: int) -> Callable[[Job], Job]:
    return lambda job: replace(job, shape=job.shape._replace(length=length))


def largest_batch(plan: Plan) -> int:
    shape, most = plan.job.shape, min(_MOST_ROWS, MOST_TOKENS // plan.job.shape.length)
    return _largest(plan, lambda rows: replace(plan.job, shape=shape._replace(rows=rows)), shape.rows, most, 1)


def largest_length(plan: Plan) -> int:
    """Within the model's own positions, unless the job is beyond those already."""
    length, positions = plan.job.shape.length, Limits.of(plan.job.structure).longest
    most = positions if length <= positions < UNLIMITED else _LONGEST
    most = min(most, MOST_TOKENS // plan.job.shape.rows)
    return _largest(plan, lambda length: _with_length(length)(plan.job), length, most, _LENGTH_STEP)


def _largest(plan: Plan, sized: Callable[[int], Job], start: int, most: int, step: int) -> int:
    """Memory grows about evenly, so a few traces along its slope find the limit. The answer is one that was traced."""

    def least(plan: Plan) -> int:
        return plan.estimate.peak(plan.leanest()).total

    fitting, beyond, limit = start, most + 1, plan.job.limit
    latest, size = (start, least(plan)), min(2 * start, most)
    while fitting < size < beyond:
        try:
            earlier, latest = latest, (size, least(sized(size).plan()))
        except UntraceableError:  # the model does not take that length
            break
        fitting, beyond = (size, beyond) if latest[1] <= limit else (fitting, size)
        slope = (latest[1] - earlier[1]) / (latest[0] - earlier[0])
        guess = int(size + (limit - latest[1]) / slope) if slope > 0 else 8 * size
        size = guess // step * step
        if size >= beyond:
            size = most if beyond > most else (fitting + beyond) // 2 // step * step
        elif size <= fitting and beyond - fitting > step + fitting // 50:
            size = fitting + step + fitting // 50 // step * step
    return fitting
