"""Which optimizers give the right update on pieces of a weight.

A few classes are known to. Any other is tried out: one copy of it steps whole tensors, another steps them in the
layout's form, and the two must agree.
"""

from collections import deque
from collections.abc import Callable
from weakref import WeakSet

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils.deepspeed import DummyOptim
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer, RMSprop

from .. import ranks
from ..generators import keeping_random_state
from .optimizer_copy import copy_optimizer
from .pieces import local

_KNOWN = (Adagrad, Adam, AdamW, RMSprop, SGD)  # not their subclasses
# Vendors' fused optimizers. A copy of one would share the state that its compiled code keeps.
_KNOWN_MODULES = ("optimum_gaudi.devices.", "deepspeed.ops.adagrad.", "deepspeed.ops.adam.", "deepspeed.ops.lion.")
_proven: WeakSet[Optimizer] = WeakSet()

# Large enough for quantized and factored state. The piece starts in the middle of a block of any usual size.
_SHAPE, _PIECE = (128, 130), slice(5, 53)
_STEPS = 8  # RAdam's first five are of another kind
Form = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # what a rank holds of whole values, given the parameter


def require_elementwise(optimizer: Optimizer, layout_name: str) -> None:
    """`layout_name` is "FSDP1", "FSDP2", "ZeRO-1", "ZeRO-2" or "ZeRO-3". All ranks must call this."""
    while isinstance(optimizer, AcceleratedOptimizer) or type(optimizer).__module__.startswith("deepspeed.runtime."):
        optimizer = optimizer.optimizer  # type: ignore[attr-defined]
    if isinstance(optimizer, DummyOptim):  # DeepSpeed builds, and checks, the one that its config names
        return
    kind = type(optimizer)
    if kind in _KNOWN or kind.__module__.startswith(_KNOWN_MODULES) or optimizer in _proven:
        return
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    with keeping_random_state(held[0].device), torch.compiler.set_stance("force_eager"):
        own = _objection(optimizer, held, layout_name)
    if reason := next(filter(None, ranks.all_gather_json("trying the optimizer", own)), None):
        argument = "fsdp" if layout_name.startswith("FSDP") else "deepspeed"
        raise ValueError(
            f"{kind.__module__.partition('.')[0]}.{kind.__name__} does not go with {argument} ({layout_name}): "
            f"{reason}. Use an element-wise optimizer such as adamw_torch, or DDP: train without {argument}."
        )
    _proven.add(optimizer)


def require_step_after_backward(optim: str) -> None:
    """Refuse the values of `optim` that update each weight as soon as this rank has a gradient for it."""
    if ranks.world_size() > 1 and optim.endswith(("lomo", "layerwise")):
        cure = "adamw_torch" if optim.endswith("lomo") else f"{optim.rpartition('_')[0]} with DDP"
        raise ValueError(
            f"optim={optim} does not go with {ranks.world_size()} ranks: it steps inside the backward pass, before "
            f"the ranks have averaged their gradients. Use {cure}, or train in one process."
        )


def _objection(optimizer: Optimizer, held: list[torch.Tensor], layout_name: str) -> str | None:
    zero, forms = layout_name.startswith("ZeRO"), list[Form]()
    if zero and callable(getattr(optimizer, "eval", None)):
        return "it swaps in other weights for evaluation, which would reach only DeepSpeed's own copy"
    if layout_name != "FSDP2":
        forms.append(lambda values, _: values[_PIECE].flatten() if values.ndim else values)
    else:
        forms.append(_distributed)  # a norm or a mean spans the ranks, but would count tensor parallelism's padding
        if any(isinstance(p, DTensor) and "tp" in (p.device_mesh.mesh_dim_names or ()) for p in held):
            forms.append(lambda values, _: values[_PIECE] if values.ndim else values)
    # A flat piece no longer tells whether its weight is a matrix.
    trial = _Trial(optimizer, held, vectors=layout_name == "FSDP2")
    try:
        whole, expected = trial.run(lambda values, _: values)
    except Exception as error:
        return f"a copy of it cannot be tried out on other weights ({type(error).__name__})"
    if all(torch.equal(end, trial.values(0, p)) for p, end in zip(held, expected, strict=True)):
        return "its step does not update the weights in its groups"
    for form in forms:
        try:
            cut, found = trial.run(form, layout_name)
        except Exception as error:
            return f"it fails on the pieces of a weight that a rank holds ({type(error).__name__})"
        for parameter, theirs, ours in zip(held, expected, found, strict=True):
            start, theirs = (local(form(values, parameter)) for values in (trial.values(0, parameter), theirs))
            if ours.numel() and not (local(ours) - theirs).abs().max() <= 1e-4 * (theirs - start).abs().max() + 1e-8:
                return "it updates a piece of a weight otherwise than it does the whole weight"
        if not zero and not _can_be_saved(cut, whole):
            return "it keeps state that checkpoints cannot put together from the ranks' pieces"
    return None


