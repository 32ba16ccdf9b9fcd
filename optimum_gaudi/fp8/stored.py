"""How a module stores a frozen weight in FP8.

In place of the Parameter `weight` it has `weight_fp8`, a column of E4M3 bytes, and the buffer `weight_scale`, with a
power of two for each matrix. Reading `weight` gives their product, so code that knows nothing of this still works.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import NamedTuple, cast

import torch
from torch import nn

from ..internals.modules import own_parameters
from ..overrides import entry
from ..tensors import round_up

E4M3 = torch.float8_e4m3fn
BYTES, SCALE = "_fp8", "_scale"  # after the weight's name
_RECORD = "_stored_in_fp8"
_AT_ONCE = 1 << 22  # values in fp32, which bounds the memory that quantizing takes
_IN_PLACE = re.compile(r"[a-z]\w*_|__(setitem|iadd|isub|imul|idiv|itruediv|ipow)__")


class Record(NamedTuple):
    """What a module that stores weights knows of them."""

    kind: type[nn.Module]  # its class before
    shapes: dict[str, torch.Size]
    limit: float  # the largest E4M3 value that the card has


def record_of(module: nn.Module) -> Record | None:
    return vars(module).get(_RECORD)


def stored_modules(model: nn.Module) -> dict[nn.Module, Record]:
    return {module: record for module in model.modules() if (record := record_of(module))}


def scale_for(amax: torch.Tensor, limit: float) -> torch.Tensor:
    """The smallest power of two that brings `amax` within the limit. Dividing by it rounds nothing."""
    return torch.exp2(torch.log2(amax.float().clamp(min=1e-30) / limit).ceil())


def byte_shape(shape: torch.Size) -> torch.Size:
    """The bytes fill whole fp32 values, so that FSDP can carry them as the dtype to which it casts all weights."""
    return torch.Size((round_up(shape.numel(), 4), 1))


def quantize(weight: torch.Tensor, limit: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The bytes and scales, on the host. Quantizing what they stand for gives the same values again."""
    matrices = weight.detach().cpu().reshape(-1, weight.shape[-2:].numel())
    stored = torch.zeros(byte_shape(weight.shape), dtype=torch.uint8)
    codes = stored.view(-1)[: weight.numel()].view(E4M3).view(matrices.shape)
    scales = scale_for(torch.maximum(matrices.amax(1), -matrices.amin(1)), limit)
    scales = scales.clamp(min=torch.finfo(weight.dtype).tiny)
    for values, target, scale in zip(matrices, codes, scales, strict=True):
        for part, place in zip(values.split(_AT_ONCE), target.split(_AT_ONCE), strict=True):
            place.copy_(part.float() / scale)
    return stored, scales.to(weight.dtype).view(*weight.shape[:-2], 1, 1)


