"""What each layout holds on a card besides a pass's own tensors, worked out from a model without weights."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch
from torch import nn

from ..settings.fsdp import FsdpOptions
from ..settings.plan import PlanSettings, ZeroOptions
from ..structure import adapter_modules, has_adapters, pretrained_model
from .wrapping import find_units

ROOT = -1  # in place of a block's number, for the weights that are gathered with the whole model
_NODE = 8  # cards
_BROADCAST_BYTES = 2 * 250 * 2**20  # DDP starts by sending rank 0's weights, two buckets at a time
_MOMENTS = {"sgd": 0, "adafactor": 0, "lomo": 0, "lion": 1, "rmsprop": 1, "adagrad": 1, "ademamix": 3}  # else AdamW's 2


class Weight(NamedTuple):
    values: int
    stored: int  # bytes a value, between steps
    used: int  # in a pass
    trained: bool
    block: int
    is_adapter: bool


class Footprint:
    """Every card holds all weights, as under DDP. All sizes are bytes on one card."""

    autocasts = True
    shards_weights = False

    def __init__(self, model: nn.Module, blocks: list[nn.Module], settings: PlanSettings) -> None:
        self.model, self.blocks, self.settings = model, blocks, settings
        self.optim = str(getattr(settings.device.optim, "value", settings.device.optim))
        self.accumulates = settings.gradient_accumulation_steps > 1
        self.added = {weight for module in adapter_modules(model) for weight in module.parameters(recurse=False)}

    def dtypes(self, weight: torch.Tensor) -> tuple[torch.dtype, torch.dtype]:
        """The one in which a floating-point weight is stored, and the one in which a pass gets it."""
        return weight.dtype, weight.dtype

    def count(self) -> None:
        """Sets the sizes. Call it once the frozen weights have been stored."""
        block_of = {weight: number for number, block in enumerate(self.blocks) for weight in block.parameters()}
        self.all: dict[torch.Tensor, Weight] = {}
        for w in self.model.parameters():
            stored, used = self.dtypes(w) if w.is_floating_point() else (w.dtype, w.dtype)
            sizes = w.numel(), stored.itemsize, used.itemsize
            self.all[w] = Weight(*sizes, w.requires_grad, block_of.get(w, ROOT), w in self.added)
        self.trained = [weight for weight in self.all.values() if weight.trained]
        self.largest = max((weight.values for weight in self.all.values()), default=0)
        self.buffers = sum(buffer.nbytes for buffer in self.model.buffers())
        self.by_block = Counter[int]()  # the gradients that each block's backward pass leaves
        self.pinned = Counter[int]()  # the gathered weights that a block holds on to unless it is recomputed
        self.on_host = 0  # offloaded
        self.add_up()

    def add_up(self) -> None:
        several, trained = self.settings.world_size > 1, _stored(self.trained)
        self.weights, self.optimizer = _stored(self.all.values()) + self.buffers, self._state(trained)
        self.buckets = trained * several
        self.gradients = trained
        for weight in self.trained:
            self.by_block[weight.block] += weight.values * weight.stored
        self.in_step = self._step_temporaries(trained, all(weight.stored == 4 for weight in self.trained))
        self.at_start = min(self.weights, _BROADCAST_BYTES + 4 * self.largest) * several

    def _state(self, trained: int, size: int | None = None) -> int:
        """The optimizer's, for so many bytes of weights that have `size` bytes a value."""
        size = size or max((weight.stored for weight in self.trained), default=4)
        moments = next((number for name, number in _MOMENTS.items() if name in self.optim), 2)
        return moments * trained // (size if "8bit" in self.optim else 2 * size if "4bit" in self.optim else 1)

    def _step_temporaries(self, trained: int, plain_fp32: bool, flat: bool = False) -> int:
        """torch's AdamW works on all weights at once, and the others on one at a time, which may be `flat`."""
        fused = (plain_fp32 and self.settings.device.use_fused_kernels) or not self.settings.on_gaudi
        at_once = self.optim == "adamw_torch" or (self.optim == "adamw_torch_fused" and not fused)
        largest = trained if flat else min(4 * max((weight.values for weight in self.trained), default=0), trained)
        return trained if at_once else 2 * largest

    @property
    def moments(self) -> int:
        """The part of the optimizer that its first step makes."""
        return self.optimizer

    @property
    def before_first_step(self) -> int:
        return self.weights + self.buckets

    @property
    def holds_gradients(self) -> bool:
        """Whether a new gradient stays as it is until its block is done, or is added to an earlier one at once."""
        return not self.accumulates

    def gradients_after(self, done: int) -> int:
        """`done` is the sum of `by_block` for the blocks whose backward pass is over."""
        return self.buckets + (self.gradients if self.accumulates else done)

    def gathered(self, phase: str, block: int | None, kept: Collection[int]) -> int:
        """During a block's forward or backward pass, or between blocks. It leaves out what `keepable` counts."""
        return 0

    def reducing(self, block: int) -> int:
        """What it takes to reduce the block's gradients, once its activations are gone."""
        return 0

    def keepable(self) -> dict[int, int]:
        """The frozen weights that could stay gathered, by block, in the order in which to keep them."""
        return {}

    def gathered_per_pass(self, kept: Collection[int]) -> int:
        return 0

    def checkpointed_optimizer(self) -> int:
        """Of all cards."""
        return self._state(_stored(self.trained))

    def describe(self) -> str:
        return "DDP" if self.settings.world_size > 1 else "one card"


