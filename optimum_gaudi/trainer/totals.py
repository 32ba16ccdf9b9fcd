"""Stock sums operations and tokens over the ranks. These make the sums what one process would have counted."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext

import torch
from torch import nn

from .. import ranks
from ..internals.zero import whole_shape
from ..overrides import override
from .shares import Share


def counted_parameters(model: nn.Module) -> int | None:
    """What stock multiplies the tokens by. It must be asked before the model is sharded."""
    if not callable(count := getattr(model, "num_parameters", None)):
        return None
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    elsewhere = sum(whole_shape(weight).numel() - weight.numel() for weight in set(model.parameters()) - tables)
    return int(count(exclude_embeddings=True) + elsewhere)  # ZeRO-3 may have taken the weights while they loaded


class Totals:
    def __init__(self, model: nn.Module, parameters: int | None) -> None:
        self.model, self.parameters = model, parameters
        self.share = Share()  # of the latest batch
        self.pending: list[tuple[float, int]] = []  # each batch's operations and width, since the last `padding_flos`

    def _width(self, batch: object) -> int:
        """The size of a row, or 1 for a batch whose rows are joined and not padded."""
        if not isinstance(batch, Mapping) or ("position_ids" in batch and "attention_mask" not in batch):
            return 1
        rows = batch.get(getattr(self.model, "main_input_name", "input_ids"))
        return max(rows.shape[1:].numel(), 1) if torch.is_tensor(rows) else 1

    def flos(self, stock: Callable[[object], float], batch: object) -> float:
        with override(self.model, "num_parameters", lambda **_: self.parameters) if self.parameters else nullcontext():
            own = float(stock(batch)) * self.share.counts
        self.pending.append((own, self._width(batch)))
        return own

    def padding_flos(self) -> int:
        """One process pads to the longest row of all ranks, and stock counts padding."""
        own, self.pending = self.pending, []
        widths = ranks.all_gather_json("log", [width for _, width in own])
        return round(sum(flos * (max(ours) / width - 1) for (flos, width), *ours in zip(own, *widths, strict=False)))

    def tokens(self, count: torch.Tensor, batch: object, with_padding: bool) -> torch.Tensor:
        if with_padding:
            width = self._width(batch)
            count = count // width * max(ranks.all_gather_json("counting tokens", width))
        return count * self.share.counts
