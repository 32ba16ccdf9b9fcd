"""Finds out whether a loss that we do not know reads the outputs of padded positions.

If it does, a gradient arrives there. So the first padded batch is computed whole, as stock would, and later ones are
watched in case the loss changes its ways.
"""

import torch

from ..tensors import compute_dtype


class PaddingReads:
    def __init__(self, cleared: bool, found: bool = False) -> None:
        self.cleared = cleared  # whether padding may be skipped
        self.found = found  # whether the loss has read padding
        self.confirmed = False  # whether any gradient has been seen
        self.tried = False  # whether there was padding to watch
        self._seen: torch.Tensor | None = None  # the gradient's size at skipped positions, and at kept ones

    def watch(self, output: torch.Tensor, skipped: torch.Tensor) -> torch.Tensor:
        self.tried = True
        if not (torch.is_grad_enabled() and output.requires_grad):
            return output
        if self.cleared:
            output = output.clone()  # a hook on a view is lost if the view is changed in place
        else:
            # A distance from the initial model starts with no gradient. A nudge of one rounding error gives it one.
            nudge = max(torch.finfo(compute_dtype(output)).eps, 1e-6)
            every_other = torch.arange(output.shape[-1], device=output.device) % 2
            output = output + output.detach() * (nudge * every_other * skipped[..., None]).to(output.dtype)

        def note(gradient: torch.Tensor | None) -> None:
            if gradient is None:  # DDP's search for unused weights visits the outputs that the loss left alone
                return
            # An overflow in fp16 says nothing.
            sizes = gradient.detach().nan_to_num(0.0, 0.0, 0.0).abs().sum(-1, dtype=torch.float32)
            seen = torch.stack([(sizes * skipped).sum(), (sizes * ~skipped).sum()])
            self._seen = seen if self._seen is None else seen + self._seen

        output.register_hook(note)
        return output

    def check(self, wait: bool) -> None:
        """Without `wait`, the device is left alone."""
        if self._seen is not None and (wait or self._seen.is_cpu):
            (at_skipped, at_kept), self._seen = (size > 0 for size in self._seen.tolist()), None
            self.found |= at_skipped
            self.confirmed |= at_kept or at_skipped
            self.cleared = not self.found and (self.cleared or at_kept)
