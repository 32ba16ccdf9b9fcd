"""Corrects stock's own `compute_loss` for several ranks, below any other class that may call it.

Stock multiplies the loss by the number of replicas, which is wrong if the loss ignores `num_items_in_batch`, as
classifiers and auxiliary losses do. And the mean of the ranks' means over labels is not the mean over all labels.
"""

from contextlib import ExitStack
from typing import Any, cast

import torch
from torch import nn
from transformers import Trainer

from ..batching.known import foreign_origin
from .constructor import classes_below
from .labels import is_stock_loss, passing_on
from .shares import Count, Share


def slot_above_trainer(kind: type) -> None:
    """Put the correction directly above `Trainer` in the class's method order. No order of plain bases does that."""
    order = kind.__mro__
    if Trainer not in order or order[order.index(Trainer) - 1].__module__ == __name__:
        return

    class StockLoss(Trainer):  # a class of its own each time, since a base may hold one that is now too high
        def compute_loss(
            self,
            model: nn.Module,
            inputs: dict[str, Any],
            return_outputs: bool = False,
            num_items_in_batch: Count = None,
        ) -> torch.Tensor | tuple[torch.Tensor, Any]:
            """As stock's, and right on several ranks also for a loss that ignores `num_items_in_batch`."""
            count, replicas = num_items_in_batch, self.accelerator.num_processes // self.get_tp_size()
            if (
                replicas == 1
                or classes_below(self, StockLoss)[0] is not Trainer
                or foreign_origin(Trainer.compute_loss)
            ):
                return super().compute_loss(model, inputs, return_outputs=return_outputs, num_items_in_batch=count)
            share: Share = vars(self)["_gaudi"].share
            takes_count = count is not None and (self.model_accepts_loss_kwargs or self.compute_loss_func)
            factor = replicas if takes_count and self.args.average_tokens_across_devices else 1
            known = self.compute_loss_func is None and is_stock_loss(self)
            if count is not None:
                count = cast(torch.Tensor, count) * (share.label_weight if known else 1) / factor
            with ExitStack() as stack:
                passed_on = [] if known else stack.enter_context(passing_on(cast(nn.Module, self.model)))
                own, outputs = super().compute_loss(model, inputs, return_outputs=True, num_items_in_batch=count)
            by_labels = known or (self.compute_loss_func is None and any(passed_on))
            loss = share.by_labels(own / factor) if by_labels else own / factor
            if isinstance(outputs, dict) and outputs.get("loss") is own:
                outputs["loss"] = loss
            return (loss, outputs) if return_outputs else loss

    bases = list(kind.__bases__)
    last = max(index for index, base in enumerate(bases) if issubclass(base, Trainer))
    bases.insert(last if bases[last] is Trainer else last + 1, StockLoss)
    kind.__bases__ = tuple(bases)
