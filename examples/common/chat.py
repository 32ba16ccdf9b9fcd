"""Write a conversation with the tokenizer's chat template, and find a turn's tokens in it."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from .data import BadRow
from .turns import WRITTEN_CALLS, WRITTEN_TOOLS, Turn

MARKER = "\ue000answer\ue000"  # private-use characters, so no template holds it
REASONING = ("reasoning_content", "reasoning", "thinking")
SAID = ("content", *REASONING, WRITTEN_CALLS)
# The reader deals with these itself, or they only tie a tool's reply to its call.
KNOWN = {"role", "content", *REASONING, "tool_calls", "weight", "tool_call_id", "name"}
Render = Callable[[list[Turn]], str]


@dataclass
class Template:
    """The tokenizer's template, with one row's tools and options."""

    tokenizer: PreTrainedTokenizerBase
    tools: list[dict[str, object]] = field(default_factory=list)
    options: dict[str, object] = field(default_factory=dict)

    def __call__(self, turns: list[Turn], **changes: object) -> str:
        if not self.tokenizer.chat_template:
            raise SystemExit(
                f"{self.tokenizer.name_or_path} has no chat template, which conversations, tools and --chat_prompt "
                "need. Use a chat model, or give run_lora_clm.py its tokenizer as --tokenizer_name."
            )
        settings = {"tools": self.tools or None, **self.options, **changes, "tokenize": False}
        try:
            return self.tokenizer.apply_chat_template(turns, **settings)
        except (TemplateError, TypeError) as error:
            raise BadRow(f"the chat template refuses it ({error}). Correct or remove the row.") from error

    def fitted(self, turns: list[Turn]) -> list[Turn]:
        """The turns, with their calls' arguments as JSON text if the template takes nothing else."""
        if not any("tool_calls" in turn for turn in turns):
            return turns
        try:
            self(turns)
        except BadRow:
            turns = deepcopy(turns)
            for function in (call["function"] for turn in turns for call in turn.get("tool_calls", ())):
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return turns

    def omissions(self, turns: list[Turn]) -> set[str]:
        """What the template does not write. Without a tool call, the rest of a conversation makes no sense."""
        text, omitted = self(turns), set()
        if self.tools and self(turns, tools=None) == text:
            omitted.add("tools")
        for index, turn in enumerate(turns):
            if "tool_calls" in turn and MARKER not in self(marked(turns, index)):
                raise BadRow(f"the chat template leaves out the tool call of turn {index + 1}. Use a model with tools.")
            if WRITTEN_CALLS in turn and self.ignores(WRITTEN_CALLS, turns, text, [index]):
                raise BadRow(
                    f"the chat template leaves out the `{WRITTEN_CALLS}` of turn {index + 1}. "
                    "Write them as `tool_calls`, or use a model whose template has that key."
                )
            thought = turn["content"].rpartition("</think>")[0].rpartition("<think>")[2].strip()
            if turn["role"] == "assistant" and thought not in text:
                omitted.add("reasoning")
            for key in ("content", *REASONING):
                written = str(turn.get(key, "")).strip() in text
                if not written and MARKER not in self([*turns[:index], {**turn, key: MARKER}, *turns[index + 1 :]]):
                    omitted.add("reasoning" if key in REASONING else f"text of the role {turn['role']}")
        for key in {key for turn in turns for key in turn} - KNOWN:
            if self.ignores(key, turns, text, range(len(turns))):
                omitted.add("tools" if key == WRITTEN_TOOLS else f"the key `{key}` of a turn")
        return omitted

    def ignores(self, key: str, turns: list[Turn], text: str, places: Sequence[int]) -> bool:
        """Whether `text` stays the same when the turns in those places lose the key."""
        with suppress(BadRow):
            return self([without(turn, [key]) if at in places else turn for at, turn in enumerate(turns)]) == text
        return False


def without(turn: Turn, keys: Sequence[str]) -> Turn:
    return Turn(**{key: value for key, value in turn.items() if key not in keys})


