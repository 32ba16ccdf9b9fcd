"""The experts of a mixture in FP8.

An engine multiplies by one matrix at a time, so each expert needs a number of rows that the host knows. A number that
is fixed beforehand would drop tokens. So each layer reads its experts' token counts, and rounds each up to a power of
two, which leaves the device a few shapes.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from ..experts import Stack, stacks
from ..internals.pretrained import activate, post_expert_norm
from ..internals.zero import whole_shape
from .engine import Engine
from .product import Product

_FEWEST_ROWS = 32
Projection = Callable[[torch.Tensor], torch.Tensor]


class Fp8Experts:
    def __init__(self, module: nn.Module, engine: Engine) -> None:
        self.module = module
        self.up, self.down = (self._products(stack, engine) for stack in stacks(module))

    def _products(self, stack: Stack, engine: Engine) -> list[Product]:
        experts, *features = whole_shape(stack.weight)
        in_features, out_features = features if self.module.is_transposed else features[::-1]
        return [Product(engine, in_features, out_features, stack.bias is not None) for _ in range(experts)]

    def named_products(self, name: str) -> dict[str, Product]:
        sides = {"up": self.up, "down": self.down}
        return {f"{name}.{side}.{n}": product for side in sides for n, product in enumerate(sides[side])}

    def __call__(self, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor | None:
        return self._mix(hidden, chosen, weights) if self.up[0].active and len(hidden) else None

    @torch.compiler.disable
    def _mix(self, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        up, down = map(self._projections, (self.up, self.down), stacks(self.module))
        return mix(self.module, up, down, hidden, chosen, weights)

    def _projections(self, products: list[Product], stack: Stack) -> list[Projection]:
        """At once, since taking one expert at a time would make a whole stack of gradients for each."""
        weights = (stack.weight.mT if self.module.is_transposed else stack.weight).unbind()
        biases = [None] * len(weights) if stack.bias is None else stack.bias.unbind()
        return [partial(_project, *expert) for expert in zip(products, weights, biases, strict=True)]


def _project(product: Product, weight: torch.Tensor, bias: torch.Tensor | None, rows: torch.Tensor) -> torch.Tensor:
    return product.multiply(rows, weight, bias, partial(nn.functional.linear, weight=weight, bias=bias))


def mix(
    module: nn.Module,
    up: list[Projection],
    down: list[Projection],
    hidden: torch.Tensor,
    chosen: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    """What the experts of `module` compute, with these two projections for each."""
    norm = post_expert_norm(module)
    matches = chosen == torch.arange(len(up), device=chosen.device)[:, None, None]
    shares = torch.where(matches, weights, 0).sum(-1).unbind()  # for each expert, of each token
    routed = matches.any(-1)
    # An expert's own tokens come first. Those after them fill its rows up, with a share of 0.
    order = routed.int().argsort(dim=1, descending=True, stable=True)
    total = torch.zeros_like(hidden, dtype=torch.float32)
    for expert, count in enumerate(routed.sum(1).tolist()):
        if not count:
            continue
        tokens = order[expert, : max(1 << (count - 1).bit_length(), _FEWEST_ROWS)]
        rows = down[expert](activate(module, up[expert](hidden.index_select(0, tokens))))
        if norm is not None:
            rows = norm(rows, torch.full_like(tokens, expert))
        total.index_add_(0, tokens, (rows * shares[expert].index_select(0, tokens)[:, None]).float())
    return total.to(hidden.dtype)
