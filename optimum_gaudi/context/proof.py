"""Decides at start-up whether a model's rows can be cut: from its structure, and then by numbers."""

from dataclasses import replace

import torch
from torch import nn
from transformers import PreTrainedModel

from ..batching.buckets import Batch
from ..batching.known import find_foreign
from ..batching.probe import Outputs, Probe, UnprovenError, on_all_ranks, require, same
from ..batching.proofs import MIXING, random_tokens
from ..batching.verdicts import Verdicts
from ..devices.base import FUSED_ATTENTION, UNFUSED_ATTENTION
from ..internals.pretrained import uses_attention_registry
from ..structure import find_blocks, text_part
from .attention import attention_names, trading_heads
from .cut_call import Cutter, rotaries_that_follow_length
from .group import Group

_ATTENTIONS = {"eager", "sdpa", FUSED_ATTENTION, UNFUSED_ATTENTION}
_OWN_WAY = "its decoder has its own way of attending, of masking or of counting positions"


class _OnCutRows(nn.Module):
    """What the probe runs."""

    def __init__(self, cutter: Cutter) -> None:
        super().__init__()
        self.cutter = cutter

    def forward(self, **call: object) -> object:
        with trading_heads(self.cutter.decoder):
            return self.cutter.run(self.cutter.decoder, call)


def prove_cutting(probe: Probe, decoder: PreTrainedModel | None, group: Group, verdicts: Verdicts) -> Cutter:
    """Raises UnprovenError on every rank, or on none."""
    if decoder is None:
        raise UnprovenError("it is no decoder-only model of transformers")
    cutter = Cutter(probe.model, text_part(decoder), group, probe.device, verdicts)
    _check_structure(cutter.decoder)
    cutter.check_code()
    tokens = random_tokens(decoder, 3, 2 * group.size + 1)  # the last rank's run is short
    mask, columns = torch.ones_like(tokens), torch.arange(tokens.shape[1])
    mask[1, -2:] = mask[2, :2] = 0
    padded = {"input_ids": tokens, "attention_mask": mask}
    packed = {"input_ids": tokens[:1], "position_ids": columns[None] % (group.size + 2)}
    with probe.running(probe.model.training, silenced=find_foreign(probe.model)):
        cutter = _first_equal(probe, padded, [replace(cutter, counts_real_tokens=on) for on in (False, True)])
        return _first_equal(probe, packed, [replace(cutter, separates_packed=on) for on in (True, False)])


def _check_structure(decoder: PreTrainedModel) -> None:
    mixing = any(isinstance(module, MIXING) for module in decoder.modules())
    require(not mixing, "it has recurrent or convolutional layers, which need a row's positions on one rank")
    require(uses_attention_registry(decoder), "it has an attention of its own, outside transformers' registry")
    others = sorted(attention_names(decoder) - _ATTENTIONS)
    require(not others, f"it runs on {', '.join(others)}, and not on attn_implementation='sdpa' or 'eager'")
    # A short probe cannot see these two.
    require(not hasattr(decoder.config, "floor_scale"), "it scales attention by each token's column in long rows")
    in_blocks = any(map(rotaries_that_follow_length, find_blocks(decoder)))
    require(not in_blocks, "each of its layers picks rotary frequencies by the row's length")


def _first_equal(probe: Probe, batch: Batch, candidates: list[Cutter]) -> Cutter:
    """The first that gives the outputs of the whole batch, at padded positions too."""
    decoder, call = candidates[0].decoder, batch | {"use_cache": False}
    expected = probe.run(decoder, call)
    require(not probe.changed_buffers, "it keeps statistics of its batches")
    if decoder.training and not on_all_ranks(not probe.drew_random_numbers):
        probe.train(False)
        expected = probe.run(decoder, call)
    for tried, cutter in enumerate(candidates):
        try:
            if on_all_ranks(_equal(expected, probe.run(_OnCutRows(cutter), call, _OWN_WAY))):
                return cutter
        except UnprovenError:
            if not tried:  # a later candidate may be nonsense for this model
                raise
    raise UnprovenError(f"{_OWN_WAY} (rows that are cut give other outputs)")


def _equal(expected: Outputs, found: Outputs) -> bool:
    return expected.keys() == found.keys() and all(same(expected[name], found[name]) for name in expected)
