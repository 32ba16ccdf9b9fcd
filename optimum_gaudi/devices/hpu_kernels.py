"""Finds Intel's fused kernels, and gives out only those that agree with plain torch on this job's cards."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType

import torch

from .. import ranks
from ..messages import in_one_line, warn_rank_zero
from .hpu_adamw import portable_adamw
from .hpu_checks import CHECKS, widening


def bridge(module: str) -> ModuleType:
    """A module of Intel's PyTorch bridge, the package that adds the `hpu` device to torch."""
    return import_module(f"habana_frameworks.torch.{module}")


def fused_experts_op() -> Callable[..., torch.Tensor]:
    return torch.ops.hpu.mixture_of_experts.fused_weights


def fp8_gemm(left: torch.Tensor, right: torch.Tensor, transposed: bool, dtype: torch.dtype) -> torch.Tensor:
    return torch.ops.hpu.fp8_gemm_v2(left, False, right, transposed, None, dtype)


_KERNELS: dict[str, Callable[[], object]] = {
    "FusedSDPA": lambda: bridge("hpex.kernels").FusedSDPA,
    "FusedRMSNorm": lambda: bridge("hpex.normalization").FusedRMSNorm,
    "RotaryPosEmbeddingHelperV2": lambda: bridge("hpex.kernels").RotaryPosEmbeddingHelperV2,
    "mixture_of_experts": fused_experts_op,
    "fp8_gemm_v2": lambda: torch.ops.hpu.fp8_gemm_v2 and fp8_gemm,
    "FusedAdamW": lambda: portable_adamw(bridge("hpex.optimizers").FusedAdamW),
    "FusedClipNorm": lambda: bridge("hpex.normalization").FusedClipNorm,
}


def checked_kernel(
    name: str, check: Callable[[object], None] | None = None, instead: str = "torch's own version is used"
) -> object | None:
    """None, after one line, if it is missing or wrong on any rank. All ranks must call this."""
    kernel, fault = _try(name, check or CHECKS[name])
    if faults := list(filter(None, ranks.all_gather_json(f"trying {name}", fault))):
        warn_rank_zero(f"{faults[0]}, so {instead}.")
    return None if faults else kernel


def require_widening(limit: float) -> None:
    """Stored weights have no other way to be read. All ranks must call this."""
    with ranks.together("trying FP8 bytes on the card"):
        try:
            widening(limit)
        except Exception as error:  # whatever the bridge raises
            raise ValueError(
                f"fp8_frozen_weights=True cannot be used: this card does not read FP8 bytes as torch does "
                f"({in_one_line(error)}). Turn it off, and report what gaudi-doctor says."
            ) from error


def _try(name: str, check: Callable[[object], None]) -> tuple[object, str | None]:
    try:
        kernel = _KERNELS[name]()
    except (ImportError, AttributeError) as error:
        return None, f"This Gaudi software has no {name} ({error})"
    try:
        check(kernel)
    except Exception as error:  # whatever a closed kernel raises
        return None, f"{name} failed its check on this card ({in_one_line(error)})"
    return kernel, None
