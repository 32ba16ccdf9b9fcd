"""All that `gaudi-plan` says, as JSON and as text."""

from typing import NamedTuple

import torch

from ..layouts.footprints import ROOT
from ..messages import in_units
from ..structure import has_adapters
from .advice import cheapest_changes, largest_batch, largest_length
from .report import describe_advice, describe_choice, describe_memory, flags_of
from .request import Request

_LOADING_OVERHEAD = 100 * 2**20
_UNKNOWN = [
    "The card's workspace, its compiled graphs and fragmentation come on top. Only a run on a card can show them.",
    "The compiler and Intel's fused kernels may need less than the plain torch operations that were traced.",
    "Evaluation, second models such as a reference, and a loss of your own are left out.",
]


class Summary(NamedTuple):
    fits: bool
    figures: dict[str, object]
    text: str


def summarize(request: Request) -> Summary:
    job = request.job
    plan, settings, (rows, length, _) = job.plan(), job.settings, job.shape
    held, is_text = plan.estimate.footprint, job.is_text
    host, disk = _host_memory(request), _disk(request)
    gathered = held.gathered_per_pass(plan.choice.kept) * settings.gradient_accumulation_steps
    advice = None if plan.fits else cheapest_changes(job, request.with_lora)
    largest = {"batch": largest_batch(plan), "length": largest_length(plan)} if plan.fits and is_text else None
    mask = in_units(3 * rows * length**2)
    unknown = [*_UNKNOWN, f"Rows are taken to be full. Padded or packed ones add a mask of about {mask}."]
    unknown = unknown if is_text and settings.context_parallel_size == 1 else _UNKNOWN
    figures = {
        "model": request.name,
        "fits": plan.fits,
        "card_bytes": job.capacity,
        "limit_bytes": job.limit,
        "world_size": settings.world_size,
        "layout": held.describe(),
        "memory": plan.peak.parts | {"total": plan.peak.total},
        "peak_in": plan.peak.when,
        "blocks": len(held.blocks),
        "recomputed_blocks": len(plan.choice.recomputed),
        "kept_blocks": len(set(plan.choice.kept) - {ROOT}),
        "gathered_per_step": gathered,
        "host_memory": host,
        "disk": disk,
        "advice": advice and flags_of(advice[0]),
        "largest": largest,
        "unknown": unknown,
    }
    of = "a card's" if settings.memory_budget is None else "the budget's"
    lines = [
        f"{request.name} on {settings.world_size} x {request.card} ({held.describe()}), with a batch of {rows}"
        + (f" x {length:,} tokens." if is_text else "."),
        f"It {'fits' if plan.fits else 'does not fit'}: it needs {in_units(plan.peak.total)} of {of} "
        f"{in_units(job.limit)}. {describe_choice(plan)}.",
        "",
        describe_memory(plan),
        "",
        f"Host memory for each rank: {_listed(host)}.",
        f"Disk: {_listed(disk)}.",
        f"Gathered into each card per step: {in_units(gathered) if gathered else 'nothing'}.",
        *([] if plan.fits else ["", describe_advice(advice)]),
    ]
    if largest:
        lines += ["", f"The largest batch at this length is {largest['batch']:,}."]
        lines += [f"The largest length at this batch is {largest['length']:,} tokens."]
    lines += ["", "What this plan cannot know:", *(f"- {sentence}" for sentence in unknown)]
    return Summary(plan.fits, figures, "\n".join(lines))


def _listed(sizes: dict[str, int]) -> str:
    return ", ".join(f"{in_units(size)} for {purpose.replace('_', ' ')}" for purpose, size in sizes.items() if size)


def _reads_on_rank_zero(request: Request) -> bool:
    return request.job.rehearsal.footprint.shards_weights or request.job.settings.fp8_frozen_weights


def _host_memory(request: Request) -> dict[str, int]:
    job, held = request.job, request.job.rehearsal.footprint
    sizes = [weight.nbytes for weight in job.structure.parameters()]
    own_state = held.optimizer + held.on_host + (0 if has_adapters(job.structure) else held.weights)
    return {
        "loading": (2 * max(sizes) if _reads_on_rank_zero(request) else sum(sizes)) + _LOADING_OVERHEAD,
        "offloading": held.on_host,
        "saving": own_state if job.settings.async_save else 2 * max(sizes),
    }


def _disk(request: Request) -> dict[str, int]:
    job, held, adapters = request.job, request.job.rehearsal.footprint, has_adapters(request.job.structure)
    in_files = request.config.dtype if isinstance(request.config.dtype, torch.dtype) else torch.float32
    base = [weight for weight in job.structure.parameters() if not (adapters and weight.requires_grad)]
    converted = sum(weight.nbytes for weight in base if weight.dtype != in_files)
    saved = sum(weight.values * weight.stored for weight in held.all.values() if weight.trained or not adapters)
    saved += 0 if job.settings.save_only_model else held.checkpointed_optimizer()
    return {
        "the_model": sum(weight.numel() for weight in base) * in_files.itemsize,
        "scratch_files": converted if _reads_on_rank_zero(request) else 0,
        "each_checkpoint": saved * job.settings.tensor_parallel_size,
    }
