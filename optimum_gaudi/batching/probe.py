"""Runs a model on small inputs and leaves no trace of it. Every rank makes the same runs and reaches one verdict."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from accelerate.utils import recursively_apply, send_to_device
from torch import nn

from .. import ranks
from ..forwards import class_forward, temporary_forward
from ..generators import keeping_random_state
from ..internals.modules import submodules
from ..layouts.base import Layout
from .buckets import map_outputs
from .fp32 import in_fp32
from .known import Foreign, without_foreign_hooks

Outputs = dict[str, torch.Tensor]  # by the names that `map_outputs` gives


class UnprovenError(Exception):
    """Why a shortcut is not known to give the plain result."""


def on_all_ranks(holds: bool) -> bool:
    return all(ranks.all_gather_json("a probe's verdict", bool(holds)))


def require(holds: bool, reason: str) -> None:
    if not on_all_ranks(holds):
        raise UnprovenError(reason)


def same(first: torch.Tensor, second: torch.Tensor, tolerance: float = 1e-4) -> bool:
    """The default is for runs of different shapes, which round differently."""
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
    def __init__(self, model: nn.Module, root: nn.Module, layout: Layout, mixed_precision: bool) -> None:
        self.model, self.root, self.layout, self.device = model, root, layout, layout.device
        narrow = any(weight.is_floating_point() and weight.element_size() < 4 for weight in model.parameters())
        self._widens = narrow or mixed_precision
        self.torch_device = layout.device.torch_device
        self.returned: object = None  # these four tell of the last run
        self.random_state_after: list[torch.Tensor] = []
        self.drew_random_numbers = self.changed_buffers = False

    @contextmanager
    def running(self, training: bool, silenced: Iterable[Foreign]) -> Iterator[None]:
        """The `silenced` hooks do not run, since under stock they would see none of these batches."""
        modes = {module: module.training for module in self.model.modules()}
        with ExitStack() as stack:
            self.torch_device = stack.enter_context(self.layout.probing(self.model))
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            for module in {code.module for code in silenced if code.is_hook}:
                stack.enter_context(without_foreign_hooks(module))
            self.train(training)
            try:
                yield
            finally:
                for module, mode in modes.items():
                    module.training = mode
                self.layout.reshard(self.model)

    def train(self, training: bool, part: nn.Module | None = None) -> None:
        for module in (part or self.model).modules():  # not `train()`, which a user's class may override
            module.training = training and not self.device.settings.use_hpu_graphs_for_training  # they would record

    def run(self, site: nn.Module, call: Mapping[str, object], refusal: str = "") -> Outputs:
        """The tensors that the class of `site` computes, in fp32 and on the host.

        `refusal` says what it means if that raises.
        """
        before = self.device.random_state()
        buffers = {buffer: buffer.clone() for buffer in self.model.buffers()} if site.training else {}
        inputs = send_to_device(dict(call), self.torch_device)
        inputs = recursively_apply(in_fp32, inputs) if self._widens else inputs
        outputs: Outputs = {}
        failure: list[str] = []

        def keep(name: str, tensor: torch.Tensor) -> torch.Tensor:
            outputs[name] = tensor.as_subclass(torch.Tensor).float().cpu()
            return tensor

        def guarded(*_: object, **__: object) -> object:
            try:  # inside the sharding engine's hooks, which must run to their end
                with torch.autocast(self.torch_device.type, enabled=False), class_forward(site):
                    self.returned = map_outputs((site.forward if site is self.model else site)(**inputs), keep)
            except Exception as error:
                raised = f"the model raised {type(error).__name__}: {str(error).partition(chr(10))[0][:80]}"
                failure.append(f"{refusal} ({raised})" if refusal else raised)
            return {}

        with temporary_forward(self.model, guarded), _layers_put_back(self.model, failure), keeping_random_state():
            self.root()
            self.random_state_after = self.device.random_state()
        self.drew_random_numbers = not all(map(torch.equal, before, self.random_state_after))
        self.device.set_random_state(before)
        changed = [buffer for buffer, value in buffers.items() if not _unchanged(buffer, value)]
        self.changed_buffers = bool(changed)
        for buffer in changed:
            if buffer.shape == buffers[buffer].shape and not buffer.is_inference():
                buffer.copy_(buffers[buffer])
        failures = [found for theirs in ranks.all_gather_json("a probe's forward pass", failure) for found in theirs]
        if failures or not outputs:
            raise UnprovenError(failures[0] if failures else "the model returns no tensors")
        return outputs


def _unchanged(buffer: torch.Tensor, before: torch.Tensor) -> bool:
    return buffer.is_meta or torch.equal(buffer, before)
