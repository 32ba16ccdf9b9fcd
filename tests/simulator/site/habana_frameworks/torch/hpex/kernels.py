"""FusedSDPA and the rotary embedding, computed by torch."""

import torch
from hpusim.traced import noted

from .. import hpu
from ._checks import require_plain_hpu
from ._dropping import attend_dropping

# The kernel addresses a mask with a signed 32-bit byte offset, and beyond that gives NaN with no error
# (vllm-project/vllm-gaudi, pull request 1749).
MASK_PLANE_BYTES = 2**31


def check_arguments(q, k, v, attn_mask, is_causal, softmax_mode, recompute):
    assert softmax_mode.lower() in ("none", "fast", "fp32"), f"Unknown softmax_mode {softmax_mode}"
    assert q.device.type == "hpu" and q.dim() == 4, (
        "FusedSDPA takes hpu tensors of shape [batch, heads, sequence, size]"
    )
    assert q.dtype == k.dtype == v.dtype, f"q, k and v need one dtype; got {q.dtype}, {k.dtype} and {v.dtype}"
    if attn_mask is not None:
        plane = attn_mask.shape[-2:].numel() * q.element_size()
        assert plane < MASK_PLANE_BYTES, f"A mask plane of {plane} bytes would give NaN on a card"
    if attn_mask is not None and q.shape[1] != k.shape[1]:
        assert attn_mask.dim() == 4, "Grouped-query attention needs a 4-D mask"
    if q.requires_grad or k.requires_grad or v.requires_grad:
        assert attn_mask is None or not is_causal, "A mask together with is_causal is for inference only"
        assert softmax_mode != "fp32", "fp32 softmax is for inference only"
        assert is_causal or not (softmax_mode == "fast" and recompute), "Fast softmax with recompute needs is_causal"


def attend(q, k, v, mask, dropout_p, is_causal, scale):
    if mask is not None and is_causal:
        visible = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril()
        mask = mask & visible if mask.dtype == torch.bool else torch.where(visible, mask, -torch.inf)
        is_causal = False
    with torch.autocast("hpu", enabled=False):
        if dropout_p:
            return attend_dropping(q, k, v, mask, dropout_p, is_causal, scale)
        # A compiled graph would get torch's plain form, which keeps the square of scores. The kernel does not.
        if torch.compiler.is_compiling() and (mask is None or mask.dtype == q.dtype):
            flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
            return flash(q, k, v, is_causal=is_causal, attn_mask=mask, scale=scale)[0]
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )


class FusedSDPA:
    @staticmethod
    def apply(
        q,
        k,
        v,
        attn_mask=None,
        dropout_p=0.0,
        is_causal=False,
        scale=None,
        softmax_mode="None",
        recompute_mode=None,
        valid_seq_len=None,
        seq_padding_type="left",
        return_dropout_mask=False,
        return_attn_probs=False,
        /,
    ):
        if valid_seq_len is not None or return_dropout_mask or return_attn_probs:
            raise NotImplementedError("valid_seq_len, return_dropout_mask and return_attn_probs are not simulated.")
        recompute = hpu.recompute_sdp_enabled() if recompute_mode is None else recompute_mode
        check_arguments(q, k, v, attn_mask, is_causal, softmax_mode, recompute)
        q = noted(
            q,
            "FusedSDPA",
            has_mask=attn_mask is not None,
            dropout_p=dropout_p,
            is_causal=is_causal,
            scale=scale,
            softmax_mode=softmax_mode,
            recompute_mode=recompute_mode,
        )
        return attend(q, k, v, attn_mask, dropout_p, is_causal, scale)


class RotaryPosEmbeddingHelperV2:
    """As in hpex/kernels/RotaryPosEmbeddingHelper.py of the 1.19 bridge."""

    @staticmethod
    def apply(p, cos, sin, position_ids, /):
        require_plain_hpu("RotaryPosEmbeddingHelperV2", p)
        assert p.dim() == 4 and cos.shape == sin.shape, "It takes [batch, heads, sequence, size] and two like tables"
        assert cos.shape[:-2] == (1, 1) and cos.shape[-1] == p.shape[-1], "The tables are [1, 1, positions, size]"
        assert position_ids.shape == (p.shape[0], p.shape[2]), "The positions are [batch, sequence]"
        dtype = torch.float32 if torch.float32 in (p.dtype, cos.dtype, sin.dtype) else p.dtype
        p = noted(p, "RotaryPosEmbeddingHelperV2", dtype=str(dtype)).float()
        with torch.autocast("hpu", enabled=False):
            # The tables get no gradient.
            cos, sin = (table.detach().to(dtype)[0, 0][position_ids][:, None] for table in (cos, sin))
            first, second = p.chunk(2, -1)
            return (p * cos + torch.cat([-second, first], -1) * sin).to(dtype)
