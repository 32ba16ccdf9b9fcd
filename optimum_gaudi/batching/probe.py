"""Runs a model on small inputs and leaves no trace of it. Every rank makes the same runs and reaches one verdict."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from accelerate.utils import send_to_device
from torch import nn

from .. import ranks
from ..forwards import temporary_forward
from ..internals import submodules
from ..layouts.base import Layout
from ..settings import BatchSettings
from .buckets import Batch
from .packing import with_mask

Outputs = dict[str, torch.Tensor]


class UnprovenError(Exception):
    """Why a shortcut is not known to give the plain result."""


def require(holds: bool, reason: str) -> None:
    if not all(ranks.all_gather_json("a probe's verdict", bool(holds))):
        raise UnprovenError(reason)


def identical(first: torch.Tensor, second: torch.Tensor) -> bool:
    """For two runs of one shape, in which rounding is the same at any precision."""
    return _near(first, second, 1e-5)


def _near(first: torch.Tensor, second: torch.Tensor, tolerance: float) -> bool:
    return first.shape == second.shape and bool((first - second).norm() <= tolerance * first.norm())


@contextmanager
def _layers_put_back(model: nn.Module, failures: list[str]) -> Iterator[None]:
    """A model may swap its sparse attention for good when it meets a short batch. Undo that, and note it."""
    saved = [
        (
            module,
            dict(submodules(module)),
            {key: value for key, value in vars(module).items() if isinstance(value, str)},
        )
        for module in model.modules()
    ]
    yield
    if any(submodules(module) != children for module, children, _ in saved):
        failures.append("the model replaces its layers for short batches")
        for module, children, settings in saved:
            submodules(module).clear()
            submodules(module).update(children)
            vars(module).update(settings)


class Probe:
    def __init__(
        self, model: nn.Module, root: nn.Module, layout: Layout, settings: BatchSettings, mask_dtype: torch.dtype | None
    ) -> None:
        self.model, self.root, self.layout, self.device = model, root, layout, layout.device
        self.settings, self.mask_dtype = settings, mask_dtype
        narrow = any(weight.is_floating_point() and weight.element_size() < 4 for weight in model.parameters())
        self.exact = not narrow and settings.mixed_precision == "no"
        self.torch_device = layout.device.torch_device
        self._forward = model.forward  # from before a device records it as a graph
        self.random_state_after: list[torch.Tensor] = []

    def same(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        """For runs of different shapes, which round differently."""
        return _near(first, second, (1e-4 if first.ndim else 1e-5) if self.exact else 5e-2)

    @contextmanager
    def running(self) -> Iterator[None]:
        modes = {module: module.training for module in self.model.modules()}
        with (
            self.layout.probing(self.model) as self.torch_device,
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
        ):
            yield
        for module, mode in modes.items():
            module.training = mode
        self.layout.reshard(self.model)

    def run(self, batch: Batch, refusal: str = "") -> Outputs:
        """The model's tensor outputs, on the host. `refusal` says what it means if the model raises."""
        before = self.device.random_state()
        buffers = {buffer: buffer.clone() for buffer in self.model.buffers()} if self.model.training else {}
        inputs = with_mask(send_to_device(batch, self.torch_device), self.mask_dtype)
        failure: list[str] = []

        def guarded(*positional: object, **keywords: object) -> object:
            try:  # inside the sharding engine's hooks, which must run to their end
                return self._forward(*positional, **keywords)
            except Exception as error:
                raised = f"the model raised {type(error).__name__}: {str(error).partition(chr(10))[0][:80]}"
                failure.append(f"{refusal} ({raised})" if refusal else raised)
                return {}

        with temporary_forward(self.model, guarded), _layers_put_back(self.model, failure):
            outputs = self.root(**inputs)
        self.random_state_after = self.device.random_state()
        self.device.set_random_state(before)
        for buffer, value in buffers.items():
            if buffer.shape == value.shape and not buffer.is_inference():
                buffer.copy_(value)
        failures = [found for theirs in ranks.all_gather_json("a probe's forward pass", failure) for found in theirs]
        if failures or not isinstance(outputs, Mapping):
            raise UnprovenError(failures[0] if failures else "the model returns no named outputs")
        return dict(_flatten(dict(outputs)))


def _flatten(value: object, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name.removeprefix("."), value.float().cpu()
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten(item, f"{name}.{key}")
