"""Hands TRL's fused head the labelled positions only. Without Triton it would score all, padding and prompts too."""

import copy
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import cast

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from ...batching.buckets import IGNORED, map_outputs
from ...batching.calls import HostCopies
from ...batching.chunked_loss import labelled_positions, predicted
from ...batching.known import foreign_origin
from ...batching.packing import move
from ...batching.shortcuts import Shortcuts
from ...context.group import Group
from ...forwards import Forward, intercept_forward, replaced_forward
from ...overrides import override
from ...structure import pretrained_model

_FUSED = "trl.trainer.utils.add_fused_lm_head."
_PER_POSITION = ("shift_labels", "support_ids", "score_ids")  # inputs that would have to be selected too
_FEWEST_SLOTS = 128
_KERNEL = "trl.kernels.chunked_logprob"
_CPU_CHUNK = 128  # positions at a time. TRL's 4096 suit an accelerator, and overflow a CPU's caches


def has_fused_head(model: nn.Module) -> bool:
    """With no other code around it, which would see the selection."""
    inner = pretrained_model(model)
    return inner is not None and str(foreign_origin(replaced_forward(inner))).startswith(_FUSED)


@contextmanager
def labelled_only(shortcuts: Shortcuts, copies: HostCopies) -> Iterator[None]:
    """Spans a step, with its backward pass."""
    inner, settings = shortcuts.inner, shortcuts.verdicts.settings
    replays = shortcuts.device.settings.use_hpu_graphs_for_training
    wanted = settings.chunked_loss is not False and not (shortcuts.disabled_reason or replays)
    with ExitStack() as stack:
        if wanted and inner is not None and has_fused_head(inner):
            stack.enter_context(intercept_forward(inner, partial(_call, inner, shortcuts, copies)))
            if shortcuts.device.torch_device.type == "cpu" and (kernel := sys.modules.get(_KERNEL)):
                stack.enter_context(override(kernel, "TOKEN_CHUNK_SIZE", _CPU_CHUNK))
        yield


@torch.compiler.disable(recursive=False)
def _call(
    model: PreTrainedModel,
    shortcuts: Shortcuts,
    copies: HostCopies,
    forward: Forward,
    /,
    *positional: object,
    **keywords: object,
) -> object:
    labels = keywords.get("labels")
    plain = not keywords.get("fused_lm_head") or any(keywords.get(name) is not None for name in _PER_POSITION)
    if plain or not isinstance(labels, torch.Tensor) or (on_host := copies.read(labels)) is None:
        return forward(*positional, **keywords)
    positions, targets, slots, unlabelled = shortcuts.device.to_device(_selection(on_host, bool(shortcuts.padder)))
    group = shortcuts.cutter and shortcuts.cutter.group

    def select(module: nn.Module, inputs: object, output: ModelOutput) -> ModelOutput:
        output = copy.copy(output)  # earlier hooks may have kept it
        hidden = move(output["last_hidden_state"], positions, (slots, unlabelled))
        output["last_hidden_state"] = group.cut(hidden) if group else hidden
        return output

    def put_back(_: str, values: torch.Tensor) -> torch.Tensor:
        if not values.ndim:
            return values
        spread = move(values, slots, (positions, targets == IGNORED))
        return spread.masked_fill(unlabelled, 0)[:, :-1]

    with model.base_model.register_forward_hook(select):
        score = partial(forward, *positional, **keywords)
        output = (
            _in_parts(score, targets, keywords.get("num_items_in_batch"), group)
            if group
            else score(shift_labels=targets)
        )
    return map_outputs(output, put_back)


def _in_parts(score: Forward, targets: torch.Tensor, count: object, group: Group) -> ModelOutput:
    """Each rank of the group scores its part of the slots, and gets the outputs and the loss of all."""
    count = (targets != IGNORED).sum().clamp(min=1) if count is None else count
    output = cast(ModelOutput, score(shift_labels=group.cut(targets), num_items_in_batch=count))
    own = output["log_probs"].sum()
    map_outputs(output, lambda _, values: group.gather(values, targets.shape[1]) if values.ndim else values)
    output["loss"] = output["loss"] + (own - output["log_probs"].sum()) / count  # it may hold a router's loss too
    return output


def _selection(labels: torch.Tensor, few_shapes: bool) -> tuple[torch.Tensor, ...]:
    """One row of slots with their positions and labels, and for each position its slot and whether it has none."""
    count = int((labels[:, 1:] != IGNORED).sum())
    positions, targets = labelled_positions(predicted(labels), max(1 << count.bit_length(), _FEWEST_SLOTS) * few_shapes)
    slots = torch.full((labels.numel(),), -1).index_put((positions[:count],), torch.arange(count)).view(labels.shape)
    return positions[None], targets[None], slots.clamp(min=0), slots < 0