def encode_chat(
    turns: list[Turn], tokenizer: PreTrainedTokenizerBase, render: Render, wanted: Iterable[int]
) -> tuple[list[int], list[bool]]:
    """The tokens, and for each whether it is part of a wanted turn or the token that ends one."""
    text = render(turns)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    ids, spans = encoded["input_ids"], encoded["offset_mapping"]
    added, chosen = tokenizer.added_tokens_decoder, set()

    def next_token(place: int) -> int | None:
        """The first from there on that is not white space."""
        return next((at for at, (first, last) in enumerate(spans) if first >= place and text[first:last].strip()), None)

    def is_special(at: int | None) -> bool:
        return at is not None and ids[at] in added and added[ids[at]].special

    for index in wanted:
        if "tool_calls" in turns[index]:
            start, end = call_span(turns, index, text, render)
            start, end = answer_start(turns, index, text, render, start), len(text[:end].rstrip())
            inside = [at for at, (_, last) in enumerate(spans) if start < last <= end]
            # Some templates end a call with nothing but the token that opens the tool's reply.
            is_open = not any(map(is_special, inside[-1:])) and is_special(next_token(end))
        elif any(str(turns[index].get(key, "")).strip() for key in SAID):
            start, end = text_span(turns, index, text, render)
            start = answer_start(turns, index, text, render, start)
            inside = [at for at, (first, last) in enumerate(spans) if first < end and last > start]
            is_open = (after := next_token(end)) is not None and ids[after] in added
        else:
            continue
        chosen.update(inside, [next_token(end)] if is_open else [])
    return ids, [at in chosen for at in range(len(ids))]


def text_span(turns: list[Turn], index: int, text: str, render: Render) -> tuple[int, int]:
    # Few templates mark their answers, and some write a turn differently when it is the last. So one answer is
    # swapped for a marker in the whole conversation, and the answer is what differs.
    bare = without(turns[index], SAID) | {"content": MARKER}
    before, marker, after = render([*turns[:index], bare, *turns[index + 1 :]]).partition(MARKER)
    if not marker:
        raise BadRow(f"the chat template leaves out turn {index + 1}. Remove it, or use another model.")
    return shared_start(text, before), len(text) - shared_start(text[::-1], after[::-1])


def call_span(turns: list[Turn], index: int, text: str, render: Render) -> tuple[int, int]:
    """A call cannot be swapped for text, because the template may need it to write the tool's reply.

    So the turn begins where a plain answer would, and ends where the conversation would if it stopped there.
    """

    def agreement(short: list[Turn], anchor: int) -> int:
        other = render(short)
        here, there = place_of(anchor, turns, text, render), place_of(anchor, short, other, render)
        return here + shared_start(text[here:], other[there:])

    plain = Turn(role="assistant", content=MARKER)
    return agreement([*turns[:index], plain], index - 1), agreement(turns[: index + 1], index)


def answer_start(turns: list[Turn], index: int, text: str, render: Render, start: int) -> int:
    """The model writes all that follows the generation prompt, such as Qwen3's `<think>`, so that is learnt too."""
    if not (isinstance(render, Template) and index and turns[index]["role"] == "assistant"):
        return start
    with suppress(BadRow):  # a template may refuse the shorter conversation
        before, prompting = turns[:index], partial(render, add_generation_prompt=True)
        prompt = prompting(before)
        if prompt != text[:start] and prompt != render(before, add_generation_prompt=False):
            here, there = place_of(index - 1, turns, text, render), place_of(index - 1, before, prompt, prompting)
            if text.startswith(prompt[there:], here):
                return min(start, here + len(prompt) - there)
    return start


def place_of(index: int, turns: list[Turn], text: str, render: Render) -> int:
    """Where a turn is in the text. Comparing from there on passes over what the template changes further up."""
    return shared_start(text, render(marked(turns, index))) if index >= 0 else 0


def marked(turns: list[Turn], index: int) -> list[Turn]:
    """With the marker as the name in one turn's last call, or else as its text."""
    turn = deepcopy(turns[index])
    if "tool_calls" in turn:
        turn["tool_calls"][-1]["function"]["name"] = MARKER
    else:
        turn["content"] = MARKER
    return [*turns[:index], turn, *turns[index + 1 :]]


def shared_start(one: Sequence[object], other: Sequence[object]) -> int:
    differences = (at for at, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return next(differences, min(len(one), len(other)))
