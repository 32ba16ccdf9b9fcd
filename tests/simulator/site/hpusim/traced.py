"""Records a vendor call from code that torch.compile may trace: once per run, not once per trace."""

import ast

import torch

from .events import vendor_call

torch.library.define("hpusim::note", "(Tensor tensor, str op, str details) -> Tensor")


@torch.library.impl("hpusim::note", "CompositeExplicitAutograd")
def _note(tensor, op, details):
    vendor_call(op, **ast.literal_eval(details))
    return tensor.clone()


torch.library.register_fake("hpusim::note", lambda tensor, op, details: torch.empty_like(tensor))
torch.library.register_autograd("hpusim::note", lambda ctx, gradient: (gradient, None, None))


def noted(tensor, op, **details):
    """Use the result in place of `tensor`, or the compiler drops the record as dead code."""
    if torch.compiler.is_compiling():
        return torch.ops.hpusim.note(tensor, op, repr(details))
    vendor_call(op, **details)
    return tensor
