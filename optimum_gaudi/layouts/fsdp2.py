"""PyTorch's FSDP2 (`fully_shard`), alone or over tensor parallelism, on any device that has a process group."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import cast

import torch
from torch import nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)

from ..internals.fsdp import abandon_pass, adopt_output, before_reducing, keeping_weights, make_root, reduce_last
from ..structure import adapter_modules, first_names, named_tensors, replace_tensors, restore_ties, unique_tensors
from .appearance import keep_class_name
from .fsdp import Fsdp
from .gradients import sum_over_ranks
from .mesh import data_mesh, position
from .pieces import Piece, chunk_span, local
from .tensor_parallel import SplitPiece, TensorParallel


class Fsdp2(Fsdp):
    split: TensorParallel | None = None

    def describe(self) -> str:
        return super().describe() + (f"; {self.split.describe()}" if self.split else "")

    def plan(self, model: nn.Module) -> None:
        super().plan(model)
        if self.settings.tensor_parallel_size > 1:
            self.split = TensorParallel(model, self.mesh["tp"])

    def shard(self, model: nn.Module, dtypes: dict[str, torch.dtype]) -> nn.Module:
        try:
            return self._shard(model, dtypes)
        except Exception as error:
            if self.device.torch_device.type == "hpu":
                error.add_note(
                    'FSDP2 could not be set up. On Gaudi, Intel validates only FSDP1: pass fsdp_config={"version": 1}'
                    + (", and drop tensor_parallel_size." if self.split else ".")
                )
            raise

    def _shard(self, model: nn.Module, dtypes: dict[str, torch.dtype]) -> nn.Module:
        whole, empty = self.kept_whole(model), {}
        for name, tensor in unique_tensors(model).items():
            dtype = dtypes.get(name, tensor.dtype)
            if self.split and name in self.split.parts:
                empty[name] = self.split.empty_weight(name, tensor.shape, dtype)
            else:
                empty[name] = torch.empty(tensor.shape, dtype=dtype, device="meta")
            if name in dtypes and name not in whole:
                self.pieces[name] = self._piece(name, tensor.shape)
        replace_tensors(model, empty)
        low, pin = self.low_precision, self.device.torch_device.type != "cpu"
        shard = partial(
            fully_shard,
            mesh=data_mesh(self.mesh),
            # Inputs are left to autocast, so that rotary tables and masks keep their precision.
            mp_policy=MixedPrecisionPolicy(low, torch.float32 if low else None, cast_forward_inputs=False),
            offload_policy=CPUOffloadPolicy(pin) if self.options.cpu_offload else OffloadPolicy(),
            ignored_params={model.get_parameter(name) for name in whole},
        )
        classes = {unit: type(unit) for unit in (*self.units, model)}
        units = [shard(unit, reshard_after_forward=self.options.reshard_after_forward) for unit in self.units]
        # The root's weights (embeddings, head) are needed again as soon as backward starts.
        root = shard(model, reshard_after_forward=False)
        self._allocate(model)
        fill = partial(self._fill_gradient, {weight: name for name, weight in model.named_parameters()})
        for unit in (*units, root):
            unit.set_force_sum_reduction_for_comms(True)  # hccl has no AVG
            before_reducing(unit, fill)
        reduce_last(root)
        for module, original in classes.items():
            keep_class_name(module, original)
        for layer in self.root_layers(model, whole):  # a script may call them, or the decoder, by themselves
            layer.register_forward_pre_hook(
                partial(_gather_root, root, set(layer.parameters(recurse=False))), prepend=True
            )
            layer.register_forward_hook(partial(_adopt, root))
        if hasattr(model, "generate"):
            register_fsdp_forward_method(model, "generate")
        return model

    def _fill_gradient(self, names: dict[torch.Tensor, str], piece: torch.Tensor, gathered: torch.Tensor) -> None:
        """FSDP2 reduces the gradients that there are, so ranks that used different weights would mix them up."""
        if gathered.grad is not None:
            self.used.add(names[piece])
        elif gathered.requires_grad:
            gathered.grad = torch.zeros_like(gathered)

    def _piece(self, name: str, shape: torch.Size) -> Piece:
        shards, first_copy = position(self.mesh, "dp_shard"), position(self.mesh, "dp_replicate")[1] == 0
        if self.split and (part := self.split.parts.get(name)):
            return SplitPiece(shape, chunk_span(part.local_shape(shape)[0], *shards), first_copy, part=part)
        return Piece(shape, chunk_span(shape[0], *shards), first_copy and position(self.mesh, "tp")[1] == 0)

    def _allocate(self, model: nn.Module) -> None:
        device = self.device.torch_device
        unsharded = {name: tensor for name, tensor in unique_tensors(model).items() if name not in self.pieces}
        ties = first_names(named_tensors(model))
        model.to_empty(device="cpu" if self.options.cpu_offload else device)
        restore_ties(model, ties)
        replace_tensors(model, {name: torch.empty_like(tensor, device=device) for name, tensor in unsharded.items()})

    def finish_gradients(self) -> None:
        super().finish_gradients()
        if self.split is None:
            return
        gradients = {name: local(p.grad) for name, p in self.trainable.items() if p.grad is not None}
        shares = [gradient for name, gradient in gradients.items() if name in self.split.partial]
        sum_over_ranks(shares, self.device.torch_device, self.split.group)
        for name, gradient in gradients.items():
            # With a zero gradient, zero padding stays zero whatever the activation function and optimizer.
            if isinstance(piece := self.pieces.get(name), SplitPiece) and piece.part.real < piece.part.width:
                piece.padding(gradient).zero_()

    def gather_rows(self, name: str, tensor: torch.Tensor, rows: Piece) -> torch.Tensor:
        return local(tensor) if self._holds_even_rows(name) else super().gather_rows(name, tensor, rows)

    def load_rows(self, name: str, target: torch.Tensor, rows: Piece, values: torch.Tensor) -> None:
        if self._holds_even_rows(name):
            local(target).copy_(values)
        else:
            super().load_rows(name, target, rows, values)

    def _holds_even_rows(self, name: str) -> bool:
        """On a flat mesh each rank's piece is its even share of the rows, so nothing has to travel."""
        return self.mesh.ndim == 1 and name in self.pieces

    def recover(self, model: nn.Module) -> None:
        self.device.synchronize()
        for module in (*self.units, model):
            if isinstance(module, FSDPModule):
                abandon_pass(module)
        self.used.clear()

    @contextmanager
    def keeping_gathered(self, model: nn.Module) -> Iterator[None]:
        units = [unit for unit in self.units if isinstance(unit, FSDPModule)]
        for unit in units:
            unit.set_reshard_after_forward(False, recurse=False)
        try:
            yield
        finally:
            for unit in units:
                unit.set_reshard_after_forward(self.options.reshard_after_forward, recurse=False)
                unit.reshard()

    def keeping_frozen(self, unit: nn.Module) -> AbstractContextManager[None]:
        # An adapter that is frozen may follow the trained one, as a teacher or a reference does.
        added = {weight for module in adapter_modules(unit) for weight in module.parameters(recurse=False)}
        return keeping_weights(cast(FSDPModule, unit), lambda weight: not (weight.requires_grad or weight in added))

    def reshard(self, model: nn.Module) -> None:
        for module in (*self.units, model):
            if isinstance(module, FSDPModule):
                module.reshard()


@torch.compiler.disable
def _gather_root(root: FSDPModule, pieces: set[nn.Parameter], layer: nn.Module, inputs: object) -> None:
    if not pieces.isdisjoint(layer.parameters(recurse=False)):
        make_root(root)
        root.unshard()


@torch.compiler.disable
def _adopt(root: FSDPModule, layer: nn.Module, inputs: object, output: object) -> None:
    adopt_output(root, output)
