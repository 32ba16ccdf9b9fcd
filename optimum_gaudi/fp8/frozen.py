"""Stores a model's frozen matrices in FP8, and translates its state dict from and to the one of the plain model."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from .. import ranks
from ..experts import set_runner, stack_names
from ..forwards import redirect_forward, replace_forward
from ..internals import own_parameters
from ..loading.host_memory import releasing_freed_memory, untouched_zeros
from ..overrides import entry
from ..structure import base_layer, copied_modules, find_blocks, has_adapters, module_names, outermost_pretrained
from .selection import select_layers
from .stored import (
    BYTES,
    SCALE,
    as_before,
    as_codes,
    byte_shape,
    is_whole,
    quantize,
    record_of,
    store,
    stored_modules,
    widen,
)
from .stored_products import StoredExperts, StoredLinear, StoredProducts, run_stored_experts

OPTION = "fp8_frozen_weights"
Hold = Callable[[torch.Tensor], torch.Tensor]  # puts a tensor from the host where it is to be kept


class FrozenWeights:
    """Of the layers and experts that could run in FP8, those whose weights are not trained."""

    def __init__(self, model: nn.Module, excluded: tuple[str, ...], products: StoredProducts) -> None:
        self.model, self.products, selection = model, products, select_layers(model, excluded, OPTION)
        uses = Counter(weight for module in model.modules() for weight in module.parameters(recurse=False))

        def is_free(module: nn.Module, *names: str) -> bool:
            return not any(weight.requires_grad or uses[weight] > 1 for weight in map(module.get_parameter, names))

        stacks = {module: [weight for weight, _ in stack_names(module)] for module in selection.experts.values()}
        copied = copied_modules(model)
        # PEFT takes the Parameter of a layer under `target_parameters`, which only experts lend it.
        taken = copied | {base_layer(module) for module in model.modules() if "parameter_name" in vars(module)}
        self.linears = [m for m in selection.layers.values() if m not in taken and is_free(m, "weight")]
        self.experts = [m for m, names in stacks.items() if m not in copied and is_free(m, *names)]
        self.names = {module: stacks.get(module, ["weight"]) for module in (*self.linears, *self.experts)}
        if not self.names:
            raise ValueError(
                f"{OPTION}=True found no frozen matrix in the blocks of this {type(model).__name__}. Add adapters such "
                "as LoRA, or freeze layers with requires_grad_(False), before the trainer's first use. To train all "
                f"weights in FP8, use fp8=True without {OPTION}."
            )
        weights = [module.get_parameter(name) for module, names in self.names.items() for name in names]
        self.values, self.bytes_before = sum(w.numel() for w in weights), sum(w.nbytes for w in weights)

    def describe(self) -> str:
        matrices = f"{len(self.linears)} layers" + (f" and {len(self.experts)} sets of experts" if self.experts else "")
        sizes = f"{self.values / 2**20:,.1f} MiB instead of {self.bytes_before / 2**20:,.1f}"
        use = "multiplied in FP8" if self.products.gemm else "widened for each product"
        return f"{matrices} stored in FP8 ({sizes}), and {use}"

    @property
    def rounding(self) -> dict[str, float]:
        """Runs that agree in this have the same base."""
        return {"limit": self.products.limit, "values": self.values}

    def require_frozen(self) -> None:
        """Bytes that FSDP carries as floats accept `requires_grad`, and would never be trained."""
        for module, names in self.names.items():
            if record_of(module) and any(getattr(module, name + BYTES).requires_grad for name in names):
                raise ValueError(
                    f"'{module_names(self.model)[module]}' was unfrozen after {OPTION}=True had stored it as bytes, "
                    "which cannot be trained. Name the layers to unfreeze in fp8_config's exclude_modules."
                )

    @releasing_freed_memory()
    def store(self, hold: Hold) -> None:
        """Tensor by tensor. Only rank 0 reads the weights, so the layout must send its values to the others."""
        if not stored_modules(self.model):
            for part in {self.model, *outermost_pretrained(self.model)}:
                if has_adapters(part) or not has_adapters(self.model):  # a base under a learned prompt is never saved
                    part.register_state_dict_post_hook(_widen_unless_adapted)
                part.register_load_state_dict_pre_hook(_quantize_for_loading)
        for module, names in self.names.items():
            if not record_of(module):
                weights = {name: self._quantized(module.get_parameter(name), hold) for name in names}
                store(module, weights, self.products.limit)
        for linear in self.linears:
            replace_forward(StoredLinear(linear, self.products))
        holders = {base_layer(module): module for module in reversed([*self.model.modules()])}  # the outermost
        for experts in self.experts:
            redirect_forward(holders[experts], run_stored_experts)
            if self.products.gemm and holders[experts] is experts:
                set_runner(experts, "fp8", StoredExperts(experts, self.products))

    def _quantized(self, weight: torch.Tensor, hold: Hold) -> tuple[torch.Tensor, torch.Tensor]:
        if ranks.rank() > 0:
            scale = torch.ones(*weight.shape[:-2], 1, 1, dtype=weight.dtype)
            return untouched_zeros(byte_shape(weight.shape), torch.uint8), scale
        stored, scale = quantize(weight, self.products.limit)
        return hold(stored), scale


@contextmanager
def showing_plain_structure(model: nn.Module) -> Iterator[None]:
    """For code that looks at the layers of a model in which an earlier trainer may have stored weights."""
    with ExitStack() as stack:
        for module in stored_modules(model):
            stack.enter_context(as_before(module, meta=True))
        yield


@contextmanager
def hiding_frozen_matrices(model: nn.Module) -> Iterator[None]:
    """From `model.to`, since the device may have no room for them until they are stored."""
    with ExitStack() as stack:
        for module in {module for block in find_blocks(model) or [model] for module in block.modules()}:
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight.ndim > 1 and not weight.requires_grad:
                    stack.enter_context(entry(own_parameters(module), name, None))
        yield


def _stored_keys(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Each stored weight's key in the plain model's state dict, with its module and its name there."""
    names = module_names(model)
    for module, record in stored_modules(model).items():
        yield from ((f"{names[module]}.{name}", module, name) for name in record.shapes)