def as_codes(stored: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """A view of the bytes, whichever dtype carries them, as E4M3 values in the weight's shape."""
    return stored.view(-1).view(E4M3)[: shape.numel()].view(shape)


def widen(codes: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """By default to the weight's own dtype, which the scale has. It is exact in bf16 and fp32."""
    dtype = dtype or scale.dtype
    return codes.to(dtype).mul_(scale.to(dtype))


def operands(module: nn.Module, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and scales of one weight, from what the module holds at this moment."""
    return as_codes(getattr(module, name + BYTES), getattr(module, _RECORD).shapes[name]), getattr(module, name + SCALE)


def store(module: nn.Module, weights: dict[str, tuple[torch.Tensor, torch.Tensor]], limit: float) -> None:
    """Put bytes and scales in place of these Parameters."""
    shapes = {name: module.get_parameter(name).shape for name in weights}
    for name, (stored, scale) in weights.items():
        delattr(module, name)
        module.register_parameter(name + BYTES, nn.Parameter(stored, requires_grad=False))
        module.register_buffer(name + SCALE, scale, persistent=False)
    vars(module)[_RECORD] = Record(type(module), shapes, limit)
    module.__class__ = _storing(cast(type, type(module)), tuple(weights))


def carried_as(stored: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """No two E4M3 numbers side by side look like a NaN of bf16, nor four like one of fp32."""
    return stored.view(-1).view(dtype).view(-1, 1)


def carry_bytes_as(model: nn.Module, dtype: torch.dtype) -> None:
    for module, record in stored_modules(model).items():
        for stored in (module.get_parameter(name + BYTES) for name in record.shapes):
            stored.data = carried_as(stored.data, dtype)


def is_whole(module: nn.Module) -> bool:
    """Only a layout that shards has the bytes carried as another dtype."""
    return all(getattr(module, name + BYTES).dtype == torch.uint8 for name in getattr(module, _RECORD).shapes)


@contextmanager
def as_before(module: nn.Module, meta: bool = False) -> Iterator[None]:
    """Meanwhile the module has its own class and widened Parameters, or with `meta` ones without values."""
    record, storing = getattr(module, _RECORD), type(module)
    with ExitStack() as stack:
        for name, shape in record.shapes.items():
            dtype = getattr(module, name + SCALE).dtype
            value = torch.empty(shape, dtype=dtype, device="meta") if meta else widen(*operands(module, name))
            stack.enter_context(entry(own_parameters(module), name, nn.Parameter(value, requires_grad=False)))
            stack.enter_context(entry(own_parameters(module), name + BYTES, None))
        module.__class__ = record.kind
        stack.callback(setattr, module, "__class__", storing)
        yield


@cache
def _storing(kind: type, names: tuple[str, ...]) -> type[nn.Module]:
    """One subclass for all modules of a kind, so that compiled blocks still share their graph."""
    members: dict[str, object] = {name: property(partial(_read, name)) for name in names}
    members["__reduce_ex__"] = lambda module, protocol: (_blank, (kind, names), module.__getstate__())
    return type(kind.__name__, (kind,), members)


def _blank(kind: type, names: tuple[str, ...]) -> nn.Module:
    """For pickles and copies."""
    return object.__new__(_storing(kind, names))


class _Copy(NamedTuple):
    """A widened weight, and where it came from."""

    module: nn.Module
    name: str
    weight: torch.Tensor

    def watch(self, value: object) -> object:
        """Marks the tensors in `value` that share the copy's memory."""
        if type(value) is tuple:
            return tuple(map(self.watch, value))
        if type(value) is not torch.Tensor or value.layout != torch.strided:
            return value
        if value.untyped_storage() is self.weight.untyped_storage():
            value = value.as_subclass(_Widened)
            vars(value)["copy"] = self
        return value


class _Widened(torch.Tensor):
    """A copy, or a view of one, that hands changes on to its module, such as those of merging an adapter."""

    @classmethod
    def __torch_function__(cls, function, types, positional=(), keywords=None):  # type: ignore[no-untyped-def]
        keywords = keywords or {}
        target = keywords.get("out", positional[0] if positional else keywords.get("tensor"))  # the last from nn.init
        name = function.__self__.__name__ + "=" if function.__name__ == "__set__" else function.__name__
        if copy := getattr(target, "__dict__", {}).get("copy"):
            if name in ("requires_grad=", "requires_grad_"):
                if all((*positional[1:], *keywords.values())):  # it is frozen already
                    _restore(*copy).requires_grad_()
            elif name == "data=":
                _restore(*copy).data = positional[1].as_subclass(torch.Tensor)
            elif "out" in keywords or _IN_PLACE.fullmatch(name):
                _restore(*copy)
        result = torch.Tensor.__torch_function__(function, (), positional, keywords)
        return copy.watch(result) if copy else result


def _read(name: str, module: nn.Module) -> object:
    weight = widen(*operands(module, name))
    return weight if torch.compiler.is_compiling() else _Copy(module, name, weight).watch(weight)


def _restore(module: nn.Module, name: str, value: torch.Tensor) -> nn.Parameter:
    """The module goes back to plain Parameters, since rounding again would lose most of a small change."""
    if record := record_of(module):
        if not is_whole(module):
            raise RuntimeError(
                "A weight that fp8_frozen_weights=True stores cannot be changed under fsdp, since each rank holds a "
                "piece of its bytes. To merge an adapter, call trainer.save_model(folder) and use the original model."
            )
        weights = {each: value if each == name else widen(*operands(module, each)) for each in record.shapes}
        module.__class__ = vars(module).pop(_RECORD).kind
        for each, weight in weights.items():
            delattr(module, each + BYTES)
            delattr(module, each + SCALE)
            module.register_parameter(each, nn.Parameter(weight, requires_grad=False))
    return module.get_parameter(name)
