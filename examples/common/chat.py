"""Write a conversation with the tokenizer's chat template, and find the assistant's tokens in it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

MARKER = "\ue000answer\ue000"  # private-use characters, so no template holds it


def encode_chat(
    messages: Any, tokenizer: PreTrainedTokenizerBase, render: Callable[[list[dict[str, Any]]], str] | None = None
) -> tuple[list[int], list[bool]]:
    """The tokens, and for each whether it is part of an assistant's answer or the token that ends one.

    `render` writes the turns in place of the tokenizer's template.
    """
    render = render or partial(rendered, tokenizer=tokenizer)
    turns = checked_turns(messages)
    text = render(turns)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    ids, spans = encoded["input_ids"], encoded["offset_mapping"]
    chosen, special = [False] * len(ids), tokenizer.added_tokens_decoder
    for index, turn in enumerate(turns):
        if turn["role"] != "assistant" or not turn["content"].strip():
            continue
        # Few templates mark their answers, and some write a turn differently when it is the last. So one answer is
        # swapped for a marker in the whole conversation, and the answer is what differs.
        marked = render([*turns[:index], {**turn, "content": MARKER}, *turns[index + 1 :]])
        before, marker, after = marked.partition(MARKER)
        if not marker:
            raise ValueError(f"the chat template leaves out turn {index + 1}")
        start, end = shared_start(text, before), len(text) - shared_start(text[::-1], after[::-1])
        for at, (first, last) in enumerate(spans):
            if first < end:
                chosen[at] |= last > start
            elif ids[at] in special and text[first:last].strip():
                chosen[at] = True
                break
            elif text[first:last].strip():
                break
    return ids, chosen


def shared_start(one: str, other: str) -> int:
    differences = (at for at, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return next(differences, min(len(one), len(other)))


def checked_turns(messages: Any) -> list[dict[str, Any]]:
    if not isinstance(messages, list):
        raise ValueError(f"{messages!r:.60} is not a list of turns")
    turns = []
    for message in messages:
        # A key that only some turns have is None in the others, and templates test for its presence.
        items = message.items() if isinstance(message, dict) else ()
        turn = {key.strip().lower(): value for key, value in items if value is not None}
        if not (isinstance(turn.get("role"), str) and isinstance(turn.get("content"), str)):
            raise ValueError(f"the turn {message!r:.80} lacks a `role` or a text `content`")
        turn["role"] = turn["role"].strip().lower()
        if turn["role"] not in ("system", "developer", "user", "assistant", "tool"):
            raise ValueError(f"the role `{turn['role']}` is not system, developer, user, assistant or tool")
        turns.append(turn)
    return turns


def rendered(turns: list[dict[str, Any]], tokenizer: PreTrainedTokenizerBase) -> str:
    try:
        return tokenizer.apply_chat_template(turns, tokenize=False)
    except TemplateError as error:
        raise ValueError(f"the chat template refuses it ({error})") from error