class _Trial:
    """The same few steps, for copies of one optimizer."""

    def __init__(self, optimizer: Optimizer, held: list[torch.Tensor], vectors: bool) -> None:
        self.optimizer, self.held, self.vectors = optimizer, held, vectors
        noise = torch.randn(_STEPS + 2, *_SHAPE, generator=torch.Generator().manual_seed(0), device="cpu")
        # Some rows' gradients shrink and others grow, so no statistic of a piece is that of the whole, and clips act.
        growth = torch.linspace(0.7, 2, _SHAPE[0], device="cpu")[:, None]
        self.series = [0.02 * noise[0], *((noise[-1] + noise[step]) * growth**step for step in range(1, _STEPS + 1))]

    def values(self, step: int, parameter: torch.Tensor) -> torch.Tensor:
        """What stands in for a whole parameter at step 0, and then for its gradients."""
        values = self.series[step].to(parameter.device)
        if parameter.ndim == 0:  # no layout cuts a scalar
            return values[0, 0]
        return values.flatten() if self.vectors and parameter.ndim == 1 else values

    def run(self, form: Form, layout_name: str = "") -> tuple[Optimizer, list[torch.Tensor]]:
        """The copy, and its weights after the steps."""
        weights = {p: nn.Parameter(form(self.values(0, p), p).clone()) for p in self.held}
        twin = copy_optimizer(self.optimizer, weights)
        if zero := layout_name.startswith("ZeRO"):  # it gives the finished optimizer other tensors
            weights = {p: nn.Parameter(weight.detach().clone()) for p, weight in weights.items()}
        for group, real in zip(twin.param_groups, self.optimizer.param_groups, strict=True):
            if zero:
                group["params"] = [weights[parameter] for parameter in real["params"]]
            if isinstance(group.get("lr"), int | float):  # the real one may be too small to show, or warming up
                group["lr"] = max(group["lr"], 1e-2)
        getattr(twin, "train", lambda: None)()
        for step in range(1, _STEPS + 1):
            for parameter, weight in weights.items():
                weight.grad = form(self.values(step, parameter), parameter).clone()
            _step_each_group(twin, layout_name) if zero else twin.step()
        getattr(twin, "eval", lambda: None)()
        return twin, [weight.detach() for weight in weights.values()]


def _step_each_group(optimizer: Optimizer, layout_name: str) -> None:
    """As ZeRO does. Stage 3 empties the other groups meanwhile, and the lower stages hide them."""
    groups, held = optimizer.param_groups, [group["params"] for group in optimizer.param_groups]
    for group, parameters in zip(groups, held, strict=True):
        for other in groups:
            other["params"] = parameters if other is group else []
        optimizer.param_groups = groups if layout_name == "ZeRO-3" else [group]
        if parameters:
            optimizer.step()
    optimizer.param_groups = groups
    for group, parameters in zip(groups, held, strict=True):
        group["params"] = parameters


def _distributed(values: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    if not isinstance(parameter, DTensor):
        return values
    placements = [*[Replicate()] * (parameter.device_mesh.ndim - 1), Shard(0)]
    return distribute_tensor(values, parameter.device_mesh, placements, src_data_rank=None).to(values.device)


def _can_be_saved(cut: Optimizer, whole: Optimizer) -> bool:
    """Each tensor must be laid out like its weight, or be the same on every rank."""
    pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
    for group, whole_group in zip(cut.param_groups, whole.param_groups, strict=True):
        pairs += zip(_tensors(group | {"params": None}), _tensors(whole_group | {"params": None}), strict=True)
        for weight, whole_weight in zip(group["params"], whole_group["params"], strict=True):
            for key, value in cut.state.get(weight, {}).items():
                if any(type(local(tensor)) is not torch.Tensor for tensor in _tensors(value)):
                    return False  # quantized, in blocks that depend on the size of the piece
                if not layers_like(value, weight):
                    pairs += zip(_tensors(value), _tensors(whole.state[whole_weight][key]), strict=False)
    return all(not isinstance(ours, DTensor) and ours.shape == theirs.shape for ours, theirs in pairs)


def _tensors(value: object) -> list[torch.Tensor]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple | deque):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def layers_like(value: object, parameter: torch.Tensor) -> list[torch.Tensor]:
    """An entry of an optimizer's state as tensors of the parameter's shape: itself, or a stack or sequence of them."""
    if isinstance(value, torch.Tensor):
        if parameter.ndim and value.shape == parameter.shape:
            return [value]
        return list(value) if parameter.ndim and value.shape[1:] == parameter.shape else []
    items = list(value) if isinstance(value, list | tuple | deque) else []
    return items if all(torch.is_tensor(item) and item.ndim and item.shape == parameter.shape for item in items) else []
