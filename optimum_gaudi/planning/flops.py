"""The floating-point operations that training a model on text takes, from its structure."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..experts import find_experts, stacks
from ..structure import adapter_modules, find_blocks, find_decoder, pretrained_model, text_part


class Flops(NamedTuple):
    """Of the matrix products. A recompute is not part of a model's own."""

    per_token: int  # forward and backward, without attention
    forward_by_block: Counter[int]  # per token
    attention_widths: Counter[int]  # summed over the layers that have each window, which is 0 if they see all
    causal: bool
    from_tokens: bool  # whether the tokens of a batch tell all of the work

    @classmethod
    def of(cls, model: nn.Module) -> "Flops":
        inner, experts = pretrained_model(model), set(find_experts(model).values())
        decoder = find_decoder(inner) if inner else None
        towers = set(decoder.modules()) - set(text_part(decoder).modules()) if decoder else set()
        modules = [module for module in model.modules() if module not in towers]
        chosen = next((count for module in modules if type(count := vars(module).get("top_k")) is int), 1)

        def forward(module: nn.Module) -> int:
            if module in experts:
                return 2 * chosen * sum(stack.weight[0].numel() for stack in stacks(module))
            if "top_k" in vars(module):  # a router
                return 2 * sum(weight.numel() for weight in module.parameters(recurse=False) if weight.ndim == 2)
            return 2 * _features(module).numel()

        def passes(module: nn.Module) -> int:
            """Forward, back to the inputs, and back to the weights."""
            return 2 + any(weight.requires_grad and weight.ndim > 1 for weight in module.parameters())

        widths, adapters = Counter[int](), adapter_modules(model)
        for attention in (module for module in modules if "is_causal" in vars(module)):
            layers = [
                sizes for layer in attention.modules() if layer not in adapters and (sizes := _features(layer))[0]
            ]
            widths[_window(attention)] += layers[-1][0] if layers else 0  # the last one takes all heads' outputs
        reads_text = inner is not None and inner.main_input_name == "input_ids" and not inner.config.is_encoder_decoder
        return cls(
            per_token=sum(passes(module) * forward(module) for module in modules if forward(module)),
            forward_by_block=Counter({n: sum(map(forward, b.modules())) for n, b in enumerate(find_blocks(model))}),
            attention_widths=widths,
            causal=decoder is not None,
            from_tokens=reads_text,
        )

    def of_rows(self, lengths: Mapping[int, int]) -> float:
        """`lengths` counts the rows that have each length."""

        def of_row(length: int) -> float:
            total = float(self.per_token * length)
            for window, width in self.attention_widths.items():
                seen = min(length, window or length)
                total += 12 * width * seen * (length - seen / 2 if self.causal else length)
            return total

        return sum(rows * of_row(length) for length, rows in lengths.items())


def _features(module: nn.Module) -> torch.Size:
    """A linear layer's inputs and outputs, which its weight may not show if it is packed. Zeros for another module."""
    if isinstance(module, Conv1D):
        return torch.Size([module.nx, module.nf])
    return torch.Size([module.in_features, module.out_features] if isinstance(module, nn.Linear) else [0, 0])


def _window(attention: nn.Module) -> int:
    """A model whose layers all have one keeps it in its config."""
    config = vars(vars(attention).get("config", attention))
    window = vars(attention).get("sliding_window", None if config.get("layer_types") else config.get("sliding_window"))
    return window if type(window) is int else 0


def row_lengths(batch: object) -> list[int]:
    """Without padding, and with packed examples apart. A batch that is on a device is not looked at."""
    tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(batch, Mapping) or not isinstance(tokens, torch.Tensor) or tokens.is_nested or tokens.ndim < 2:
        return []

    def readable(name: str) -> torch.Tensor | None:
        value = batch.get(name)
        return value if isinstance(value, torch.Tensor) and value.is_cpu and value.shape == tokens.shape else None

    if (mask := readable("attention_mask")) is not None:
        return mask.count_nonzero(-1).flatten().tolist()
    if (positions := readable("position_ids")) is not None:
        ends = nn.functional.pad(positions.diff() != 1, (0, 1), value=True).flatten().nonzero()[:, 0]
        return ends.diff(prepend=torch.tensor([-1])).tolist()
    return [tokens.shape[-1]] * tokens.shape[:-1].numel()
