"""Intel Gaudi. docs/testing-on-a-card.md lists each vendor call and where its signature comes from."""

import inspect
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ..forwards import Forward, temporary_forward
from ..fp8.engine import Engine
from ..fp8.layers import Fp8Layers
from ..fp8.recipe import E4M3_LIMITS, Recipe
from ..fp8.stored_products import StoredProducts
from ..fp8.transformer_engine import TransformerEngine
from ..messages import warn_rank_zero
from ..overrides import override
from ..settings import DeviceSettings
from ..settings.gaudi_config import GaudiConfig
from ..structure import pretrained_model
from .base import FUSED_ATTENTION, Device, Memory, OptimizerChoice
from .cards import CARDS, Card
from .hpu_attention import Attention, install_attention, with_kernel_mask
from .hpu_autocast import shield_from_autocast
from .hpu_checks import check_fp8_gemm
from .hpu_experts import fuse_experts
from .hpu_kernels import bridge, checked_kernel, fp8_gemm, require_widening
from .hpu_norms import fuse_rms_norms
from .hpu_rotary import fuse_rotary
from .kernels import Use, take_count

_FLASH_OPTIONS = ("causal_mask", "recompute", "fast_softmax", "fp8")


def _torch_hpu() -> ModuleType:
    return torch.get_device_module("hpu")


