"""Lets SDPA attend within each example of a shared row, instead of over the whole row under a mask."""

from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import cast

import torch
from torch import nn

_SHORTEST = 32  # if examples are shorter on average, a call for each costs more than the mask


class BlockMask(torch.Tensor):
    """A causal block-diagonal mask that knows its blocks. To anything but SDPA it is the plain tensor."""

    lengths: list[int]
    parts: list[torch.Tensor | None]  # each block's own mask, where the causal rule is not enough

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: tuple[type, ...],
        positional: tuple[object, ...] = (),
        keywords: Mapping[str, object] | None = None,
    ) -> object:
        options = dict(keywords or {})
        mask = options.pop("attn_mask", None)
        is_sdpa = function is nn.functional.scaled_dot_product_attention
        if not (is_sdpa and len(positional) == 3 and isinstance(mask, BlockMask)):
            return torch.Tensor.__torch_function__(function, (), positional, keywords)
        query, key, value = (cast(torch.Tensor, tensor).transpose(1, 2) for tensor in positional)
        examples = zip(*(tensor.flatten(0, 1).split(mask.lengths) for tensor in (query, key, value)), strict=True)
        outputs = []
        for example, part in zip(examples, mask.parts, strict=True):
            rule = {"attn_mask": part, "is_causal": part is None}
            output = function(*(tensor.transpose(0, 1)[None] for tensor in example), **options | rule)
            outputs.append(cast(torch.Tensor, output)[0].transpose(0, 1))
        return torch.cat(outputs).unflatten(0, query.shape[:2]).transpose(1, 2)


def with_blocks(mask: torch.Tensor, lengths: list[int], causal: bool = True) -> torch.Tensor:
    """`lengths` are those of the blocks, filler included, row after row. `causal` says that no block hides more."""
    if sum(lengths) < _SHORTEST * len(lengths):
        return mask
    blocked = mask.as_subclass(BlockMask)
    blocked.lengths, blocked.parts = lengths, []
    for start, length in zip(accumulate(lengths, initial=0), lengths, strict=False):
        row, column = divmod(start, mask.shape[-1])
        span = slice(column, column + length)
        blocked.parts.append(None if causal else mask[row : row + 1, :, span, span])
    return blocked
