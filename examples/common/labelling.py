"""Turn an `Example` into tokens, and label those that are learnt."""

from datasets import Features, Sequence, Value
from transformers import PreTrainedTokenizerBase

from .chat import Template, encode_chat
from .data import UNLABELLED
from .read_row import Example

TOKENS = Features(input_ids=Sequence(Value("int64")), labels=Sequence(Value("int64")))
Marked = tuple[list[int], list[bool]]


def labelled(ids: list[int], learnt: list[bool]) -> dict[str, list[int]]:
    return {"input_ids": ids, "labels": [id if keep else UNLABELLED for id, keep in zip(ids, learnt, strict=True)]}


def mark_answers(example: Example, tokenizer: PreTrainedTokenizerBase) -> Marked:
    """Each answer is learnt, with the token that ends it."""
    if example.is_chat:
        template = Template(tokenizer, example.tools, example.options)
        return encode_chat(example.prompt + example.answer, tokenizer, template, example.learnt_turns())
    ids, learnt = [], []
    for number, (prompt, answer) in enumerate([*example.history, (example.prompt, example.answer)]):
        asked, said = tokenizer.encode(prompt, add_special_tokens=not number), ended(answer, tokenizer)
        ids += asked + said
        learnt += [False] * len(asked) + [True] * len(said)
    return ids, learnt


def mark_after_prompt(example: Example, tokenizer: PreTrainedTokenizerBase) -> Marked:
    """The template writes the prompt alone, as it does for generation, and the answer's text follows."""
    template = Template(tokenizer, example.tools, example.options | {"add_generation_prompt": True})
    earlier = [index for index in example.learnt_turns() if index < len(example.prompt)]
    ids, learnt = encode_chat(example.prompt, tokenizer, template, earlier)
    said = ended(example.answer[0]["content"], tokenizer)
    return ids + said, learnt + [True] * len(said)


def mark_all(example: Example, tokenizer: PreTrainedTokenizerBase) -> Marked:
    """Everything is learnt but the turns of weight 0."""
    if not example.is_chat:
        ids, _ = mark_answers(example, tokenizer)
        return ids, [True] * len(ids)
    turns, template = example.prompt + example.answer, Template(tokenizer, example.tools, example.options)
    unwanted = [index for index, turn in enumerate(turns) if turn.get("weight") == 0]
    ids, left_out = encode_chat(turns, tokenizer, template, unwanted)
    return ids, [not out for out in left_out]


def ended(answer: str, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return tokenizer.encode(answer, add_special_tokens=False) + end