class _Unit(NamedTuple):
    """The weights that FSDP gathers together."""

    size: int
    frozen: int  # of that, what can stay gathered
    trained: int  # values


class _FsdpFootprint(Footprint):
    shards_weights = True

    def __init__(self, model: nn.Module, blocks: list[nn.Module], settings: PlanSettings, options: FsdpOptions) -> None:
        super().__init__(model, blocks, settings)
        self.options = options

    @property
    def holds_gradients(self) -> bool:
        return True

    def _stays_whole(self, weight: torch.Tensor) -> bool:
        return weight.ndim == 0 or (self.options.version == 1 and has_adapters(self.model) and weight.requires_grad)

    def dtypes(self, weight: torch.Tensor) -> tuple[torch.dtype, torch.dtype]:
        if self.settings.mixed_precision == "no":
            return weight.dtype, weight.dtype
        stored = torch.float32 if weight.requires_grad else weight.dtype
        return stored, stored if self._stays_whole(weight) else torch.bfloat16

    def add_up(self) -> None:
        cards = min(self.settings.world_size, _NODE) if self.options.hybrid else self.settings.world_size
        self.shards = cards // self.settings.tensor_parallel_size
        wrapped = {weight for unit in find_units(self.model, self.options) for weight in unit.parameters()}
        units: dict[int, list[Weight]] = {ROOT: []}
        pieces, whole = list[Weight](), list[Weight]()
        for tensor, weight in self.all.items():
            (whole if self._stays_whole(tensor) else pieces).append(weight)
            if not self._stays_whole(tensor):
                units.setdefault(weight.block if tensor in wrapped else ROOT, []).append(weight)
            if weight.trained:
                share = 1 if self._stays_whole(tensor) else self.shards
                self.by_block[weight.block] += weight.values * weight.stored // share
        self.units = {block: self._unit(weights) for block, weights in units.items()}
        self.widest = max((unit for block, unit in self.units.items() if block != ROOT), default=_Unit(0, 0, 0))
        own, own_trained = _stored(pieces) // self.shards, _stored(w for w in pieces if w.trained) // self.shards
        if self.options.cpu_offload:
            self.on_host, own, own_trained = own + own_trained + self._state(own_trained), 0, 0
            self.by_block.clear()
        self.weights = own + _stored(whole) + self.buffers
        # The gradients of a block that is no unit wait whole for the root's.
        self.buckets = sum(w.values * w.used for w in units[ROOT] if w.trained and w.block != ROOT)
        self.gradients = own_trained + _stored(weight for weight in whole if weight.trained)
        self.optimizer = self._state(self.gradients)
        plain = self.options.version == 1 and all(weight.stored == 4 for weight in self.trained)
        self.in_step = self._step_temporaries(self.gradients, plain)
        self.at_start = 4 * self.largest + self.units[ROOT].size + 2 * self.widest.size

    def _unit(self, weights: list[Weight]) -> _Unit:
        trained = sum(weight.values for weight in weights if weight.trained)
        frozen = sum(w.values * w.used for w in weights if not (w.trained or w.is_adapter))
        is_flat = self.options.version == 1  # then it is all or nothing
        return _Unit(sum(w.values * w.used for w in weights), 0 if is_flat and trained else frozen, trained)

    def gathered(self, phase: str, block: int | None, kept: Collection[int]) -> int:
        def missing(block: int) -> int:
            unit = self.units.get(block, _Unit(0, 0, 0))
            return unit.size - (unit.frozen if block in kept else 0)

        if not self.options.reshard_after_forward:
            return sum(map(missing, self.units)) + self.widest.size * (self.options.version == 2)
        own = 0 if block is None else missing(block)
        if phase == "backward pass" and block is not None:
            # The next block's weights arrive meanwhile, and FSDP2 still holds what it reduced last.
            return missing(ROOT) + own + self.widest.size + 4 * self.widest.trained * (self.options.version == 2)
        # FSDP2 gathers into a buffer, which it frees when it has the next one.
        buffered = self.options.version == 2 or self.options.forward_prefetch
        return missing(ROOT) + own + self.widest.size * buffered

    def reducing(self, block: int) -> int:
        unit = self.units.get(block, _Unit(0, 0, 0))
        used = 4 if self.settings.mixed_precision == "no" else 2
        return unit.trained * (used + 4) + 4 * unit.trained // self.shards

    def keepable(self) -> dict[int, int]:
        order = sorted(self.units, key=lambda block: (block != ROOT, -block))
        return {block: self.units[block].frozen for block in order if self.units[block].frozen}

    def gathered_per_pass(self, kept: Collection[int]) -> int:
        times = 1 + self.options.reshard_after_forward
        return sum(
            (unit.size - unit.frozen * (block in kept)) * (1 if block == ROOT else times)
            for block, unit in self.units.items()
        )

    def describe(self) -> str:
        return f"FSDP{self.options.version}"


