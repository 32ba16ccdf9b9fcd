"""Cuts a batch inside the decoder's call. Whatever calls the decoder gets outputs in the shape of its own batch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.masking_utils import causal_mask_function

from ..batching.buckets import map_outputs
from ..batching.calls import Call, UnsuitableError, by_keyword, setting
from ..batching.known import Code, Foreign, find_foreign
from ..batching.verdicts import Verdicts
from ..devices.base import Device
from ..forwards import Forward, intercept_forward
from ..tensors import fingerprint
from .attention import on_cut_rows, trading_heads
from .group import Group
from .masks import LayerMask, Rows, Rule, Visibility

OPTION = "context_parallel_size"
# Inputs with a value for each position, and the dimension that counts positions.
_PER_POSITION = {"input_ids": 1, "inputs_embeds": 1, "per_layer_inputs": 1, "token_type_ids": 1, "position_ids": -1}
# Callers hand these down, but neither a decoder nor the attentions that we allow read them.
_UNREAD = frozenset(
    ["labels", "shift_labels", "num_items_in_batch", "logits_to_keep", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"]
)


@dataclass
class Cutter:
    model: nn.Module
    decoder: PreTrainedModel  # of a vision-language model, the part that takes text
    group: Group
    device: Device
    verdicts: Verdicts
    counts_real_tokens: bool = False  # whether a token's position is the number of real ones before it, or its column
    separates_packed: bool = True  # whether positions that start again keep examples apart, if there is no mask

    @contextmanager
    def cutting(self, foreign: list[Foreign]) -> Iterator[None]:
        """Spans a step, with its backward pass. `foreign` is the code that runs in it."""
        watched = bool(Code.of(foreign, self.decoder, False).readers)
        with trading_heads(self.decoder), intercept_forward(self.decoder, partial(self._call, watched)):
            yield

    @torch.compiler.disable(recursive=False)
    def _call(self, watched: bool, forward: Forward, /, *positional: object, **keywords: object) -> object:
        call = by_keyword(self.decoder, positional, keywords)
        try:
            self._check(call, watched)
        except UnsuitableError as reason:
            self.verdicts.say(
                f"{OPTION} does not cut a call when {reason}, so each rank computes all of its positions."
            )
            return forward(*positional, **keywords)
        return self.run(forward, call, embeds_first=bool(self.check_code().on_embedding))

    @torch.compiler.disable
    def _check(self, call: Call, watched: bool) -> None:
        """Raises UnsuitableError. `watched` says that code which we do not know gets the outputs."""
        for name, value in call.items():
            known = name in _PER_POSITION or name in _UNREAD or name == "attention_mask"
            if not (known or value is None or isinstance(value, int | float | str)):
                raise UnsuitableError(f"the decoder is called with {name}")
        if setting(self.decoder, call, "output_attentions"):
            raise UnsuitableError("it has output_attentions=True")
        if watched and self._keeps_cache(call):
            raise UnsuitableError("it has use_cache=True (pass use_cache=False if you can)")
        mask, positions = call.get("attention_mask"), call.get("position_ids")
        if mask is None and getattr(positions, "ndim", 2) != 2:
            raise UnsuitableError("it has positions on several axes and no attention mask")
        for part in mask.values() if isinstance(mask, dict) else [mask]:
            rows, length = _tokens(call).shape[:2]
            if isinstance(part, torch.Tensor) and part.shape[1:] not in ((length,), (1, length, length)):
                raise UnsuitableError(f"its mask has shape {list(part.shape)} for {rows} x {length} tokens")

    def _keeps_cache(self, call: Call) -> bool:
        recomputes = self.decoder.is_gradient_checkpointing and self.decoder.training and torch.is_grad_enabled()
        return bool(setting(self.decoder, call, "use_cache")) and not recomputes

    @torch.compiler.disable
    def check_code(self) -> Code:
        """Asked at each call, as a loss or an adapter may attach hooks for the length of one."""
        code = Code.of(find_foreign(self.model), self.decoder, False)
        for found in code.in_blocks:
            if found.origin.startswith("peft."):  # an adapter starts at zero, so no check by numbers can clear it
                raise ValueError(
                    f"{OPTION}={self.group.size} cannot be used: {found.description}, which may need other positions "
                    f"than this rank's. Use another kind of adapter, or drop {OPTION}."
                )
        if code.in_blocks:
            self.verdicts.say(
                f"{OPTION} is on as asked, although {code.in_blocks[0].description}, which sees only this rank's "
                "positions. If that code compares or sums positions, its result differs from one process's."
            )
        return code

    def run(self, forward: Forward, call: Call, embeds_first: bool = False) -> object:
        with ExitStack() as stack:
            rows, own = self._cut(call, stack)
            if embeds_first and call.get("input_ids") is not None:
                stack.enter_context(self._embedding_first(_tokens(call)))
            outputs = forward(**own)
        return self._gathered(outputs, len(_tokens(call)), rows.length)

    @torch.compiler.disable
    def _cut(self, call: Call, during_call: ExitStack) -> tuple[Rows, Call]:
        tokens, mask, group = _tokens(call), call.get("attention_mask"), self.group
        # A loss may have changed the batch since it was compared. Embeddings can differ in their last bits.
        group.require_same(repr(tokens.shape) + ("" if tokens.is_floating_point() else fingerprint(tokens.cpu())))
        visibility = self._visibility(call)
        rows = Rows(group, visibility, self.device.to_device(visibility), self.device.takes_any_shape)
        positions = cast(torch.Tensor | None, call.get("position_ids"))
        if positions is None:
            real = rows.on_device.attended
            columns = torch.arange(rows.length, device=real.device)[None]
            positions = real.cumsum(1) * real - 1 if self.counts_real_tokens else columns
        whole = call | {"position_ids": positions, "use_cache": False}
        own = whole | {
            name: group.cut(value, dim)
            for name, dim in _PER_POSITION.items()
            if isinstance(value := whole.get(name), torch.Tensor)
        }
        if isinstance(mask, dict):  # for each kind of layer, from the model around the decoder
            own["attention_mask"] = {
                kind: LayerMask(rows, cast(Rule, causal_mask_function), dense=mask[kind]) for kind in mask
            }
        else:  # with a mask, the model leaves it to `rows` to tell examples apart
            own["attention_mask"] = tokens.new_ones((len(tokens), group.share(rows.length)), dtype=torch.long)
            rows.dense = mask if isinstance(mask, torch.Tensor) and mask.ndim == 4 else None
        during_call.enter_context(on_cut_rows(rows))
        for rotary in rotaries_that_follow_length(self.decoder):
            during_call.enter_context(intercept_forward(rotary, partial(_with_last_position, rotary, positions.max())))
        return rows, own

    def _visibility(self, call: Call) -> Visibility:
        mask, positions, shape = call.get("attention_mask"), call.get("position_ids"), _tokens(call).shape[:2]
        if isinstance(mask, Visibility):  # from our own packing
            return mask
        if isinstance(mask, torch.Tensor) and mask.ndim == 2:
            return Visibility.of(mask.cpu().bool())
        if (
            mask is None
            and isinstance(positions, torch.Tensor)
            and self.separates_packed
            and not self._keeps_cache(call)
        ):
            return Visibility.of_packed(positions.cpu().expand(shape))
        return Visibility.of(torch.ones(shape, dtype=torch.bool))

    @contextmanager
    def _embedding_first(self, input_ids: torch.Tensor) -> Iterator[None]:
        """The embedding's hooks get whole rows. NEFTune's noise depends on their length."""
        embedding = self.decoder.get_input_embeddings()
        with (
            embedding.register_forward_pre_hook(lambda _, given: (input_ids, *given[1:]), prepend=True),
            embedding.register_forward_hook(lambda _, given, output: self.group.cut(output)),
        ):
            yield

    @torch.compiler.disable
    def _gathered(self, outputs: object, rows: int, length: int) -> object:
        width, done = self.group.share(length), dict[torch.Tensor, torch.Tensor]()

        def gather(name: str, own: torch.Tensor) -> torch.Tensor:
            if own.ndim == 2 and len(own) == rows * width:  # a router's logits
                return self.group.gather(own.unflatten(0, (rows, width)), length).flatten(0, 1)
            if own.shape[:2] != (rows, width):
                raise ValueError(f"{OPTION} cannot join the decoder's output {name[1:]}. Do not ask for it.")
            if own not in done:  # the last hidden state may come twice
                done[own] = self.group.gather(own, length)
            return done[own]

        return map_outputs(outputs, gather)


def _tokens(call: Call) -> torch.Tensor:
    return cast(torch.Tensor, call["inputs_embeds"] if call.get("input_ids") is None else call["input_ids"])


def rotaries_that_follow_length(model: nn.Module) -> list[nn.Module]:
    """They pick their frequencies by the largest position that they are given."""
    kinds = {module: str(vars(module).get("rope_type")) for module in model.modules()}
    return [module for module, kind in kinds.items() if "dynamic" in kind or "longrope" in kind]


def _with_last_position(
    rotary: nn.Module, last: torch.Tensor, forward: Forward, /, *positional: object, **keywords: object
) -> object:
    call = by_keyword(rotary, positional, keywords)
    own = cast(torch.Tensor, call["position_ids"])
    tables = forward(**call | {"position_ids": torch.cat([own, last.expand_as(own[..., :1])], -1)})
    return map_outputs(tables, lambda _, table: table[..., :-1, :].contiguous())
