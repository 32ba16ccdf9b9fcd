"""FP8 attention: q, k, v and the output's gradient are rounded. The softmax is not."""

import torch
from habana_frameworks.torch.hpex.kernels import FusedSDPA, attend, check_arguments

from .base import TransformerEngineBaseModule, forward_dtype, rounded, rounded_gradient
from .fp8 import settings


class _RoundValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, scale, dtype, limit):
        return rounded(tensor, scale, dtype, limit)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None, None, None


class _RoundGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, ticket):
        ctx.save_for_backward(ticket)
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return rounded_gradient(gradient, ctx.saved_tensors[0], "te.FusedAttention.backward"), None


class FusedAttention(TransformerEngineBaseModule):
    def __init__(self, scale, attention_dropout, enable_recompute):
        super().__init__()
        self.scale, self.attention_dropout, self.enable_recompute = scale, attention_dropout, enable_recompute

    def forward(self, query_layer, key_layer, value_layer, attention_mask=None, is_causal=False, softmax_mode="None"):
        tensors = [query_layer, key_layer, value_layer]
        options = (attention_mask, self.attention_dropout, is_causal, self.scale)
        if not settings.enabled:
            return FusedSDPA.apply(*tensors, *options, softmax_mode, self.enable_recompute)
        check_arguments(*tensors, attention_mask, is_causal, softmax_mode, self.enable_recompute)
        scales, limit, ticket = self.begin_forward(
            tensors,
            "te.FusedAttention",
            has_mask=attention_mask is not None,
            is_causal=is_causal,
            softmax_mode=softmax_mode,
            recompute_mode=self.enable_recompute,
            dropout_p=self.attention_dropout,
        )
        tensors = [_RoundValue.apply(tensor, scales[i], forward_dtype(), limit) for i, tensor in enumerate(tensors)]
        if attention_mask is not None and attention_mask.is_floating_point():
            options = (attention_mask.float(), *options[1:])
        return _RoundGradient.apply(attend(*tensors, *options), ticket).to(query_layer.dtype)
