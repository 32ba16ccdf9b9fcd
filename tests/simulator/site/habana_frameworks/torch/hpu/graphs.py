"""HPU graphs. These record which calls a card would capture or replay, and run the module either way."""

import functools
import inspect

import torch
from hpusim.events import vendor_call
from torch.utils._pytree import tree_flatten

__all__ = ["ModuleCacher", "wrap_in_hpu_graph"]


def _describe(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype
    return value if isinstance(value, int | float | str | None) else type(value)


def _cache_forward(module, details, training_only):
    forward, captured, limit = module.forward, set(), details["max_graphs"]

    @functools.wraps(forward)
    def cached_forward(*args, **kwargs):
        if module.training or not training_only:
            leaves, structure = tree_flatten((args, kwargs))
            key = (str(structure), *map(_describe, leaves))
            if key in captured:
                vendor_call("hpu_graph.replay", **details)
            elif limit is None or len(captured) < limit:
                captured.add(key)
                vendor_call("hpu_graph.capture", **details)
        return forward(*args, **kwargs)

    module.forward = cached_forward
    return captured


def wrap_in_hpu_graph(module, asynchronous=False, disable_tensor_cache=False, dry_run=False, max_graphs=None):
    details = {"api": "wrap_in_hpu_graph", "asynchronous": asynchronous, "max_graphs": max_graphs}
    details |= {"disable_tensor_cache": disable_tensor_cache, "dry_run": dry_run}
    module.clear_cache = _cache_forward(module, details, training_only=False).clear
    module.clear_inputs = lambda: None  # no inputs are kept
    module.forward = torch.no_grad()(module.forward)  # a replay builds no autograd graph
    return module


class ModuleCacher:
    def __init__(self, max_graphs=10):
        self.max_graphs = max_graphs

    def __call__(
        self,
        model,
        use_lfu=False,
        inplace=True,
        allow_unused_input=False,
        asynchronous=False,
        have_grad_accumulation=False,
        log_frequency=100,
        verbose=False,
        disable_tensor_cache=False,
        dry_run=False,
    ):
        details = {name: value for name, value in locals().items() if name not in ("self", "model")}
        if not inplace:
            raise NotImplementedError("The simulated ModuleCacher works in place only.")
        for parameter in inspect.signature(model.forward).parameters.values():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
                raise TypeError(f"ModuleCacher does not support the {parameter.kind.description} parameter {parameter}")
        _cache_forward(model, {"api": "ModuleCacher", "max_graphs": self.max_graphs, **details}, training_only=True)
        return model