class Hpu(Device):
    compiles_per_shape = True
    ddp_bucket_cap_mb = 230  # optimum-habana's default

    def __init__(self, torch_device: torch.device, settings: DeviceSettings) -> None:
        super().__init__(torch_device, settings)
        self.lazy: bool = bridge("utils.internal").is_lazy()
        self.compile_backend = None if self.lazy else "hpu_backend"
        self._uses: list[Use] = []
        self._attention: Attention | None = None
        self._graphs: dict[nn.Module, Forward] = {}
        self._said_why_no_graphs = False
        self._kernels: dict[str, object] = {}

    def check(self) -> None:
        settings, mode = self.settings, "lazy" if self.lazy else "eager"

        def needs(option: str, lazy: bool) -> None:
            if lazy != self.lazy:
                raise ValueError(
                    f"{option} needs {'lazy' if lazy else 'eager'} mode, but this process is in {mode} mode, which "
                    f"was fixed when torch was imported. Start it with PT_HPU_LAZY_MODE={int(lazy)}, or drop {option}."
                )

        if settings.use_lazy_mode is not None:
            needs(f"use_lazy_mode={settings.use_lazy_mode}", settings.use_lazy_mode)
        for option in ("use_hpu_graphs_for_training", "use_hpu_graphs_for_inference", "torch_compile", "fsdp"):
            if getattr(settings, option):
                needs(option, lazy="graphs" in option)
        if settings.deepspeed:  # ZeRO-3 loads straight onto the card, where Hub kernels raise
            os.environ.setdefault("USE_HUB_KERNELS", "0")
        if settings.pipelining_fwd_bwd and not self.lazy:
            warn_rank_zero("pipelining_fwd_bwd has no effect in eager mode, where nothing waits to be launched.")
        if settings.use_hpu_graphs_for_training and (settings.fp8 or settings.deepspeed):
            raise ValueError(
                f"use_hpu_graphs_for_training does not go with {'fp8' if settings.fp8 else 'deepspeed'}: a replayed "
                "graph skips the Python that it runs around each layer. Drop one of the two."
            )
        graphs = settings.use_hpu_graphs_for_training or settings.use_hpu_graphs_for_inference
        if not graphs and (settings.max_hpu_graphs or settings.disable_tensor_cache_hpu_graphs):
            warn_rank_zero(
                "max_hpu_graphs and disable_tensor_cache_hpu_graphs have no effect while HPU graphs are off."
            )

    def configure(self, config: GaudiConfig) -> None:
        self.config, optim = config, getattr(self.settings.optim, "value", self.settings.optim)
        if config.use_dynamic_shapes:
            _torch_hpu().enable_dynamic_shape()
        if config.use_fused_adam and not optim.startswith("adamw_torch"):
            warn_rank_zero(f"The Gaudi config's use_fused_adam has no effect: optim={optim} was asked for.")
        if config.autocast_bf16_ops or config.autocast_fp32_ops or any("hmp_" in key for key in config.other_keys):
            warn_rank_zero(
                "The Gaudi config's op lists have no effect, as the bridge reads them when torch is imported. Put them "
                "in files named by PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST and PT_HPU_AUTOCAST_FP32_OPS_LIST."
            )

    def describe(self) -> str:
        return f"hpu, {_torch_hpu().get_device_name()}, {'lazy' if self.lazy else 'eager'} mode"

    def _kernel(self, name: str) -> Any:
        """A fused kernel that may be used, or None. All ranks must call this."""
        if not self.settings.use_fused_kernels:
            return None
        if name not in self._kernels:
            self._kernels[name] = checked_kernel(name)
        return self._kernels[name]

    # The model

    def fp8_engine(self, recipe: Recipe, minimize_memory: bool) -> Engine:
        card = _torch_hpu().get_device_name()
        if card == "GAUDI" or (card == "GAUDI2" and self.settings.flash_attention_fp8):
            option, needed = ("fp8", "Gaudi2") if card == "GAUDI" else ("flash_attention_fp8", "Gaudi3")
            raise ValueError(f"{option}=True needs a {needed} or later, and this card is a {card}. Turn it off.")
        if self.compiles:  # read when the engine is imported; it lets a graph hold the engine's layers
            os.environ.setdefault("PT_TE_CUSTOM_OP", "1")
        return TransformerEngine(recipe, self.torch_device, minimize_memory)

    def stored_products(self, recipe: Recipe, in_fp8: bool) -> StoredProducts:
        if (card := _torch_hpu().get_device_name()) == "GAUDI":
            raise ValueError(
                f"fp8_frozen_weights=True needs a Gaudi2 or later, and this card is a {card}. Turn it off."
            )
        limit = E4M3_LIMITS.get(card.lower(), E4M3_LIMITS["gaudi2"])
        require_widening(limit)
        usable = in_fp8 and checked_kernel("fp8_gemm_v2", check_fp8_gemm(limit), "the stored weights are widened")
        return StoredProducts(limit, fp8_gemm if usable else None)

    def install_kernels(self, model: nn.Module, fp8: Fp8Layers | None) -> list[str]:
        shield_from_autocast(model)
        self._uses = []
        used = self._install_attention(model, fp8)
        self._fuse_layers(model)
        return used + ["fused ones, counted after the first step"] * bool(self._uses)

    def share_kernels(self, model: nn.Module, in_fp8: bool) -> None:
        shield_from_autocast(model)
        if self._attention is None:
            super().share_kernels(model, in_fp8)
        elif install_attention(model, self._attention, insist=self.settings.attn_implementation is not None):
            self._uses += self._attention.watch(model)
            if in_fp8:
                self._attention.share_fp8(model)
        self._fuse_layers(model)

    def _fuse_layers(self, model: nn.Module) -> None:
        if norm := self._kernel("FusedRMSNorm"):
            self._uses += fuse_rms_norms(model, norm)
        if rotary := self._kernel("RotaryPosEmbeddingHelperV2"):
            self._uses += fuse_rotary(model, rotary)
        if self.settings.use_fused_kernels:
            self._uses += fuse_experts(model)

    def kernels_that_ran(self) -> list[str]:
        return take_count(self._uses)

    def _install_attention(self, model: nn.Module, fp8: Fp8Layers | None) -> list[str]:
        asked, used = self.settings.attn_implementation, []
        if asked in (None, FUSED_ATTENTION, "sdpa"):
            fused = None if asked == "sdpa" else self._kernel("FusedSDPA")
            self._attention = install_attention(model, Attention(fused, self.settings), insist=asked is not None)
        else:
            used += super().install_kernels(model, fp8)
        flash = [
            f"flash_attention_{name}" for name in _FLASH_OPTIONS if getattr(self.settings, f"flash_attention_{name}")
        ]
        if self._attention is not None and self._attention.fused is not None:
            self._uses += self._attention.watch(model)
            if self.settings.flash_attention_fp8 and fp8 is not None:
                self._attention.use_fp8(model, fp8)
                used.append("FP8 attention")
        elif unused := [*flash, f"attn_implementation={asked}"] if asked == FUSED_ATTENTION else flash:
            warn_rank_zero(
                f"{type(model).__name__} does not run on FusedSDPA here, so these have no effect: {', '.join(unused)}."
            )
        return used

    def capture_training(self, model: nn.Module) -> None:
        if not self.settings.use_hpu_graphs_for_training:
            return
        target = pretrained_model(model) or model
        kinds = {parameter.kind for parameter in inspect.signature(target.forward).parameters.values()}
        if kinds & {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.POSITIONAL_ONLY}:
            raise ValueError(
                f"use_hpu_graphs_for_training cannot record {type(target).__name__}: its forward takes *args or "
                "positional-only parameters. Name the parameters, or drop the option."
            )
        cacher = bridge("hpu").ModuleCacher(max_graphs=self.settings.max_hpu_graphs or 10)
        cacher(
            model=target,
            inplace=True,
            allow_unused_input=True,
            have_grad_accumulation=self.settings.gradient_accumulation_steps > 1,
            disable_tensor_cache=self.settings.disable_tensor_cache_hpu_graphs,
        )

    def evaluating(self, model: nn.Module, no_replay_reason: str | None) -> AbstractContextManager[None]:
        if not self.settings.use_hpu_graphs_for_inference:
            return nullcontext()
        if no_replay_reason:
            if not self._said_why_no_graphs:
                warn_rank_zero(
                    f"use_hpu_graphs_for_inference is not applied: {no_replay_reason}, which a replayed graph "
                    "cannot follow."
                )
                self._said_why_no_graphs = True
            return nullcontext()
        if model not in self._graphs:
            # The bridge replaces `forward` for good, but training must not run through the graph.
            with temporary_forward(model, model.forward):
                bridge("hpu").wrap_in_hpu_graph(
                    model,
                    disable_tensor_cache=self.settings.disable_tensor_cache_hpu_graphs,
                    max_graphs=self.settings.max_hpu_graphs,
                )
                self._graphs[model] = model.forward
        return temporary_forward(model, self._graphs[model])

    # A step

    def may_ignore_padding(self, batch: Mapping[str, torch.Tensor]) -> bool:
        real = batch.get("attention_mask", torch.ones(1, 1)).bool()
        if real.ndim != 2:
            return False
        return bool((real[:, :-1] >= real[:, 1:]).all() if self.settings.flash_attention_causal_mask else real.all())

    def without_padding(self) -> AbstractContextManager[None]:
        # A recorded graph would keep the first batch's answer.
        graphs = self.settings.use_hpu_graphs_for_training or self.settings.use_hpu_graphs_for_inference
        if self._attention is None or not self._attention.decoder_only or graphs:
            return nullcontext()
        return override(self._attention, "padding_is_harmless", True)

    def attention_mask(self, allowed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        fused = self._attention is not None and self._attention.fused is not None
        return with_kernel_mask(allowed, dtype) if fused else super().attention_mask(allowed, dtype)

    def adamw(self, stock: OptimizerChoice, plain_fp32: bool) -> OptimizerChoice:
        kind, options = stock[0], dict(stock[1])
        fused_by_optim, asked = options.pop("fused", False), self.config.use_fused_adam
        # FusedAdamW knows no DTensor, and rounds its step size to the weights' dtype.
        if asked and not plain_fp32:
            warn_rank_zero(
                "The Gaudi config's use_fused_adam has no effect: FusedAdamW is right only for fp32 weights on the "
                "card, and not under FSDP2."
            )
        wanted = fused_by_optim if asked is None else asked
        if plain_fp32 and wanted and (fused := self._kernel("FusedAdamW")):
            return fused, options
        return kind, options | {"foreach": True}  # older bridges have no kernel for torch's fused=True

    def clipper(self, parameters: list[nn.Parameter], max_norm: float) -> Callable[[], torch.Tensor] | None:
        fits = _all_fp32(parameters) and not self.settings.fp16 and self.config.use_fused_clip_norm is not False
        if not fits or (kind := self._kernel("FusedClipNorm")) is None:
            return None
        fused = kind(parameters, max_norm)
        return lambda: fused.clip_norm(parameters).reshape(())

    def mark_step(self) -> None:
        if self.lazy:
            bridge("core").mark_step()

    def synchronize(self) -> None:
        _torch_hpu().synchronize()

    # Measurements

    @cached_property
    def _metrics(self) -> dict[str, Any]:
        names = {"graph_compilations": "graph_compilation", "cpu_fallbacks": "cpu_fallback"}
        try:
            found = {key: bridge("hpu.metrics").metric_global(name) for key, name in names.items()}
        except (ImportError, AttributeError) as error:
            warn_rank_zero(
                f"This Gaudi software has no metrics ({error}), so compilations and CPU fallbacks are not logged."
            )
            return {}
        return {key: metric for key, metric in found.items() if metric is not None}

    def counters(self) -> dict[str, float]:
        return {key: dict(metric.stats())["TotalNumber"] for key, metric in self._metrics.items()}

    @property
    def card(self) -> Card | None:
        return CARDS.get(_torch_hpu().get_device_name().lower())

    def compiling_seconds(self) -> float:
        metric = self._metrics.get("graph_compilations")
        return super().compiling_seconds() + (dict(metric.stats()).get("TotalTime", 0) / 1e6 if metric else 0)

    def memory(self) -> Memory:
        stats = _torch_hpu().memory_stats()
        return Memory(stats["InUse"], stats["MaxInUse"], stats["Limit"])


def _all_fp32(parameters: list[nn.Parameter]) -> bool:
    return {parameter.dtype for parameter in parameters} == {torch.float32}
