"""FusedAdamW, with the ways in which it differs from torch's AdamW."""

import math

import torch
from hpusim.events import vendor_call
from hpusim.mode import is_lazy

from ._checks import require_plain_hpu


class FusedAdamW(torch.optim.Optimizer):
    def __init__(
        self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.0, bias_correction=True, moments_dtype=None
    ):
        if moments_dtype is not None:
            raise NotImplementedError("moments_dtype is not simulated.")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"bias_correction": bias_correction})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        vendor_call("FusedAdamW.step")
        for group in self.param_groups:
            self._update(group)
        if is_lazy():
            vendor_call("mark_step", inside="FusedAdamW.step")
        return loss

    def _update(self, group):
        group["step"] = step = group.get("step", 0) + 1
        beta1, beta2 = group["betas"]
        correction = math.sqrt(1 - beta2**step) / (1 - beta1**step) if group["bias_correction"] else 1.0
        factors = [group["lr"] * correction, 1 - group["lr"] * group["weight_decay"]]
        # Both take the dtype of the first parameter, so an empty group fails and bf16 loses a small decay.
        step_size, decay = torch.tensor(factors, dtype=group["params"][0].dtype, device="cpu").tolist()
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            require_plain_hpu("FusedAdamW", parameter)
            state = self.state[parameter]
            if not state:  # this `step` stays 0
                state.update(step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
            state["exp_avg"].lerp_(parameter.grad, 1 - beta1)
            state["exp_avg_sq"].mul_(beta2).addcmul_(parameter.grad, parameter.grad, value=1 - beta2)
            parameter.mul_(decay).addcdiv_(
                state["exp_avg"], state["exp_avg_sq"].sqrt() + group["eps"], value=-step_size
            )
