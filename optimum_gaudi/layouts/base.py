"""What the trainer needs from a layout, the way in which a model's weights are spread over the ranks.

Where a method takes `stock`, that is stock Trainer's own way. A layout calls it if it is right for that layout.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Literal, TypeVar

import torch
from accelerate import Accelerator
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ..context.group import Group
from ..devices.base import Device, OptimizerChoice
from ..internals.distributed import set_loader_mesh
from ..loading.transfer import agree_on_model, send_from_rank_zero
from ..messages import warn_rank_zero
from ..settings import LayoutSettings
from ..structure import unique_tensors, unwrapped
from .appearance import PluginView, showing_shapes
from .mesh import build_context_mesh, gather_once_per_copy
from .pieces import Piece

Gather = Callable[..., object]  # collects one batch's predictions or labels from all ranks
T = TypeVar("T")


class Layout(ABC):
    storage: Literal["whole", "shards", "deepspeed"]  # how checkpoints hold it; see checkpoints/stores.py
    row_multiple = 1  # what the rows of this process's batches should divide by
    shards_weights = True
    meets_each_pass = True  # whether every pass has collectives, or only a step's last
    no_compile_reason: str | None = None  # why blocks are not compiled unless the user asks for it
    no_replay_reason: str | None = "weights are gathered layer by layer"  # why a device cannot record its steps

    def __init__(self, settings: LayoutSettings, device: Device) -> None:
        self.settings, self.device = settings, device
        self.state_keys: list[str] = []  # the unwrapped model's, kept by the layouts that wrap it
        self.plugin_view = PluginView(settings.fsdp) if settings.fsdp else None
        self.tp_size = size = settings.context_parallel_size  # the ranks that work on the same batch
        # accelerate deals batches out by this mesh.
        self.batch_mesh = build_context_mesh(device.torch_device.type, size) if size > 1 else None
        self.context = Group(self.batch_mesh.get_group("tp")) if self.batch_mesh is not None else None

    @abstractmethod
    def describe(self) -> str:
        """For the start-up summary."""

    # Set-up, in the order of the calls

    def attach(self, accelerator: Accelerator) -> None:
        """Tell accelerate which ranks must get the same batches."""
        if self.plugin_view:
            accelerator.state.fsdp_plugin = self.plugin_view.plugin
        set_loader_mesh(accelerator, self.batch_mesh)

    def place(self, model: nn.Module) -> None:
        """Called where stock moves the whole model to the device, which a layout that shards must not do."""

    def check_ready_made_optimizer(self) -> None:
        """Called when the constructor was given an optimizer or a scheduler."""

    def check_retries(self) -> None:
        """Called before training with `auto_find_batch_size`. A layout that cannot `recover` refuses here."""

    def plan(self, model: nn.Module) -> None:
        """Decide how the model is cut across ranks. The weights stay where they are."""

    def allow_reads_of(self, model: nn.Module, layer: nn.Module) -> None:
        """Called before `distribute`, if a loss reads this layer's weights after the model's forward."""

    @abstractmethod
    def distribute(self, model: nn.Module, placeholders: bool, accelerator: Accelerator) -> nn.Module:
        """Put the weights where they belong, and return the root: the model, or the layout's wrapper around it.

        With `placeholders`, only rank 0 has read the weights.
        """

    def distribute_frozen(self, model: nn.Module, placeholders: bool, accelerator: Accelerator) -> nn.Module:
        """The same for a second model, which can run at once and gets no optimizer. It has a layout of its own."""
        return self.distribute(model, placeholders, accelerator)

    def running_early(self, model: nn.Module) -> AbstractContextManager[None]:
        """Lets the distributed model run before stock has wrapped it for training or evaluation."""
        return nullcontext()

    def wrap(self, root: Callable[[], nn.Module], stock: Callable[[], nn.Module]) -> nn.Module:
        """The module that a step calls."""
        return stock()

    def before_optimizer(self, model: nn.Module, wrapped: nn.Module, accelerator: Accelerator) -> None:
        """Called as each training run starts. `wrapped` is the trainer's `model_wrapped`."""

    def gather_with_model(self, model: nn.Module, layer: nn.Module) -> None:
        """The model's forward reads this layer's weights without calling it."""

    def adapt_checkpointing(self) -> None:
        """Change the activation checkpointing that this layout cannot follow."""

    def adamw(self, stock: OptimizerChoice, parameters: list[nn.Parameter]) -> OptimizerChoice:
        return self.device.adamw(stock, self.steps_plain_fp32(parameters))

    def steps_plain_fp32(self, parameters: list[nn.Parameter]) -> bool:
        """Whether the optimizer of these trained parameters will get fp32 tensors that are no DTensors."""
        return all(p.dtype == torch.float32 and not isinstance(p, DTensor) for p in parameters)

    def build_optimizer(self, model: nn.Module, create: Callable[[], Optimizer]) -> Optimizer:
        """`create` is the user's or stock's code, which should see the model as it was built."""
        shapes = {tensor: self.full_shape(name, tensor) for name, tensor in unique_tensors(model).items()}
        with showing_shapes(shapes), unwrapped(model):
            return create()

    def check_optimizer(self, optimizer: Optimizer) -> None:
        """Refuse an optimizer that would go wrong on this layout's parameters."""

    def after_optimizer(self, wrapped: nn.Module, parameters: list[nn.Parameter], max_norm: float) -> None:
        """Called with the trained parameters, last thing before a run's first step."""
        if any(parameter.element_size() < 4 for parameter in parameters):
            warn_rank_zero(
                "Some trained weights have 16 bits, so small updates round away. For fp32 masters, load the model with "
                "dtype=torch.float32, or use fsdp; either way with bf16=True."
            )

    def probing(self, model: nn.Module) -> AbstractContextManager[torch.device]:
        """Gives the device on which to try the model out."""
        return nullcontext(self.device.torch_device)

    # A step

    def to_device(self, batch: T) -> T:
        return self.device.to_device(batch)

    def finish_gradients(self) -> None:
        """Called once per optimizer step, after its last backward pass."""

    def clip_gradients(self, max_norm: float, stock: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Clip by the norm of the whole model's gradient, and return it. With a `max_norm` of 0, only measure."""
        return stock()

    def keep_frozen(self, parts: list[nn.Module]) -> None:
        """From now on the frozen weights of these blocks stay gathered. The model itself stands for those in no block.

        What was kept before is dropped, which takes no other rank.
        """

    def recover(self, model: nn.Module) -> None:
        """Forget a step that every rank left at the same point, for lack of memory."""

    # Evaluation

    def before_evaluation(self, model: nn.Module, accelerator: Accelerator) -> None:
        """Called as each evaluation loop starts."""

    def gather_metrics(self, accelerator: Accelerator, stock: Gather) -> Gather:
        return partial(gather_once_per_copy, accelerator, self.tp_size) if self.tp_size > 1 else stock

    def reshard(self, model: nn.Module) -> None:
        """Drop the weights that a forward pass with no backward pass left gathered."""

    # Generation

    def gathered_bytes(self, model: nn.Module) -> int:
        """What `keeping_gathered` would take."""
        most = 2 if self.settings.mixed_precision == "bf16" else 8
        tensors = unique_tensors(model).items()
        return sum(self.full_shape(name, t).numel() * min(t.element_size(), most) for name, t in tensors)

    def keeping_gathered(self, model: nn.Module) -> AbstractContextManager[None]:
        """Spans passes without gradients, for which each weight is gathered once."""
        return nullcontext()

    # Whole values. `tensor` and `target` are the parameter `name`, or are laid out like it. All ranks must call these.

    def full_shape(self, name: str, tensor: torch.Tensor) -> torch.Size:
        return tensor.shape

    @abstractmethod
    def gather_full(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """The whole value, on every rank."""

    @abstractmethod
    def load_full(self, name: str, target: torch.Tensor, whole: torch.Tensor) -> None:
        """Set what this rank holds from the whole value."""

    def piece(self, name: str) -> Piece | None:
        """What this rank holds of a tensor, if the ranks' pieces can be put together without the device."""
        return None

    def gather_rows(self, name: str, tensor: torch.Tensor, rows: Piece) -> torch.Tensor:
        """This rank's even share of the whole value's rows: a view of what it holds, or else a copy on the host."""
        return rows.cut(self.gather_full(name, tensor)).to("cpu", copy=True)

    def load_rows(self, name: str, target: torch.Tensor, rows: Piece, values: torch.Tensor) -> None:
        """The reverse of `gather_rows`."""
        self.load_full(name, target, rows.gather(values, self.device.torch_device))

    def load_from_rank_zero(self, model: nn.Module, sources: dict[str, torch.Tensor]) -> None:
        """Give every rank the values of rank 0's `sources`, which is emptied on the way."""
        self.reshard(model)
        targets = unique_tensors(model)
        for name, whole in send_from_rank_zero(sources, self.device.torch_device):
            self.load_full(name, targets[name], whole)
            del whole  # before the next one arrives

    def _replicate(self, model: nn.Module) -> None:
        """Fill the other ranks' placeholders, for a layout in which every rank holds the whole model."""
        for name, dtype in agree_on_model(model).items():
            weight = model.get_parameter(name)
            if weight.dtype != dtype:
                weight.data = weight.data.to(dtype)
        self.device.place(model)
        self.load_from_rank_zero(model, unique_tensors(model))
