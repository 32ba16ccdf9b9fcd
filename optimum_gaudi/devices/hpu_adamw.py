"""Intel's FusedAdamW, with torch's state and count of steps."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache

import torch

from ..overrides import override


@cache
def portable_adamw(fused: type[torch.optim.Optimizer]) -> type[torch.optim.Optimizer]:
    class FusedAdamW(fused):  # type: ignore[valid-type, misc]
        """Intel's class cannot step an empty group, and counts steps per group where torch counts per parameter.

        That would go wrong for a parameter with no gradient in some steps, and under ZeRO-3, which steps a group in
        parts. So each step hands it groups whose parameters have the same count.
        """

        param_groups: list[dict[str, list[torch.Tensor]]]

        def __init__(self, params: list[torch.Tensor] | list[dict[str, object]], **settings: object) -> None:
            groups = [group for group in params if isinstance(group, dict)] or [{"params": params}]
            super().__init__([group for group in groups if group["params"]], **settings)
            filled = iter(self.param_groups)
            self.param_groups = [next(filled) if group["params"] else self.defaults | group for group in groups]

        def step(self, closure: Callable[[], float] | None = None) -> float | None:
            with torch.enable_grad():
                loss = closure() if closure else None
            groups = []
            for group in self.param_groups:
                by_count = defaultdict(list)
                for parameter in group["params"]:
                    if parameter.grad is not None and parameter.numel():  # FSDP1 leaves a rank nothing of some
                        by_count[int(self.state[parameter].get("step", 0))].append(parameter)
                groups += [self.defaults | group | {"params": alike, "step": n} for n, alike in by_count.items()]
            with override(self, "param_groups", groups):
                _unhooked(fused.step)(self)
            for group in groups:
                for parameter in group["params"]:
                    self.state[parameter]["step"] = torch.tensor(float(group["step"]), device="cpu")
            return loss

    return FusedAdamW


def _unhooked(step: Callable[..., object]) -> Callable[..., object]:
    """torch wraps the `step` of each class that it builds, and the user's hooks must not run twice."""
    return getattr(step, "__wrapped__") if getattr(step, "hooked", False) else step  # noqa: B009
