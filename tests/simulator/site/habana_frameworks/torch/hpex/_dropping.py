"""Attention with dropout as one op. As Intel's kernel does, it keeps a seed and no square of scores."""

import torch

_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor seed, float p, bool causal, float scale"
torch.library.define("hpusim::attend_dropping", f"({_INPUTS}) -> Tensor")
torch.library.define("hpusim::attend_dropping_backward", f"(Tensor gradient, {_INPUTS}) -> (Tensor, Tensor, Tensor)")


def _weights(q, k, v, mask, seed, p, causal, scale):
    """In fp32: the inputs with a key and a value for each head, the softmax, and dropout's factors."""
    q, k, v = (tensor.float().repeat_interleave(q.shape[1] // tensor.shape[1], 1) for tensor in (q, k, v))
    scores = q @ k.mT * scale
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    kept = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed))) >= p
    return q, k, v, scores.softmax(-1).nan_to_num(), kept / max(1 - p, 1e-9)


@torch.library.impl("hpusim::attend_dropping", "CPU")
def _forward(q, *others):
    _, _, v, weights, factors = _weights(q, *others)
    return (weights * factors @ v).to(q.dtype)


@torch.library.impl("hpusim::attend_dropping_backward", "CPU")
def _backward(gradient, *inputs):
    (q, k, v, weights, factors), gradient = _weights(*inputs), gradient.float()
    for_weights = gradient @ v.mT * factors
    for_scores = weights * (for_weights - (for_weights * weights).sum(-1, keepdim=True)) * inputs[-1]
    gradients = for_scores @ k, for_scores.mT @ q, (weights * factors).mT @ gradient
    return tuple(
        own.unflatten(1, (like.shape[1], -1)).sum(2).to(like.dtype)
        for own, like in zip(gradients, inputs, strict=False)
    )


def _keep(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:5])
    ctx.settings = inputs[5:]


def _differentiate(ctx, gradient):
    return *torch.ops.hpusim.attend_dropping_backward(gradient, *ctx.saved_tensors, *ctx.settings), *[None] * 5


torch.library.register_fake("hpusim::attend_dropping", lambda q, *_: q.new_empty(q.shape))
torch.library.register_fake(
    "hpusim::attend_dropping_backward", lambda _, *t: tuple(x.new_empty(x.shape) for x in t[:3])
)
torch.library.register_autograd("hpusim::attend_dropping", _differentiate, setup_context=_keep)


def attend_dropping(q, k, v, mask, p, causal, scale):
    seed = torch.randint(2**31 - 1, (1,), device=q.device)
    return torch.ops.hpusim.attend_dropping(q, k, v, mask, seed, p, causal, scale or q.shape[-1] ** -0.5)
