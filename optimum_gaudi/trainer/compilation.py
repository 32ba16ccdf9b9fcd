"""`torch.compile`, block by block and for static shapes, so that one graph serves every layer of a kind.

Blocks are compiled only for the length of a step, and only their `forward`. So sharding hooks stay outside the graphs,
no key gains a prefix, and a script's own calls of the model, such as `generate`, run as under stock.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial

import torch
from accelerate.utils.memory import should_reduce_batch_size
from torch import nn
from torch.utils import checkpoint
from transformers import Cache
from transformers.modeling_layers import GradientCheckpointingLayer

from .. import ranks
from ..batching.buckets import map_outputs
from ..batching.known import find_foreign, within
from ..forwards import Forward, intercept_forward
from ..internals.pretrained import Checkpoint, around_checkpointing
from ..internals.tracing import compiling_backward_at_once, dynamo_settings
from ..layouts.base import Layout
from ..messages import in_one_line, warn_rank_zero
from ..settings import CompileSettings
from ..structure import adapts_parameters, find_blocks, module_names

_RECOMPILE_LIMIT = 64  # dynamo's 8 is used up by a few shapes in training and evaluation


class Compiler:
    def __init__(self, model: nn.Module, settings: CompileSettings, layout: Layout, fp8: bool) -> None:
        self.insists = bool(settings.torch_compile)
        backend = settings.torch_compile_backend or layout.device.compile_backend or "inductor"
        options = {"mode": settings.torch_compile_mode, "dynamic": bool(settings.compile_dynamic)}
        self._compile: Callable[[Forward], Forward] = cache(partial(torch.compile, backend=backend, **options))
        self._limit = settings.cache_size_limit or _RECOMPILE_LIMIT
        # Intel's engine counts its calls in an attribute, on which each call would otherwise compile again.
        unspecialized = (
            fp8 if settings.allow_unspec_int_on_nn_module is None else settings.allow_unspec_int_on_nn_module
        )
        self._dynamo_settings = {
            "recompile_limit": self._limit,
            "accumulated_recompile_limit": max(self._limit, 256),
            "fail_on_recompile_limit_hit": True,
            "allow_unspec_int_on_nn_module": unspecialized,
        }
        self._failure, self._said = ranks.Notice(), set[str]()
        self.waits = False  # whether the latest step ran uncompiled
        self._watched = self._failed_here = False
        self._in_step: dict[nn.Module, bool] = {}  # whether each block that has run was compiled

        blocks = find_blocks(model) if settings.use_regional_compilation is not False else []
        self.description = f"{f'{len(blocks)} blocks' if blocks else 'the model'} with {backend}"
        names = module_names(model)
        self.blocks = {block: names[block] for block in blocks or [model]}
        if not self.insists and (reason := _reason_not_to(model, layout)):
            self.blocks, self.description = {}, f"off, as {reason} (torch_compile=True insists)"

    @contextmanager
    def step(self, wait: bool = False, own_loss: bool = False) -> Iterator[None]:
        """Spans a micro-batch or a prediction step. With `wait`, this one runs uncompiled.

        So does the first with an `own_loss`, which shows whether that takes gradients of gradients.
        """
        self.waits = watch = wait or (own_loss and not self._watched)
        self._watched |= watch
        self._in_step.clear()
        with compiling_backward_at_once(), ExitStack() as stack:
            for block in self.blocks if self._goes_on() else ():
                stack.enter_context(intercept_forward(block, self._watch if watch else partial(self._call, block)))
            try:
                yield
            except RuntimeError as error:
                if any(self._in_step.values()) and "backward" in str(error):
                    error.add_note("This step's blocks were compiled. torch_compile=False turns that off.")
                raise
        self._goes_on()

    def _goes_on(self) -> bool:
        if self.blocks and (reason := self._failure.read()):
            self.blocks = {}
            warn_rank_zero(f"The run goes on uncompiled: {reason}.")
        return bool(self.blocks)

    def _watch(self, plain: Forward, /, *inputs: object, **keywords: object) -> object:
        def look(gradient: torch.Tensor) -> None:
            if torch.is_grad_enabled():
                self._failure.post("the loss takes gradients of gradients, which a compiled graph cannot give")

        def watched(_: str, output: torch.Tensor) -> torch.Tensor:
            if output.requires_grad:
                output.register_hook(look)
            return output

        return map_outputs(plain(*inputs, **keywords), watched)

    def _runs_foreign_code(self, block: nn.Module) -> bool:
        """Asked at each call, since a loss may attach a hook for the length of one."""
        # A graph serves blocks with and without a hook alike, so not even an order to compile covers hooks.
        foreign = within(find_foreign(block, self.blocks[block]), block)
        if code := next((code for code in foreign if code.is_hook or not self.insists), None):
            cure = "" if code.is_hook else " (torch_compile=True insists)"
            self._say_once("Blocks that run your own code stay uncompiled", f": {code.description}{cure}.")
        return code is not None

    def _fills_cache(self, arguments: tuple[object, ...]) -> bool:
        cached = any(isinstance(value, Cache) for value in arguments)
        if cached and torch.is_grad_enabled():
            self._say_once(
                "Blocks that fill a key-value cache stay uncompiled",
                ". Set use_cache=False in the decoder's own config (model.get_decoder().config), or use activation "
                "checkpointing.",
            )
        return cached

    def _say_once(self, topic: str, details: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            warn_rank_zero(topic + details)

    def _call(self, block: nn.Module, plain: Forward, /, *inputs: object, **keywords: object) -> object:
        def in_checkpoint(*inputs: object, **keywords: object) -> object:
            """The graph goes inside the checkpoint, around which Intel's engine has code that cannot be traced."""
            with around_checkpointing(block, partial(self._checkpoint, block)):
                return plain(*inputs, **keywords)

        checkpointed = isinstance(block, GradientCheckpointingLayer) and block.gradient_checkpointing
        checkpointed = checkpointed and block.training and torch.is_grad_enabled()
        return self._attempt(
            block, in_checkpoint if checkpointed else partial(self._run, plain), plain, inputs, keywords
        )

    def _checkpoint(self, block: nn.Module, stock: Checkpoint, function: Forward, *inputs: object) -> object:
        had_gradients = []

        def one_pass(*inputs: object) -> object:
            had_gradients.append(torch.is_grad_enabled())
            if had_gradients[0]:  # the recompute must save the same tensors, so it cannot change its way
                return self._run(function, *inputs)
            return self._attempt(block, partial(self._run, function), function, inputs, {})

        vars(one_pass)["keywords"] = getattr(function, "keywords", {})  # Intel's engine goes by them
        return stock(one_pass, *inputs)

    def _run(self, forward: Forward, /, *inputs: object, **keywords: object) -> object:
        """Dynamo keeps its graphs with the function, so it gets that and not what is bound to one block."""
        if isinstance(forward, partial):
            return self._run(forward.func, *forward.args, *inputs, **forward.keywords, **keywords)
        if (function := getattr(forward, "__func__", None)) is not None:
            return self._run(function, getattr(forward, "__self__"), *inputs, **keywords)  # noqa: B009
        with dynamo_settings(self._dynamo_settings):
            return self._compile(forward)(*inputs, **keywords)

    def _attempt(
        self, block: nn.Module, compiled: Forward, plain: Forward, inputs: tuple[object, ...], named: dict[str, object]
    ) -> object:
        # A block keeps its way for a step, in case the script recomputes it in a checkpoint of its own.
        allowed = self._in_step.get(block, not self._failed_here)
        self._in_step[block] = allowed and not self._runs_foreign_code(block)
        if not self._in_step[block] or self._fills_cache((*inputs, *named.values())):
            return plain(*inputs, **named)
        try:
            return compiled(*_like_later_blocks(block, inputs), **named)
        except Exception as error:
            # torch ends a checkpoint's recompute early with an exception.
            if should_reduce_batch_size(error) or type(error).__module__ == checkpoint.__name__:
                raise
            reason, self._in_step[block] = self._explain(error), False
        output = plain(*inputs, **named)  # if this raises too, the fault is not the compiler's
        self._failed_here = True
        self._failure.post(reason + (f" on rank {ranks.rank()}" if ranks.rank() else ""))
        return output

    def _explain(self, error: Exception) -> str:
        if "RecompileLimit" in type(error).__name__:
            return (
                f"a block was compiled {self._limit} times and still needs new graphs (fewer shape_buckets or a higher "
                "cache_size_limit may settle it)"
            )
        return f"compiling failed ({in_one_line(getattr(error, 'inner_exception', error))})"


def _reason_not_to(model: nn.Module, layout: Layout) -> str | None:
    if not find_blocks(model):
        return "the model has no repeated blocks"
    if adapts_parameters(model):
        return "PEFT changes a module's class at each call of an adapter on a parameter"
    return layout.no_compile_reason


def _like_later_blocks(block: nn.Module, inputs: tuple[object, ...]) -> tuple[object, ...]:
    """The first block's input may differ from the others' in needing a gradient, which would cost more graphs."""
    hidden = inputs[0] if inputs else None
    if not (isinstance(hidden, torch.Tensor) and hidden.is_floating_point()):
        return inputs
    if not torch.is_grad_enabled():
        hidden = hidden.detach()
    elif not hidden.requires_grad and any(weight.requires_grad for weight in block.parameters()):
        hidden = hidden + hidden.new_zeros((), requires_grad=True)
    return (hidden, *inputs[1:])