class _ZeroFootprint(Footprint):
    autocasts = False

    def __init__(self, model: nn.Module, blocks: list[nn.Module], settings: PlanSettings, options: ZeroOptions) -> None:
        super().__init__(model, blocks, settings)
        self.options, self.shards_weights = options, options.stage == 3

    @property
    def holds_gradients(self) -> bool:
        return self.options.stage < 2 and not self.accumulates

    @property
    def moments(self) -> int:
        return max(self.optimizer - self.masters, 0)

    @property
    def before_first_step(self) -> int:
        return self.weights + self.masters + (self.gradients + self.buckets) * self.shards_weights

    def dtypes(self, weight: torch.Tensor) -> tuple[torch.dtype, torch.dtype]:
        return self.options.dtype, self.options.dtype

    def add_up(self) -> None:
        options, size = self.options, self.options.dtype.itemsize
        cards = self.settings.world_size if options.stage else 1
        trained, everything = sum(weight.values for weight in self.trained), _stored(self.all.values())
        own, bucket = trained // cards, min(options.reduce_bucket, trained)
        self.weights = everything + self.buffers
        self.masters = 4 * own
        self.optimizer = self.masters + self._state(self.masters, 4)
        self.gradients = size * (own if options.stage > 1 else trained)
        # Gradients wait in a bucket, and are copied once more to be reduced. A contiguous one has its full size.
        self.buckets = size * (2 * bucket + options.contiguous_gradients * max(options.reduce_bucket - bucket, 0))
        widened = 4 * min(own, options.sub_group if options.stage == 3 else own)
        self.in_step, self.at_start = widened + self._step_temporaries(widened, True, flat=True), 4 * self.largest
        self.accumulates |= options.stage > 1
        for weight in self.trained:
            self.by_block[weight.block] += weight.values * size
        if options.stage == 3:
            small = _stored(weight for weight in self.all.values() if weight.values <= options.persistent)
            self.weights = everything // cards + small + self.buffers
            self.partitioned = everything - small
            for tensor, weight in self.all.items():  # ZeRO-3 cannot free a stack of experts while views of it live
                self.pinned[weight.block] += size * weight.values * (tensor.ndim == 3)
            self.in_flight = min(self.partitioned, size * (options.live + self.largest))
        if options.offloads_optimizer:
            self.on_host, self.optimizer, self.in_step = self.optimizer + 4 * own, 0, 0
            self.gradients *= options.stage < 2
        if options.offloads_weights:
            self.on_host += everything // cards
            self.weights -= everything // cards

    def gathered(self, phase: str, block: int | None, kept: Collection[int]) -> int:
        return self.in_flight if self.shards_weights else 0

    def gathered_per_pass(self, kept: Collection[int]) -> int:
        return 2 * self.partitioned - self.in_flight if self.shards_weights else 0

    def checkpointed_optimizer(self) -> int:
        trained = sum(weight.values for weight in self.trained)
        weights = self.trained if has_adapters(self.model) else self.all.values()  # DeepSpeed saves those again
        return 4 * trained + self._state(4 * trained, 4) + _stored(weights)

    def describe(self) -> str:
        return f"ZeRO-{self.options.stage}"


def footprint_of(model: nn.Module, blocks: list[nn.Module], settings: PlanSettings) -> Footprint:
    if settings.deepspeed is not None:
        inner = pretrained_model(model)
        width = getattr(inner and inner.config.get_text_config(), "hidden_size", 1024)
        options = ZeroOptions.from_config(settings.deepspeed, settings.mixed_precision, width)
        return _ZeroFootprint(model, blocks, settings, options)
    if settings.fsdp is not None:
        return _FsdpFootprint(model, blocks, settings, settings.fsdp)
    return Footprint(model, blocks, settings)


def _stored(weights: Iterable[Weight]) -> int:
    return sum(weight.values * weight.stored for weight in weights)
