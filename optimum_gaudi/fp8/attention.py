"""Attention in FP8, on Intel's Transformer Engine."""

from typing import Any

import torch
from torch import nn

from .transformer_engine import TransformerEngine, follower_of, read_state, write_state

Tensors = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None]  # query, key, value and mask


class Fp8Attention:
    """One attention layer on the engine's FusedAttention. Its first micro-batch runs on FusedSDPA and measures."""

    def __init__(self, engine: TransformerEngine, fused: Any, recompute: bool) -> None:
        self.engine, self.fused, self.recompute = engine, fused, recompute
        self.active = self.measured = False
        self._module: Any = None
        self._follower: Any = None
        self._options = (1.0, 0.0)
        self._waiting: object = None  # a state of the first release, which did not store the options
        self._sample: tuple[Tensors, torch.Tensor, bool, str] | None = None

    @torch.compiler.disable
    def __call__(self, tensors: Tensors, dropout: float, causal: bool, scale: float, softmax: str) -> torch.Tensor:
        if self.active and self._module is None:  # only a call tells the scale and the dropout
            self._build(scale, dropout)
        if self.active and self.measured:
            module = self._follower if self.engine.following else self._module
            return module(*tensors, is_causal=causal, softmax_mode=softmax)
        output = self.fused.apply(*tensors, dropout, causal, scale, softmax, self.recompute)
        if self.active and output.requires_grad:
            # The first example only, which bounds what is held until the micro-batch ends.
            first = [None if tensor is None else tensor[:1].detach().clone() for tensor in tensors]
            output.register_hook(lambda grad: setattr(self, "_sample", (first, grad[:1].clone(), causal, softmax)))
        return output

    def _build(self, scale: float, dropout: float) -> None:
        self._options = scale, dropout
        self._module = self._new_module(scale, dropout)

    def _new_module(self, scale: float, dropout: float) -> nn.Module:
        return self.engine.te.FusedAttention(scale=scale, attention_dropout=dropout, enable_recompute=self.recompute)

    def ready_to_follow(self) -> None:
        self._follower = follower_of(self._module, self._follower or self._new_module(self._options[0], 0.0))

    def finish_measuring(self) -> None:
        sample, self._sample = self._sample, None
        if self._waiting is not None and self._module is not None:
            self.load_state({"options": self._options, "engine": self._waiting})
            return
        if sample is None or not bool(sample[1].any()):
            return
        (*inputs, mask), gradient, causal, softmax = sample
        inputs = [tensor.requires_grad_() for tensor in inputs]
        for _ in range(3):  # the inner tensors are measured rightly only once those before them have scales
            self.engine.measure(lambda: self._module(*inputs, mask, is_causal=causal, softmax_mode=softmax), gradient)
        self.measured = True

    def state(self) -> object:
        return {"options": self._options, "engine": read_state(self._module)}

    def load_state(self, state: object) -> None:
        """Never inside `fp8_autocast`: the state has the engine's count of nested contexts too."""
        self.measured, self._waiting = (True, None) if isinstance(state, dict) else (False, state)
        if isinstance(state, dict):
            self._build(*state["options"])
            write_state(self._module, state["engine"])
