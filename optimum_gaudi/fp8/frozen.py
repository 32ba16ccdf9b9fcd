"""Chooses a model's frozen matrices, and stores them in FP8."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from .. import ranks
from ..experts import set_runner, stack_names
from ..forwards import redirect_forward, replace_forward
from ..internals.modules import own_parameters
from ..loading.host_memory import releasing_freed_memory, untouched_zeros
from ..overrides import entry
from ..structure import (
    base_layer,
    copied_modules,
    find_blocks,
    module_names,
    parameter_adapters,
)
from .selection import select_layers
from .stored import (
    BYTES,
    as_before,
    byte_shape,
    quantize,
    record_of,
    store,
    stored_modules,
)
from .stored_products import StoredExperts, StoredLinear, StoredProducts, run_stored_experts
from .stored_state import Hold, translate_state_dicts

OPTION = "fp8_frozen_weights"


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
        taken = copied | set(map(base_layer, parameter_adapters(model)))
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
            translate_state_dicts(self.model)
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
        if weight.is_meta or ranks.rank() > 0:
            shape, scale = byte_shape(weight.shape), torch.ones(*weight.shape[:-2], 1, 1, dtype=weight.dtype)
            if weight.is_meta:
                return weight.new_empty(shape, dtype=torch.uint8), scale
            return untouched_zeros(shape, torch.uint8), scale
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
