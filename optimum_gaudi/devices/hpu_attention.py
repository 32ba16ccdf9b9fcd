"""FusedSDPA for every model that uses transformers' attention and mask registries."""

from typing import Any, TypedDict, Unpack, cast

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ..fp8.attention import Fp8Attention
from ..fp8.layers import Fp8Layers
from ..fp8.transformer_engine import TransformerEngine
from ..internals.pretrained import attention_name, can_switch_to_sdpa
from ..settings import HpuSettings
from ..structure import outermost_pretrained
from ..tensors import additive_mask, compute_dtype
from .base import FUSED_ATTENTION, UNFUSED_ATTENTION
from .kernels import Function, Use

_BEYOND_THE_KERNEL = ("position_bias", "softcap", "s_aux")
MASK_PLANE_BYTES = 2**31  # from this size of a mask's queries by keys, the kernel gives NaN with no error


class MaskSettings(TypedDict, total=False):
    """The arguments of stock's `sdpa_mask` that it needs or that we touch. Its others pass through."""

    batch_size: int
    q_length: int
    kv_length: int
    attention_mask: torch.Tensor | None
    allow_is_causal_skip: bool
    allow_is_bidirectional_skip: bool


class Attention:
    """The attention and mask functions of one trainer. `fused` is Intel's FusedSDPA, or None for torch's SDPA."""

    device_type = "hpu"

    def __init__(self, fused: Function | None, settings: HpuSettings) -> None:
        self.fused = fused
        self.name = UNFUSED_ATTENTION if fused is None else FUSED_ATTENTION
        self.recompute = settings.flash_attention_recompute is not False  # never None: that breaks a compiled graph
        self.fast_softmax = settings.flash_attention_fast_softmax
        self.padding_is_harmless = False
        self.decoder_only = True
        self.fp8: dict[nn.Module, Fp8Attention] = {}

    def use_fp8(self, model: nn.Module, fp8: Fp8Layers) -> None:
        for name, module in model.named_modules():
            if hasattr(module, "is_causal"):
                self.fp8[module] = fp8.layers[name] = Fp8Attention(
                    cast(TransformerEngine, fp8.engine), self.fused, self.recompute
                )

    def share_fp8(self, reference: nn.Module) -> None:
        modules = (module for module in reference.modules() if hasattr(module, "is_causal"))
        self.fp8 |= dict(zip(modules, self.fp8.values(), strict=False))

    def watch(self, model: nn.Module) -> list[Use]:
        uses = {module: Use("FusedSDPA") for module in model.modules() if hasattr(module, "is_causal")}
        for module, use in uses.items():
            vars(module)["_fused_attention"] = use
        return list(uses.values())

    def mask(self, **settings: Unpack[MaskSettings]) -> torch.Tensor | None:
        """As stock's mask, which reads the padding back from the device to see whether it can be skipped."""
        dtype = cast(dict[str, torch.dtype], settings).get("dtype")
        if settings.get("attention_mask") is not None:
            if self.padding_is_harmless and settings.get("allow_is_causal_skip", True):
                settings["attention_mask"] = None
            else:
                settings["allow_is_causal_skip"] = settings["allow_is_bidirectional_skip"] = False
        allowed = sdpa_mask(**settings)
        if allowed is None or dtype is None or self.fused is None or torch.compiler.is_compiling():
            return allowed
        return with_kernel_mask(allowed, compute_dtype(allowed, dtype))

    def forward(
        self,
        module: nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None,
        dropout: float = 0.0,
        scaling: float | None = None,
        is_causal: bool | None = None,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, None]:
        mask = attention_mask
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        causal = bool(causal and mask is None and query.shape[2] > 1)
        if (
            self.fused is None
            or query.device.type != self.device_type
            or any(kwargs.get(name) is not None for name in _BEYOND_THE_KERNEL)
            or (mask is not None and (mask.requires_grad or mask.ndim != 4))  # the kernel gives a mask no gradient
            or (causal and key.shape[2] != query.shape[2])
            or value.shape[-1] != query.shape[-1]
        ):
            return sdpa_attention_forward(module, query, key, value, mask, dropout, scaling, is_causal, **kwargs)
        dtype = compute_dtype(value)  # autocast does not cover the kernel
        additive, blind = (None, None) if mask is None else _kernel_mask(mask, dtype)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        # The kernel asserts on fast softmax with recompute in training, unless it is causal.
        softmax = "fast" if self.fast_softmax and (causal or not self.recompute) else "None"
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        outputs = []
        for queries, part in _tiles(query, additive):
            if self.fp8 and module in self.fp8:
                outputs.append(self.fp8[module]((queries, key, value, part), dropout, causal, scale, softmax))
            else:
                outputs.append(
                    self.fused.apply(queries, key, value, part, dropout, causal, scale, softmax, self.recompute)
                )
        output = torch.cat(outputs, 2) if len(outputs) > 1 else outputs[0]
        if (use := getattr(module, "_fused_attention", None)) is not None:
            use.ran = True
        if blind is not None:  # as SDPA does for left padding, whose last position may predict a label
            output = output.masked_fill(blind, 0)
        return output.transpose(1, 2).contiguous(), None


def _tiles(query: torch.Tensor, mask: torch.Tensor | None) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
    """The queries with their mask, in as few parts as the kernel can address."""
    if mask is None or (parts := mask.shape[2] * mask.shape[3] * mask.element_size() // MASK_PLANE_BYTES) == 0:
        return [(query, mask)]
    rows = mask.shape[2] // (parts + 1)
    return [(q, m.contiguous()) for q, m in zip(query.split(rows, 2), mask.split(rows, 2), strict=True)]


def _kernel_mask(mask: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The finite additive mask that the kernel takes, and the queries that may attend to nothing."""
    if mask.dtype != torch.bool:
        return mask.to(dtype).clamp(min=torch.finfo(dtype).min), None
    ready = getattr(mask, "for_kernel", None)
    if ready is not None and ready[0].dtype == dtype:
        return ready
    return additive_mask(mask, dtype), ~mask.any(-1, keepdim=True)


def with_kernel_mask(allowed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Convert a boolean mask once for all layers. It stays boolean itself, for models that work on it."""
    vars(allowed)["for_kernel"] = _kernel_mask(allowed, dtype)
    return allowed


def install_attention(model: nn.Module, attention: Attention, insist: bool) -> Attention | None:
    """Switch the parts of a model that run on SDPA; if `insist`, also those that only could. None if there are none."""
    # Without a mask function under the same name, transformers builds no mask at all.
    AttentionInterface.register(attention.name, attention.forward)
    AttentionMaskInterface.register(attention.name, attention.mask)
    switched = False
    for outer in outermost_pretrained(model):
        parts = [module for module in outer.modules() if isinstance(module, PreTrainedModel)]
        if all(_can_switch(part, insist) for part in parts):
            outer.set_attn_implementation(attention.name)
            attention.decoder_only &= not outer.config.is_encoder_decoder
            switched = True
    return attention if switched else None


def _can_switch(part: PreTrainedModel, insist: bool) -> bool:
    on_sdpa = attention_name(part.config) in ("sdpa", FUSED_ATTENTION, UNFUSED_ATTENTION)
    capped = getattr(part.config, "attn_logit_softcapping", None) is not None
    return can_switch_to_sdpa(part) and (on_sdpa or (insist and not capped))
