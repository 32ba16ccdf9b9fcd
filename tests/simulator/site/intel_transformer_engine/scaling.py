"""Delayed scaling: when a module measures its tensors, and when the measurements become scales."""

import collections
import itertools
import weakref

import torch
import torch.distributed as dist
from hpusim.events import vendor_call

from .fp8 import settings
from .recipe import Format

E4M3_TARGET = 240.0  # also on Gaudi3, whose casts reach 448
E5M2_MAX = 57344.0

# The small ops of the 1.18 engine. An update of one set of scales is in fp8.py, and a write of one amax is in
# cpp_extensions/_utils.py: a copy, or with a history a select, a copy and an indexed write.
UPDATE_OPS, WRITE_OPS, WRITE_OPS_WITH_HISTORY = 12, 1, 3

by_handle = weakref.WeakValueDictionary()
_handles = itertools.count()


class Scales:
    """One scale and one ring of amax values for each of several tensors."""

    def __init__(self, maxima, history_length):
        self.limits = list(maxima)
        self.maxima = torch.tensor(maxima, dtype=torch.float32, device="hpu")
        self.scale = torch.ones_like(self.maxima)
        self.history = self.maxima.new_zeros(history_length, len(maxima))
        self.slot = 0
        self.measured = False  # by the previous call

    def measure(self, tensors):
        """A tensor that is None is not cast in this call, so nothing is known of it."""
        zero = self.maxima.new_zeros(())
        self.history[self.slot] = torch.stack([zero if t is None else t.detach().abs().max().float() for t in tensors])
        writes = sum(tensor is not None for tensor in tensors)
        vendor_call("te.bookkeeping", ops=writes * (WRITE_OPS if len(self.history) == 1 else WRITE_OPS_WITH_HISTORY))
        self.measured = True

    def absorb_measurement(self, recipe, group, update):
        if not self.measured:
            return
        if recipe.reduce_amax and dist.is_initialized():
            dist.all_reduce(self.history[self.slot], dist.ReduceOp.MAX, group)
        if update:
            vendor_call("te.bookkeeping", ops=UPDATE_OPS * len(set(self.limits)))  # one set for each format
            amax = self.history.amax(0) if recipe.amax_compute_algo == "max" else self.history[0]
            exponent = torch.floor(torch.log2(self.maxima / amax)) - recipe.margin
            self.scale = torch.where(amax > 0, torch.exp2(exponent), self.scale)  # an infinite amax gives 0
        self.slot, self.measured = (self.slot + 1) % len(self.history), False

    def export(self):
        values = {name: value for name, value in vars(self).items() if name != "limits"}
        return {name: value.tolist() if torch.is_tensor(value) else value for name, value in values.items()}

    @classmethod
    def restore(cls, saved):
        scales = cls(saved["maxima"], len(saved["history"]))
        for name, value in saved.items():
            setattr(scales, name, scales.maxima.new_tensor(value) if isinstance(value, list) else value)
        return scales


class ModuleState:
    """Compiled code reaches this through `handle`, a tensor, so that blocks of one type share a graph."""

    def __init__(self):
        self.forward = self.backward = self.recipe = self.group = None
        self.calls = 0
        self.forced = False  # the previous call's measurement was manual
        self.seen_first_pass = False
        self.first_passes = collections.deque()
        self.kept_weight = None  # its casts for forward and backward, between micro-batches
        self._register()

    def _register(self):
        number = next(_handles)
        by_handle[number] = self
        self.handle = torch.tensor(number, device="cpu")

    def __setstate__(self, values):
        vars(self).update(values)
        self._register()  # a copy must not answer to the original's handle

    def is_recompute(self, grad_enabled):
        """Non-reentrant checkpointing has gradients on in both passes, so both count as new calls."""
        return settings.checkpointing and grad_enabled and self.seen_first_pass

    def begin_forward(self, tensors, training, grad_enabled):
        """The scales (each tensor's forward cast, then each one's E5M2 copy), and what backward must do."""
        if self.is_recompute(grad_enabled):
            return self.first_passes.popleft()
        recipe = self.recipe = settings.recipe
        self.group = settings.group
        if self.forward is None or len(self.forward.history) != recipe.amax_history_len:
            target = E4M3_TARGET if recipe.fp8_format is Format.HYBRID else E5M2_MAX
            self.forward = Scales([target] * len(tensors) + [E5M2_MAX] * len(tensors), recipe.amax_history_len)
            self.backward = Scales([E5M2_MAX], recipe.amax_history_len)

        self.calls += 1
        position, manual = self.calls % recipe.interval, settings.manual_measurement
        update = self.forward.measured if self.forced else position == 0
        self.forward.absorb_measurement(recipe, self.group, update)
        due = position >= recipe.interval - recipe.amax_history_len if manual is None else manual
        measure, self.forced = training and due, training and manual is not None
        if measure:
            self.forward.measure(tensors * 2)

        outcome = self.forward.scale, measure, update
        if settings.checkpointing and not grad_enabled:
            self.seen_first_pass = True
            if training:
                self.first_passes.append(outcome)
        return outcome

    def begin_backward(self, gradient, measure, update):
        self.backward.absorb_measurement(self.recipe, self.group, update)
        if measure:
            self.backward.measure([gradient])
        return self.backward.scale
