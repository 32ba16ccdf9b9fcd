"""A plan in words."""

from ..layouts.footprints import ROOT
from ..messages import in_units
from .advice import Change, cheapest_changes
from .plan import Job, Plan

Advice = tuple[list[Change], Plan] | None
_LABELS = {"gathered": "gathered blocks"}


def describe_memory(plan: Plan) -> str:
    parts = plan.peak.parts | {"total": plan.peak.total}
    lines = (f"  {_LABELS.get(name, name):<16}{in_units(size):>12}" for name, size in parts.items())
    return "\n".join([f"A card's memory at its peak, in {plan.peak.when}:", *lines])


def describe_choice(plan: Plan) -> str:
    choice, count = plan.choice, len(plan.estimate.footprint.blocks)
    said = f"{len(choice.recomputed)} of {count} blocks are recomputed"
    if plan.job.settings.memory_budget is not None and plan.estimate.footprint.keepable():
        outer = ", with the embeddings" if ROOT in choice.kept else ""
        said += f", and the frozen weights of {len(set(choice.kept) - {ROOT})} stay gathered{outer}"
    return said


def describe_advice(advice: Advice) -> str:
    if advice is None:
        return "No option makes it fit. It needs more cards, larger ones or a smaller model."
    changes, plan = advice
    caveats = (f"\n{change.flags.split()[0]}: {change.caveat}" for change in changes if change.caveat)
    return f"With these flags it needs {in_units(plan.peak.total)}:\n  {flags_of(changes)}{''.join(caveats)}"


def describe_shape(job: Job) -> str:
    return f" for a batch of {job.shape.rows} x {job.shape.length:,} tokens" if job.is_text else ""


def explain(plan: Plan) -> str:
    """Of one that does not fit."""
    needs = f"It needs {in_units(plan.peak.total)}{describe_shape(plan.job)}, and has {in_units(plan.job.limit)}."
    return f"{needs}\n{describe_memory(plan)}\n{describe_advice(cheapest_changes(plan.job))}"


def flags_of(changes: list[Change]) -> str:
    return " ".join(change.flags for change in changes)
