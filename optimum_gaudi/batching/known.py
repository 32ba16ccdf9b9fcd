"""Tells the code that we know from foreign code, which may notice a shortcut.

A check by numbers cannot see what starts at zero or is attached later, so this is asked again for every batch.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

from torch import nn
from transformers import AttentionInterface, PreTrainedModel
from transformers.trainer_pt_utils import LabelSmoother

from ..forwards import replaced_forward
from ..internals.modules import hook_tables
from ..internals.pretrained import assigned_loss_function, attention_name

_LIBRARIES = """builtins abc typing torch torch_xla transformers kernels accelerate deepspeed habana_frameworks
    optimum_gaudi"""
_PEFT = "peft_model mixed_model utils tuners.tuners_utils tuners.lycoris_utils tuners._buffer_dict tuners.mixed"
# The adapter types whose layers were read, and treat each token alone.
_PER_TOKEN_TUNERS = """adalora adamss beft boft c3a deft delora fourierft frod glora gralora hira hra ia3 ln_tuning loha
    lokr lora miss oft osf paca peanut psoft randlora road shira supertuning tinylora trainable_tokens unilora vblora
    vera waveft"""
_PER_TOKEN_LORA_VARIANTS = ("DoraLinear", "DoraEmbedding", "BdLoraLinear", "MiCALinear", "MiCAEmbedding", "KasaLinear")
_KNOWN = (
    *(f"{name}." for name in _LIBRARIES.split()),
    *(f"peft.{name}." for name in _PEFT.split()),
    *(f"peft.tuners.{name}." for name in _PER_TOKEN_TUNERS.split()),
    "contextlib.contextmanager.",  # a decorator that adds nothing to what it wraps
    "trl.extras.profiling.",  # a decorator that times what it wraps
    "bitsandbytes.nn.modules.Linear4bit.",  # its 8-bit layer picks outliers over the whole batch
)
# These look at whole tensors, or at their shape.
_NEFTUNE = "transformers.integrations.neftune."
_OBSERVERS = ("torch.ao.", "transformers.debug_utils.", _NEFTUNE)
_MASK_PADDING = (
    *(f"trl.trainer.{name.lower()}_trainer.{name}Trainer." for name in ("SFT", "DPO", "KTO", "Reward", "GRPO")),
    "trl.trainer.utils.",
)


class Foreign(NamedTuple):
    description: str
    origin: str  # the dotted name of the class or function
    module: nn.Module | None = None  # None for code around the model, and for a hook on all modules
    is_hook: bool = False

    @property
    def masks_padding(self) -> bool:
        """Whether it is known to use no output of a padded position that has no label."""
        return self.origin.startswith(_MASK_PADDING) or self.is_label_smoothing

    @property
    def is_label_smoothing(self) -> bool:
        return self.origin == class_name(LabelSmoother)

    @property
    def is_neftune(self) -> bool:
        return self.origin.startswith(_NEFTUNE)


def _is_known(origin: str) -> bool:
    return origin.startswith(_KNOWN) and not origin.startswith(_OBSERVERS)


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}."


def foreign_origin(function: object) -> str | None:
    """The first foreign layer of a callable. `functools.wraps` copies names, so the code itself is asked."""
    while function is not None:
        function = getattr(function, "__func__", function)
        if isinstance(function, partial):
            function = function.func
            continue
        code, names = getattr(function, "__code__", None), getattr(function, "__globals__", {})
        origin = f"{names.get('__name__')}.{code.co_qualname}." if code else class_name(type(function))
        if not _is_known(origin):
            return origin
        function = getattr(function, "__wrapped__", None)
    return None


@cache
def _foreign_class(classes: tuple[type, ...], forward: object) -> str | None:
    """`forward` is part of the key because a script can patch the class at any time."""
    return next((name for name in map(class_name, classes) if not _is_known(name)), foreign_origin(forward))


def _hooks(module: nn.Module | None, name: str) -> Iterator[Foreign]:
    for table in filter(None, hook_tables(module)):
        for origin in filter(None, map(foreign_origin, table.values())):
            yield Foreign(f"{name} has a hook ({origin[:-1]})", origin, module, is_hook=True)


def _own_code(module: nn.Module) -> Iterator[str | None]:
    attributes = vars(module)
    yield _foreign_class(type(module).__mro__, type(module).forward)
    yield foreign_origin(replaced_forward(module))
    for variant in map(type, attributes.get("lora_variant", {}).values()):
        yield None if variant.__name__.removesuffix("Variant") in _PER_TOKEN_LORA_VARIANTS else class_name(variant)
    if attributes.get("scale_grad_by_freq"):  # it counts the batch's tokens
        yield "scale_grad_by_freq."
    if isinstance(module, PreTrainedModel):
        yield foreign_origin(assigned_loss_function(module))
        yield foreign_origin(AttentionInterface().get(attention_name(module.config)))


def find_foreign(model: nn.Module, prefix: str = "") -> list[Foreign]:
    found = list(_hooks(None, "every module"))
    for name, module in model.named_modules(prefix=prefix):
        name = name or "the model"
        found += _hooks(module, name)
        found += (Foreign(f"{name} runs {origin[:-1]}", origin, module) for origin in _own_code(module) if origin)
    return found


def within(found: Iterable[Foreign], part: nn.Module) -> list[Foreign]:
    """What runs inside the `forward` of `part`. Its own hooks run around that."""
    modules = set(part.modules()) if found else set()
    return [
        code
        for code in found
        if (code.module in modules and not (code.is_hook and code.module is part))
        or (code.is_hook and code.module is None)
    ]


class Code(NamedTuple):
    """The foreign code in a step, by where it runs."""

    in_blocks: list[Foreign]  # would see packed rows
    on_embedding: list[Foreign]  # is given the user's tokens, and its output is packed
    readers: list[Foreign]  # can get at the decoder's outputs

    @classmethod
    def of(cls, foreign: list[Foreign], decoder: PreTrainedModel | None, insists_on_buckets: bool) -> "Code":
        if decoder is None:
            return cls([], [], foreign)
        inside, embedding = set(within(foreign, decoder)), set(decoder.get_input_embeddings().modules())
        # Whoever insists on buckets wants few shapes for the embedding too. NEFTune's noise depends on the true one.
        spared = [code for code in foreign if code.module in embedding and (code.is_neftune or not insists_on_buckets)]
        readers = [code for code in foreign if code not in inside or code.module is None]
        return cls([code for code in foreign if code in inside and code not in spared], spared, readers)


@contextmanager
def without_foreign_hooks(module: nn.Module | None) -> Iterator[None]:
    saved = [(table, dict(table)) for table in hook_tables(module)]
    for table, hooks in saved:
        table.update({key: lambda *_, **__: None for key, hook in hooks.items() if foreign_origin(hook)})
    try:
        yield
    finally:
        for table, hooks in saved:
            table.update({key: hook for key, hook in hooks.items() if key in table})
