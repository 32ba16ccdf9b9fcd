"""Fused gradient clipping and RMSNorm."""

import torch
from hpusim.events import vendor_call
from hpusim.traced import noted

from ._checks import require_plain_hpu


class FusedClipNorm:
    def __init__(self, parameters, max_norm):
        self.dtype = next(iter(parameters)).dtype
        self.max_norm = float(max_norm)

    @torch.no_grad()
    def clip_norm(self, parameters):
        """The norm of this rank's gradients alone."""
        vendor_call("FusedClipNorm.clip_norm", max_norm=self.max_norm)
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else parameters
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if not gradients:
            return torch.tensor(0.0, device="cpu")
        for gradient in gradients:
            require_plain_hpu("FusedClipNorm", gradient)
        norm = torch.stack([gradient.norm().to(self.dtype) for gradient in gradients]).norm()
        factor = (self.max_norm / (norm + 1e-6)).clamp(max=1)
        for gradient in gradients:
            gradient.mul_(factor)
        return norm.reshape(1)


class FusedRMSNorm:
    @staticmethod
    def apply(data_in, gamma, eps, use_stages=True, bwd_mode=0, fast_math=False, /):
        require_plain_hpu("FusedRMSNorm", data_in)
        require_plain_hpu("FusedRMSNorm", gamma)
        if data_in.dtype != gamma.dtype:
            raise RuntimeError(f"FusedRMSNorm needs one dtype; got input {data_in.dtype} and weight {gamma.dtype}.")
        wide = noted(
            data_in, "FusedRMSNorm", eps=eps, use_stages=use_stages, bwd_mode=bwd_mode, fast_math=fast_math
        ).float()
        with torch.autocast("hpu", enabled=False):  # it is one kernel
            return gamma * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(data_in.dtype)
