"""Intel's fused rotary embedding, in each attention module whose own function is shown by numbers to be the same.

transformers has no registry for it: attention calls a plain function of its file. So the module gets its class's own
`forward`, the same code, with global names in which that one function is ours. transformers itself is not changed.
"""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from types import CellType, FunctionType
from typing import cast

import torch
from torch import nn

from ..batching.known import foreign_origin
from ..forwards import Forward, replaced_forward, wrap_forward
from ..tensors import compute_dtype
from .hpu_checks import noise
from .kernels import Function, Use

Pair = tuple[torch.Tensor, torch.Tensor]


class _FusedRotary:
    def __init__(self, kernel: Function, original: Callable[..., Pair]) -> None:
        self.kernel, self.original, self.ran = kernel, original, False
        query, key, cos, sin = _samples()
        self.casts_back = original(query.bfloat16(), key.bfloat16(), cos, sin)[0].dtype == torch.bfloat16

    def __call__(self, *tensors: torch.Tensor, **keywords: object) -> Pair:
        if keywords or len(tensors) != 4 or not _fits(*tensors):
            return self.original(*tensors, **keywords)
        query, key, cos, sin = tensors
        # Any fp32 input would make the kernel run in fp32, where autocast has the model's own products in bf16.
        dtype = compute_dtype(query, torch.promote_types(query.dtype, cos.dtype))
        # The kernel looks positions up in whole tables. These are looked up already, so each gets its own index.
        positions = torch.arange(cos.shape[0] * cos.shape[1], device=cos.device).view(cos.shape[:2])
        tables = [table.to(dtype).flatten(0, 1)[None, None] for table in (cos, sin)]
        positions = positions.expand(len(query), -1).contiguous()
        self.ran = True
        turned = [self.kernel.apply(tensor.to(dtype), *tables, positions) for tensor in (query, key)]
        return (turned[0].to(query.dtype), turned[1].to(key.dtype)) if self.casts_back else (turned[0], turned[1])


def _fits(query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> bool:
    """The kernel turns whole heads, and gives the tables no gradient."""
    return (
        query.device.type == "hpu"
        and (query.ndim, key.ndim, cos.ndim) == (4, 4, 3)
        and query.shape[2:] == key.shape[2:] == cos.shape[1:]
        and len(query) == len(key) >= len(cos)
        and cos.shape == sin.shape
        and not (cos.requires_grad or sin.requires_grad)
    )


def fuse_rotary(model: nn.Module, kernel: Function) -> list[Use]:
    uses = []
    for module in model.modules():
        free = not replaced_forward(module) or "_fused_rotary" in vars(module)
        if free and (fused := _fused_forward(type(module).forward, kernel)) is not None:
            uses.append(vars(module).setdefault("_fused_rotary", Use("fused rotary")))
            wrap_forward(module, lambda _: fused)
    return uses


@cache  # so that the blocks of a kind share their compiled graphs
def _fused_forward(original: Forward, kernel: Function) -> Forward | None:
    inner = inspect.unwrap(original)
    if not isinstance(inner, FunctionType) or foreign_origin(original):
        return None
    names = inner.__globals__
    used = {name: names[name] for name in inner.__code__.co_names if name in names}
    found = [name for name, value in used.items() if _is_rotary(value)]
    if len(found) != 1:
        return None
    rotary = _FusedRotary(kernel, used[found[0]])
    # Without a name, since dynamo would look the globals up in the module of that name.
    if (rebound := _rebind(original, used | {"__builtins__": names["__builtins__"], found[0]: rotary})) is None:
        return None

    @wraps(original)
    def forward(module: nn.Module, /, *positional: object, **keywords: object) -> object:
        if type(module).forward is not original or any(names[name] is not used[name] for name in used):
            return type(module).forward(module, *positional, **keywords)  # a script has patched it since
        rotary.ran = False
        output = rebound(module, *positional, **keywords)
        cast(Use, module._fused_rotary).ran = rotary.ran
        return output

    return forward


def _is_rotary(function: Callable[..., Pair]) -> bool:
    """Whether it turns each value of a head with the one half a head away, as the kernel does."""
    code = function.forward if isinstance(function, nn.Module) else function  # the `kernels` package makes it one
    if not isinstance(function, FunctionType | nn.Module) or foreign_origin(code):
        return False
    if "cos" not in inspect.signature(code).parameters:
        return False
    query, key, cos, sin = _samples()
    expected = [t * cos[:, None] + torch.cat([-t[..., 4:], t[..., :4]], -1) * sin[:, None] for t in (query, key)]
    try:
        torch.testing.assert_close(list(function(query, key, cos, sin)), expected)
    except Exception:
        return False
    return True


def _samples() -> list[torch.Tensor]:
    """Queries, keys and two tables, with as many heads as positions."""
    return noise((2, 3, 3, 8), (2, 1, 3, 8), (2, 3, 8), (2, 3, 8))


def _rebind(function: Forward, names: dict[str, object]) -> Forward | None:
    """A copy of a function, and of the decorators around it, that looks its global names up in `names`."""
    if not isinstance(function, FunctionType):
        return None
    closure = function.__closure__
    if (wrapped := getattr(function, "__wrapped__", None)) is not None:
        holders = [cell for cell in closure or () if cell.cell_contents is wrapped]
        if len(holders) != 1 or (inner := _rebind(wrapped, names)) is None:
            return None
        closure = tuple(CellType(inner) if cell is holders[0] else cell for cell in closure or ())
        names = function.__globals__
    copy = FunctionType(function.__code__.replace(), names, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