def widen_state(model: nn.Module, state: dict[str, torch.Tensor], hold: Hold, prefix: str = "") -> None:
    """Put the weights that they stand for in place of whole tensors of bytes."""
    for key, module, name in _stored_keys(model):
        if (stored := state.pop(prefix + key + BYTES, None)) is not None:
            codes = as_codes(stored.cpu(), stored_modules(module)[module].shapes[name])
            state[prefix + key] = hold(widen(codes, module.get_buffer(name + SCALE).cpu()))


def _widen_unless_adapted(model: nn.Module, state: dict[str, torch.Tensor], prefix: str, metadata: object) -> None:
    """PEFT asks for the whole state dict to save its adapter, and the widened base might not fit in memory."""
    if not has_adapters(model) and all(map(is_whole, stored_modules(model))):
        widen_state(model, state, lambda weight: weight, prefix)


def _quantize_for_loading(model: nn.Module, state: dict[str, torch.Tensor], prefix: str, *_: object) -> None:
    """`load_state_dict` takes the plain model's weights, and rounds them."""
    for key, module, name in _stored_keys(model):
        if prefix + key in state and is_whole(module):
            stored, scale = quantize(state.pop(prefix + key), stored_modules(module)[module].limit)
            state[prefix + key + BYTES] = stored
            module.get_buffer(name + SCALE).copy_(scale)


def quantized_state(model: nn.Module, state: Mapping[str, torch.Tensor], hold: Hold) -> dict[str, torch.Tensor]:
    """The bytes and scales, as the model carries them, for those of its stored weights that `state` has."""
    found = {}
    for key, module, name in _stored_keys(model):
        if key in state:
            stored, found[key + SCALE] = quantize(state[key], stored_modules(module)[module].limit)
            found[key + BYTES] = hold(stored).view(-1).view(getattr(module, name + BYTES).dtype).view(-1, 1)
    return found
