"""Sets a twin up as the trainer would set up the model, and traces a pass of it."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TypeVar, cast

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ..batching.buckets import Batch
from ..batching.calls import by_keyword
from ..batching.chunked_loss import LogitRule, Selection, chunk_rows, chunked_loss
from ..batching.known import without_foreign_hooks
from ..batching.verdicts import Verdicts
from ..context.attention import trading_heads
from ..context.cut_call import Cutter
from ..context.group import Group
from ..devices.base import set_attention
from ..devices.host import Host
from ..forwards import Forward, intercept_forward, redirect_forward
from ..fp8.emulation import Emulation
from ..fp8.frozen import FrozenWeights
from ..fp8.layers import Fp8Layers
from ..fp8.recipe import E4M3_LIMITS, Recipe
from ..fp8.stored import E4M3
from ..fp8.stored_products import StoredProducts, emulated_gemm
from ..fp8.transformer_engine import configured_outputs
from ..generators import keeping_random_state
from ..internals.pretrained import attention_name, set_attention_name, uses_attention_registry
from ..internals.tracing import tensors_in
from ..layouts.footprints import footprint_of
from ..layouts.quantized import packed_layers
from ..layouts.tensor_parallel import local_shapes
from ..messages import in_one_line
from ..settings.plan import PlanSettings
from ..structure import (
    find_blocks,
    find_decoder,
    input_embedding,
    pretrained_model,
    replace_tensors,
    text_part,
    unique_tensors,
)
from . import gaudi
from .counting import Counter, holding
from .trace import Timeline, Tracer
from .twin import twin_of

T = TypeVar("T")
_CPU, _LIMIT = torch.device("cpu"), E4M3_LIMITS["gaudi2"]
_TRACED_CHUNKS = 3
_BYTES_AT_HEAD = 10  # for each value of a hidden state: its gradient, and two copies of that in fp32


class UntraceableError(ValueError):
    pass


class Rehearsal:
    def __init__(self, structure: nn.Module, settings: PlanSettings) -> None:
        """`structure` is a twin, and stays as it is."""
        self.model, self.settings, self.counter = twin_of(structure), settings, Counter()
        self.inner, self.blocks = pretrained_model(self.model), find_blocks(self.model)
        self.reentrant = settings.fp8 and settings.on_gaudi
        self.flags = configured_outputs(self.model)  # which the trace leaves out
        self._simplify()
        if settings.tensor_parallel_size > 1:
            shapes = local_shapes(self.model, settings.tensor_parallel_size)
            self._replace({weight: weight.new_empty(shape) for weight, shape in shapes.items()})
        self.footprint = footprint_of(self.model, self.blocks, settings)
        self.casts = 0  # the bytes of the FP8 weights that are kept from one micro-batch to the next
        self.fp8 = self._in_fp8()
        if settings.on_gaudi:
            gaudi.install_kernels(self.model, settings.device)
        self.footprint.count()
        used = {w: w.to(self.footprint.dtypes(w)[1]) if w.is_floating_point() else w for w in self.model.parameters()}
        self._replace({weight: self.counter.fake(value) for weight, value in used.items()})
        self.cutter = self._cutter() if settings.context_parallel_size > 1 else None

    def _replace(self, tensors: dict[torch.Tensor, torch.Tensor]) -> None:
        names = {tensor: name for name, tensor in unique_tensors(self.model).items()}
        replace_tensors(self.model, {names[old]: new for old, new in tensors.items()})

    def _simplify(self) -> None:
        """Turns off what the trace does by itself, or what needs the real device."""
        for module in self.model.modules():
            module.training = True  # not `train()`, which looks for Hub kernels
            if isinstance(module, GradientCheckpointingLayer):
                module.gradient_checkpointing = False
            if isinstance(config := vars(module).get("config"), PreTrainedConfig):
                for flag in ("output_router_logits", "output_hidden_states"):
                    if getattr(config, flag, False):
                        setattr(config, flag, False)
                if attention_name(config) not in ("eager", "sdpa"):
                    set_attention_name(config, "sdpa")
            if "layerdrop" in vars(module):
                vars(module)["layerdrop"] = 0.0
        if (asked := self.settings.device.attn_implementation) in ("eager", "sdpa"):
            set_attention(self.model, asked)
        for layer in packed_layers(self.model):
            redirect_forward(layer, _widening_product)

    def _in_fp8(self) -> Fp8Layers | None:
        settings, frozen = self.settings, None
        if settings.fp8_frozen_weights:
            products = StoredProducts(_LIMIT, emulated_gemm if settings.fp8 else None)
            frozen = FrozenWeights(self.model, settings.fp8_excluded, products)
        fp8 = None
        if settings.fp8:
            minimizes = settings.minimize_memory or self.footprint.shards_weights
            keeps_casts = settings.gradient_accumulation_steps > 1 and not minimizes
            engine = gaudi.KeepingWeights if settings.on_gaudi and not (minimizes or keeps_casts) else Emulation
            fp8 = Fp8Layers(self.model, engine(Recipe(exclude_modules=settings.fp8_excluded), _CPU), False, frozen)
            self.casts = 2 * (fp8.selection.values - (frozen.values if frozen else 0)) * keeps_casts
        if frozen:
            frozen.store(lambda stored: stored)
        return fp8

    def _cutter(self) -> Cutter:
        size, decoder = self.settings.context_parallel_size, self.inner and find_decoder(self.inner)
        if decoder is None or not uses_attention_registry(decoder):
            raise ValueError(
                f"context_parallel_size={size} cannot be used with this {type(self.inner or self.model).__name__}: it "
                "is no decoder that uses transformers' attention registry. Drop the option."
            )
        host = Host(_CPU, self.settings.device)
        host.compiles_per_shape = self.settings.on_gaudi
        return Cutter(self.model, text_part(decoder), _AbsentGroup(size), host, cast(Verdicts, None))

    def trace(self, batch: Batch, inputs_need_gradients: bool) -> list[Timeline]:
        """There are two if FP8 has scales to measure, which its first pass does in full precision."""
        timelines = [] if self.fp8 and not self.fp8.layers else [self._chunked_if_it_can(batch, inputs_need_gradients)]
        if self.fp8:
            for layer in self.fp8.layers.values():
                layer.measured = True
            with self.fp8.switched(True):
                timelines.append(self._chunked_if_it_can(batch, inputs_need_gradients))
        return timelines

    def _chunked_if_it_can(self, batch: Batch, inputs_need_gradients: bool) -> Timeline:
        is_causal = self.inner is not None and self.inner.can_generate() and find_decoder(self.inner) is not None
        for chunks in (True, False) if self.settings.chunks_loss and is_causal else (False,):
            try:
                return self._trace(batch, inputs_need_gradients, chunks)
            except Exception as error:  # whatever a model's own code raises
                failure = error
        raise UntraceableError(
            f"This {type(self.inner or self.model).__name__} cannot run on fake tensors ({in_one_line(failure)})."
        ) from failure

    def _trace(self, batch: Batch, inputs_need_gradients: bool, chunks: bool) -> Timeline:
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(keeping_random_state())
            stack.enter_context(without_foreign_hooks(None))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            if inputs_need_gradients and (embedding := input_embedding(self.inner)):
                stack.enter_context(embedding.register_forward_hook(lambda _, __, output: output.requires_grad_()))
            if self.cutter:
                stack.enter_context(trading_heads(self.cutter.decoder))
                stack.enter_context(intercept_forward(self.cutter.decoder, partial(_cut_call, self.cutter)))
            stack.enter_context(self.counter)
            stack.enter_context(self.counter.apart())
            stack.enter_context(self._chunking(batch["labels"].numel()) if chunks else nullcontext())
            tracer = Tracer(self.counter, self.blocks, self._computing, self.reentrant, self.flags)
            return tracer.run(self.model, partial(self._loss, batch), self.footprint.holds_gradients)

    @contextmanager
    def _chunking(self, positions: int) -> Iterator[None]:
        """All chunks are alike, so only the first few run. The others' hidden states and gradients are just held."""
        inner, group = cast(PreTrainedModel, self.inner), self.cutter.group if self.cutter else None
        head, parts = inner.get_output_embeddings(), self.settings.context_parallel_size
        device_type = "hpu" if self.settings.on_gaudi else "cpu"
        traced = torch.arange(min(positions, _TRACED_CHUNKS * parts * chunk_rows(head, device_type, parts)))

        def hold_others(_: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
            others = (positions - len(traced)) // parts
            return holding(inputs[0], inputs[0].new_empty(others, head.in_features, _BYTES_AT_HEAD, dtype=torch.uint8))

        with (
            chunked_loss(inner, head, LogitRule(), Selection(traced, torch.ones_like(traced)), group, device_type),
            head.register_forward_pre_hook(hold_others),
        ):
            yield

    @contextmanager
    def _computing(self) -> Iterator[None]:
        autocasts = self.settings.mixed_precision != "no" and self.footprint.autocasts
        with (
            torch.autocast("cpu", torch.bfloat16, enabled=autocasts),
            gaudi.GaudiAutocast() if self.settings.on_gaudi and autocasts else nullcontext(),
        ):
            yield

    def _loss(self, batch: Batch) -> torch.Tensor:
        names = inspect.signature(type(self.inner or self.model).forward).parameters
        outputs = self.model(**{name: value.clone() for name, value in batch.items() if name in names})
        loss = outputs.get("loss") if isinstance(outputs, dict) else None
        return next(t for t in tensors_in(outputs) if t.requires_grad).sum() if loss is None else loss.sum()


class _AbsentGroup(Group):
    """The first rank of a group whose others are not there."""

    def __init__(self, size: int) -> None:
        self.size, self.rank = size, 0

    def all_to_all(self, parts: torch.Tensor) -> torch.Tensor:
        return parts.contiguous().clone()

    def all_gather_object(self, own: T) -> list[T]:
        return [own] * self.size

    def require_same(self, fingerprint: str) -> None:
        pass


def _cut_call(cutter: Cutter, forward: Forward, /, *positional: object, **keywords: object) -> object:
    return cutter.run(forward, by_keyword(cutter.decoder, positional, keywords))


def _widening_product(layer: nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    """A 4-bit layer, like a stored one, widens its weight for each product and keeps nothing."""
    codes = torch.zeros((), dtype=E4M3).expand(layer.out_features, layer.in_features)
    return StoredProducts(_LIMIT, None).linear(inputs, codes, torch.ones(()), layer.bias, True)
