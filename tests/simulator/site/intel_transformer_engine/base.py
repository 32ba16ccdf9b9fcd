"""What the FP8 modules share. State changes inside opaque operators, so torch.compile neither breaks nor guards."""

import ast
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


@torch.library.impl("hpusim::te_forward", "CompositeExplicitAutograd")
def _begin_forward(handle, tensors, training, grad_enabled, op, details):
    state = by_handle[int(handle)]
    recompute = state.is_recompute(grad_enabled)
    scales, measure, update = state.begin_forward(list(tensors), training, grad_enabled)
    vendor_call(
        op, **ast.literal_eval(details), recompute=recompute, measured=measure and not recompute, call=state.calls
    )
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

    def begin_forward(self, tensors, op, **details):
        """The scales, the value at which forward casts saturate, and a ticket for backward."""
        tensors = [tensor.detach() for tensor in tensors]
        return torch.ops.hpusim.te_forward(
            self.fp8_state.handle, tensors, self.training, torch.is_grad_enabled(), op, repr(details)
        )

    def get_extra_state(self):
        """Pickled, and without the call counter."""
        state, saved = self.fp8_state, None
        if state.forward is not None:
            saved = {"forward": state.forward.export(), "backward": state.backward.export(), "forced": state.forced}
        return torch.frombuffer(bytearray(pickle.dumps(saved)), dtype=torch.uint8)

    def set_extra_state(self, pickled):
        saved = None if pickled is None else pickle.loads(pickled.cpu().numpy().tobytes())
        if saved is not None:
            state = self.fp8_state
            state.forward, state.backward = Scales.restore(saved["forward"]), Scales.restore(saved["backward"])
            state.forced = saved["forced"]
