"""Generation inside a step, as for a roll-out: in the model's own precision, on gathered weights, in few shapes."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import cast

import torch
from torch import nn
from transformers import GenerationConfig

from . import ranks
from .batching.calls import Call, UnsuitableError
from .batching.proofs import pad_token
from .batching.shortcuts import Shortcuts
from .forwards import bypassing_intercepts, intercept_method
from .fp8.layers import Fp8Layers
from .internals.pretrained import with_fresh_static_cache
from .overrides import override

# The settings whose effect depends neither on the prompt's width nor on the tokens in its padding.
_BLIND_TO_PADDING = """do_sample temperature top_k top_p min_p typical_p epsilon_cutoff eta_cutoff max_new_tokens
    min_new_tokens max_length pad_token_id bos_token_id eos_token_id suppress_tokens num_return_sequences synced_gpus
    disable_compile transformers_version _from_model_config input_ids attention_mask generation_config"""
_NEUTRAL = {"repetition_penalty": 1, "length_penalty": 1, "num_beams": 1, "use_cache": True}


@dataclass
class Generation:
    shortcuts: Shortcuts  # of the trained model
    fp8: Fp8Layers | None
    may_gather: bool = True  # false if the user wants no whole weights on a rank
    _inside: bool = False  # PEFT's `generate` calls the inner model's

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Spans a step."""
        with ExitStack() as stack:
            for model in {self.shortcuts.model, self.shortcuts.inner}:
                if model is not None and hasattr(model, "generate"):
                    stack.enter_context(intercept_method(model, "generate", self._generate))
            yield

    @contextmanager
    def plainly(self) -> Iterator[None]:
        """With no FP8, no shortcuts and no compiling, which are all for the passes that train."""
        with bypassing_intercepts(), self.fp8.switched(False) if self.fp8 else nullcontext():
            yield

    def gathers(self) -> bool:
        """Whether every rank can hold the weights whole, and leave as much again for the cache. All must ask."""
        layout = self.shortcuts.layout
        if not (layout.shards_weights and self.may_gather):
            return False
        memory = layout.device.memory()
        fits = 2 * layout.gathered_bytes(self.shortcuts.model) <= memory.total - memory.in_use
        if not (fits := all(ranks.all_gather_json("generating", fits))):
            self.shortcuts.verdicts.say(
                "Generation gathers the weights again for each token, since they would take more than half of the "
                "free memory."
            )
        return fits

    def _generate(self, stock: Callable[..., object], /, *positional: object, **keywords: object) -> object:
        if self._inside:
            return stock(*positional, **keywords)
        layout, added = self.shortcuts.layout, 0
        with override(self, "_inside", True), self.plainly(), ExitStack() as stack:
            if self.gathers():
                stack.enter_context(layout.keeping_gathered(self.shortcuts.model))
            if self.shortcuts.padder and self.shortcuts.inner is not None:
                try:
                    keywords, added = self._in_few_shapes(positional, keywords)
                    positional = ()
                    stack.enter_context(with_fresh_static_cache(self.shortcuts.inner))
                except UnsuitableError as reason:
                    self.shortcuts.verdicts.say(f"Each generated token has a new shape, since {reason}.")
            output = stock(*positional, **keywords)
        return output[:, added:] if added and isinstance(output, torch.Tensor) else output

    def _in_few_shapes(self, positional: tuple[object, ...], keywords: Call) -> tuple[Call, int]:
        """The call with a cache of fixed length and prompts padded on the left to a bucket, and by how much."""
        inner, packer, padder = self.shortcuts.inner, self.shortcuts.packer, self.shortcuts.padder
        adapters = getattr(self.shortcuts.model, "peft_config", {}).values()
        if not (inner and padder and packer and packer.rules.after_left_padding) or any(
            adapter.is_prompt_learning for adapter in adapters
        ):
            raise UnsuitableError("this model is not known to allow left padding (see skip_padding)")
        call = dict(zip(["input_ids", "generation_config"], positional, strict=False)) | keywords
        given = call.get("generation_config")
        own = given.to_diff_dict() if isinstance(given, GenerationConfig) else {}
        settings = inner.generation_config.to_diff_dict() | _given(own) | _given(call)
        for name, value in settings.items():
            plain = isinstance(value, int | float) and value == _NEUTRAL.get(name, False)
            if name not in _BLIND_TO_PADDING.split() and not plain:
                raise UnsuitableError(f"generate has {name} set")
        tokens, mask, new = call.get("input_ids"), call.get("attention_mask"), settings.get("max_new_tokens")
        if len(positional) > 2 or not (isinstance(tokens, torch.Tensor) and isinstance(mask, torch.Tensor)) or not new:
            raise UnsuitableError("generate is not called with input_ids, attention_mask and max_new_tokens")
        added = padder.buckets.length(tokens.shape[1]) - tokens.shape[1]
        if tokens.shape[1] + added + cast(int, new) > self.shortcuts.limits.window:
            raise UnsuitableError(f"the rows could outgrow the model's window of {self.shortcuts.limits.window}")
        call["input_ids"] = nn.functional.pad(tokens, (added, 0), value=pad_token(inner))
        call["attention_mask"] = nn.functional.pad(mask, (added, 0))
        static = {"cache_implementation": "static", "disable_compile": True}
        if not isinstance(given, GenerationConfig):
            return call | static, added
        call["generation_config"] = config = copy.deepcopy(given)
        vars(config).update(static)
        return call, added


def _given(settings: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in settings.items() if value is not None}
