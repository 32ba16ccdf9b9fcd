"""The floating-point operations that training a model on text takes, from its structure."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..experts import find_experts, stacks
from ..structure import find_blocks, find_decoder, pretrained_model, text_part

_ABOUT_LENGTH = ("attention_mask", "position_ids")


class Flops(NamedTuple):
    """Of the matrix products. A recompute is not part of a model's own."""

    per_token: int  # forward and backward, without attention
    forward_by_block: list[int]  # per token
    windows: list[tuple[int, int]]  # the most positions that a query sees, or 0 for all, and the layers that have it
    per_pair: int  # of a query and a key in one layer, forward and backward
    causal: bool
    from_tokens: bool  # whether the tokens of a batch tell all of the work

    @classmethod
    def of(cls, model: nn.Module) -> "Flops":
        inner, experts = pretrained_model(model), set(find_experts(model).values())
        decoder = find_decoder(inner) if inner else None
        config = inner.config.get_text_config() if inner else None
        towers = set(decoder.modules()) - set(text_part(decoder).modules()) if decoder else set()

        def forward(module: nn.Module, trained_only: bool = False) -> int:
            weights = [module.weight] if isinstance(module, nn.Linear | Conv1D) else []
            share = 1.0
            if module in experts:
                weights = [stack.weight for stack in stacks(module)]
                share = getattr(config, "num_experts_per_tok", 1) / len(weights[0])
            elif hasattr(module, "top_k"):  # a router
                weights = [weight for weight in module.parameters(recurse=False) if weight.ndim == 2]
            values = sum(weight.numel() for weight in weights if weight.requires_grad or not trained_only)
            if hasattr(module, "quant_state"):
                values = 0 if trained_only else module.in_features * module.out_features  # type: ignore[operator]
            return int(2 * share * values)

        modules = [module for module in model.modules() if module not in towers]
        layers, heads = sum(hasattr(m, "is_causal") for m in modules), getattr(config, "num_attention_heads", 1)
        window, kinds = getattr(config, "sliding_window", 0) or 0, getattr(config, "layer_types", None)
        sliding = kinds.count("sliding_attention") if kinds else layers * bool(window)
        return cls(
            per_token=sum(2 * forward(module) + forward(module, trained_only=True) for module in modules),
            forward_by_block=[sum(map(forward, block.modules())) for block in find_blocks(model)],
            windows=[(0, layers - sliding), (window, sliding)],
            per_pair=12 * heads * (getattr(config, "head_dim", 0) or getattr(config, "hidden_size", 0) // heads),
            causal=decoder is not None,
            from_tokens=inner is not None
            and inner.main_input_name == "input_ids"
            and not inner.config.is_encoder_decoder,
        )

    def of_rows(self, lengths: Mapping[int, int]) -> float:
        """`lengths` counts the rows that have each length."""

        def pairs(length: int, window: int) -> float:
            seen = min(length, window or length)
            return seen * (length - seen / 2) if self.causal else seen * length

        attention = sum(
            rows * layers * pairs(length, window) for length, rows in lengths.items() for window, layers in self.windows
        )
        return self.per_token * sum(length * rows for length, rows in lengths.items()) + self.per_pair * attention


def row_lengths(batch: object) -> list[int]:
    """Without padding, and with packed examples apart. A batch that is on a device is not looked at."""
    if not isinstance(batch, Mapping) or getattr(tokens := batch.get("input_ids"), "ndim", 0) < 2:
        return []
    assert isinstance(tokens, torch.Tensor)
    mask, positions = (value if _readable(value, tokens) else None for value in map(batch.get, _ABOUT_LENGTH))
    if mask is not None:
        return mask.count_nonzero(-1).flatten().tolist()
    if positions is not None:
        ends = nn.functional.pad(positions.diff() != 1, (0, 1), value=True).flatten().nonzero()[:, 0]
        return ends.diff(prepend=torch.tensor([-1])).tolist()
    return [tokens.shape[-1]] * tokens.shape[:-1].numel()


def _readable(value: object, tokens: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu and value.shape == tokens.shape
