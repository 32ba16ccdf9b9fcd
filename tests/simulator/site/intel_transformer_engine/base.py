"""What the FP8 modules share. State changes inside opaque operators, so torch.compile neither breaks nor guards."""

import ast
import os
import pickle

import torch
from habana_frameworks.torch import hpu
from hpusim.events import vendor_call

from .fp8 import settings
from .recipe import Format
from .scaling import E5M2_MAX, ModuleState, Scales, by_handle

torch.library.define(
    "hpusim::te_forward",
    "(Tensor handle, Tensor[] tensors, bool training, bool grad_enabled, str op, str details)"
    " -> (Tensor, Tensor, Tensor)",
)
torch.library.define("hpusim::te_backward", "(Tensor ticket, Tensor gradient, str op) -> Tensor")
torch.library.define(
    "hpusim::te_weight", "(Tensor ticket, Tensor weight, Tensor scales, Tensor limit, bool? first) -> (Tensor, Tensor)"
)


@torch.library.impl("hpusim::te_forward", "CompositeExplicitAutograd")
def _begin_forward(handle, tensors, training, grad_enabled, op, details):
    state = by_handle[int(handle)]
    recompute = state.is_recompute(grad_enabled)
    details = ast.literal_eval(details)
    cast = [tensors[0], None] if details.get("is_first_microbatch") is False else list(tensors)
    scales, measure, update = state.begin_forward(cast, training, grad_enabled)
    vendor_call(op, **details, recompute=recompute, measured=measure and not recompute, call=state.calls)
    e4m3_limit = 448.0 if hpu.get_device_name() == "GAUDI3" else 240.0
    limit = scales.new_full((), e4m3_limit if state.recipe.fp8_format is Format.HYBRID else E5M2_MAX)
    return scales.clone(), limit, torch.tensor([int(handle), measure, update], device="cpu")


@torch.library.register_fake("hpusim::te_forward")
def _forward_shapes(handle, tensors, training, grad_enabled, op, details):
    scales = tensors[0].new_empty(2 * len(tensors), dtype=torch.float32)
    return scales, scales.new_empty(()), handle.new_empty(3)


@torch.library.impl("hpusim::te_backward", "CompositeExplicitAutograd")
def _begin_backward(ticket, gradient, op):
    handle, measure, update = ticket.tolist()
    vendor_call(op, measured=bool(measure))
    return by_handle[handle].begin_backward(gradient, measure, update)[0].clone()


@torch.library.register_fake("hpusim::te_backward")
def _backward_shape(ticket, gradient, op):
    return gradient.new_empty((), dtype=torch.float32)


@torch.library.impl("hpusim::te_weight", "CompositeExplicitAutograd")
def _cast_weight(ticket, weight, scales, limit, first):
    """As module/linear.py: with `first` false the kept casts are used, even if the weight or its scale has changed."""
    state = by_handle[int(ticket[0])]
    if first is False:
        return tuple(cast.detach() for cast in state.kept_weight)
    vendor_call("te.cast_weight")
    casts = to_fp8(weight, scales[1], forward_dtype(), limit), to_fp8(weight, scales[3])
    if first:
        state.kept_weight = [cast.detach() for cast in casts]
    return casts


@torch.library.register_fake("hpusim::te_weight")
def _weight_shapes(ticket, weight, scales, limit, first):
    return tuple(torch.empty_like(weight, dtype=dtype) for dtype in (forward_dtype(), torch.float8_e5m2))


def forward_dtype():
    return torch.float8_e4m3fn if settings.recipe.fp8_format is Format.HYBRID else torch.float8_e5m2


def to_fp8(tensor, scale, dtype=torch.float8_e5m2, limit=E5M2_MAX):
    return (tensor.float() * scale).clamp(-limit, limit).to(dtype)


def from_fp8(tensor, scale):
    return tensor.float() / scale


def rounded(tensor, scale, dtype=torch.float8_e5m2, limit=E5M2_MAX):
    return from_fp8(to_fp8(tensor, scale, dtype, limit), scale)


def rounded_gradient(gradient, ticket, op):
    return rounded(gradient, torch.ops.hpusim.te_backward(ticket, gradient.detach(), op))


class TransformerEngineBaseModule(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fp8_state = ModuleState()
        # Both of Intel's compiled FP8 set-ups set this (optimum-habana's README; Megatron-LM's arguments.py).
        self.custom_op = os.environ.get("PT_TE_CUSTOM_OP") == "1"

    def begin_forward(self, tensors, op, **details):
        """The scales, the value at which forward casts saturate, and a ticket for backward."""
        if not self.custom_op:
            torch._dynamo.graph_break()
        tensors = [tensor.detach() for tensor in tensors]
        return torch.ops.hpusim.te_forward(
            self.fp8_state.handle, tensors, self.training, torch.is_grad_enabled(), op, repr(details)
        )

    def get_extra_state(self):
        """Pickled, with the call counter (module/base.py)."""
        state, saved = self.fp8_state, None
        if state.forward is not None:
            saved = {"forward": state.forward.export(), "backward": state.backward.export(), "forced": state.forced}
            saved["calls"] = state.calls
        return torch.frombuffer(bytearray(pickle.dumps(saved)), dtype=torch.uint8)

    def set_extra_state(self, pickled):
        saved = None if pickled is None else pickle.loads(pickled.cpu().numpy().tobytes())
        if saved is not None:
            state = self.fp8_state
            state.forward, state.backward = Scales.restore(saved["forward"]), Scales.restore(saved["backward"])
            state.forced, state.calls = saved["forced"], saved.get("calls", 0)
            settings.depth = 0  # the state of the whole engine comes back too, as it was when it was saved (fp8.py)
