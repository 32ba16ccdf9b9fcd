"""Turn a row of any format into an `Example`."""

import re
from dataclasses import dataclass, field, replace

from .cells import is_blank
from .chat import shared_start
from .data import BadRow
from .turns import (
    WRITTEN_CALLS,
    Turn,
    from_json,
    is_transcript,
    is_written_turns,
    read_tools,
    read_turns,
    transcript_turns,
)

Said = str | list[Turn]


@dataclass(frozen=True)
class Example:
    """Either all text, ready for the tokenizer, or all turns, for the chat template.

    Plain text and a whole conversation are answers with an empty prompt.
    """

    prompt: Said
    answer: Said
    rejected: Said = ""
    history: list[tuple[str, str]] = field(default_factory=list)  # earlier prompts and answers, where these are text
    tools: list[dict[str, object]] = field(default_factory=list)
    options: dict[str, object] = field(default_factory=dict)  # for the chat template

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, list)

    def whole_prompt(self, end: str) -> Said:
        return self.prompt if self.is_chat else "".join(a + b + end for a, b in self.history) + self.prompt

    def learnt_turns(self) -> list[int]:
        """Places in `prompt + answer`. A prompt's turn is learnt only if its weight says so."""
        return [
            index
            for index, turn in enumerate(self.prompt + self.answer)
            if turn["role"] == "assistant" and turn.get("weight", index >= len(self.prompt))
        ]


def instruction_prompt(instruction: str, context: str = "") -> str:
    """The text that comes before an answer. Prompt the trained model in the same way."""
    input_section = f"### Input:\n{context}\n\n" if context else ""
    return f"### Instruction:\n{instruction}\n\n{input_section}### Response:\n"


def is_framed(cells: dict[str, object]) -> bool:
    """Whether the prompt comes with parts that text used as it stands has no place for."""
    return any(not is_blank(cell) and cell != "[]" for cell in map(cells.get, ("system", "context", "history")))


def read_row(cells: dict[str, object], *, verbatim: bool, as_turns: bool) -> Example:
    """`cells` has a value for each part of the format. Text becomes turns if `as_turns`, or beside other turns."""
    if "text" in cells:
        return Example("", text_of(cells["text"]))
    if "turns" in cells:
        return with_setting(Example([], [] if is_blank(cells["turns"]) else read_turns(cells["turns"])), cells)

    # An instruction and its answer may well be JSON text, so only TRL's own columns and pairs can spell out turns.
    prompt = said(cells.get("prompt"), verbatim or "rejected" in cells)
    spelt = "rejected" in cells or isinstance(prompt, list)
    answer, rejected = said(cells.get("answer"), spelt), said(cells.get("rejected"), spelt)
    if "rejected" in cells and is_blank(answer):
        return Example("", "")
    if "prompt" not in cells or (is_whole(answer) and ("rejected" in cells or isinstance(answer, list))):
        prompt, answer, rejected = split_pair(prompt, answer, rejected)
    elif cells["prompt"] is None and is_blank(cells.get("context")) and not is_blank(answer):
        raise BadRow("it has an answer and no prompt. Write one, or remove the row.")

    has_turns = any(isinstance(part, list) for part in (prompt, answer, rejected))
    if as_turns or has_turns or read_tools(cells.get("tools")):
        asked = prompt_turns(prompt, text_of(cells.get("context")))
        for question, reply in reversed(read_history(cells.get("history"))):
            asked[:0] = [Turn(role="user", content=question), Turn(role="assistant", content=reply, weight=1)]
        example = Example(asked, answer_turns(answer, prompt), answer_turns(rejected, prompt))
        return with_setting(with_open_prompt(example) if "rejected" in cells else example, cells)
    if verbatim and not is_framed(cells):
        return Example(prompt, answer, rejected)
    exchanges = [(instruction_prompt(question), reply) for question, reply in read_history(cells.get("history"))]
    exchanges.append((instruction_prompt(prompt, text_of(cells.get("context"))), answer))
    if not is_blank(cells.get("system")):
        exchanges[0] = (f"{text_of(cells['system'])}\n\n{exchanges[0][0]}", exchanges[0][1])
    return Example(*exchanges[-1], rejected, history=exchanges[:-1])


def with_open_prompt(pair: Example) -> Example:
    """The prompt's column may hold the whole conversation, with one of the two answers at its end."""
    if not (pair.prompt and pair.prompt[-1]["role"] == "assistant"):
        return pair

    def gist(turns: list[Turn]) -> list[tuple[str, list[str], object, object]]:
        return [(t["role"], t["content"].split(), t.get("tool_calls"), t.get(WRITTEN_CALLS)) for t in turns]

    for answer in filter(None, (pair.answer, pair.rejected)):
        if gist(pair.prompt[-len(answer) :]) == gist(answer):
            return replace(pair, prompt=pair.prompt[: -len(answer)])
    raise BadRow("the prompt ends with an answer that is neither `chosen` nor `rejected`. Remove that turn.")


def text_of(cell: object) -> str:
    if isinstance(cell, list | dict | bytes) and not is_blank(cell):
        raise BadRow(f"{cell!r:.80} is not text. Choose a column with text in it.")
    return "" if cell in (None, [], {}) else str(cell)


def said(cell: object, may_be_spelt: bool) -> Said:
    holds_turns = isinstance(cell, list | dict) or (may_be_spelt and is_written_turns(cell))
    return read_turns(cell) if holds_turns and not is_blank(cell) else text_of(cell)


def says_nothing(part: Said) -> bool:
    if isinstance(part, str):
        return is_blank(part)
    spoken = (turn for turn in part if turn["role"] != "system")
    return all(is_blank(turn["content"]) and not turn.keys() & {"tool_calls", WRITTEN_CALLS} for turn in spoken)


def is_whole(answer: Said) -> bool:
    """Whether the answer repeats its prompt."""
    return is_transcript(answer) if isinstance(answer, str) else answer[0]["role"] not in ("assistant", "tool")


def prompt_turns(prompt: Said, context: str) -> list[Turn]:
    if isinstance(prompt, list):
        return list(prompt)
    if is_transcript(prompt) and not context:
        return transcript_turns(prompt.rstrip().removesuffix("Assistant:"))
    return [Turn(role="user", content=f"{prompt}\n\n{context}".strip())]


def answer_turns(answer: Said, prompt: Said) -> list[Turn]:
    if isinstance(answer, list) or is_blank(answer):
        return answer if isinstance(answer, list) else []
    if isinstance(prompt, str) and is_transcript(prompt):
        return transcript_turns(f"Assistant:{answer}")
    return [Turn(role="assistant", content=answer)]


def read_history(cell: object) -> list[tuple[str, str]]:
    pairs = [] if is_blank(cell) else from_json(cell, "a history")
    if not (isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)):
        raise BadRow(f"the history {cell!r:.80} is not understood. Give a list of [question, answer] pairs.")
    return [(text_of(question), text_of(answer)) for question, answer in pairs]


def with_setting(example: Example, cells: dict[str, object]) -> Example:
    """Add the system prompt, the tools and the template's options, which have columns of their own."""
    options = {} if is_blank(cells.get("options")) else from_json(cells["options"], "an object")
    if not isinstance(options, dict):
        raise BadRow(f"`chat_template_kwargs` is {options!r:.80}. Give an object.")
    example = replace(example, tools=read_tools(cells.get("tools")), options=options)

    system, part = text_of(cells.get("system")), "prompt" if example.prompt else "answer"
    turns = getattr(example, part)
    if is_blank(system) or not turns:
        return example
    if turns[0]["role"] != "system":
        return replace(example, **{part: [Turn(role="system", content=system), *turns]})
    if turns[0]["content"].strip() != system.strip():
        raise BadRow("the column and the first turn give two different system prompts. Remove one.")
    return example


def split_pair(stated: Said, chosen: Said, rejected: Said) -> tuple[Said, Said, Said]:
    """The prompt that both begin with, and what is left of each.

    TRL's `extract_prompt` cuts wherever they first differ, which may be inside a word or inside the answers.
    """
    if is_blank(rejected):
        rejected = chosen[:0]
    if type(chosen) is not type(rejected):
        raise BadRow("one of `chosen` and `rejected` is text, and the other is turns. Write both in the same way.")
    other = rejected or chosen
    if isinstance(chosen, list):
        cut = shared_start(chosen, other)
        while cut and chosen[cut - 1]["role"] == "assistant":
            cut -= 1
        asked = any(turn["role"] == "user" for turn in chosen[:cut])
    else:
        shared = chosen[: shared_start(chosen, other)]
        # A space stays with the word after it, as in a tokenizer.
        ends = re.finditer(r"\n\nAssistant:" if is_transcript(chosen) else r"\S(?=\s)", shared)
        asked = cut = max((end.end() for end in ends), default=0)
    if not asked:
        raise BadRow("`chosen` and `rejected` do not begin with the same prompt. Give both one, or add a `prompt`.")
    prompt = chosen[:cut]
    # Where the prompt's column holds the whole chosen conversation, its answer is rightly missing here.
    questions = [turn for turn in stated if turn["role"] != "assistant"] if isinstance(stated, list) else stated
    if not all(part in " ".join(words(prompt)) for part in words(questions)):
        raise BadRow("`chosen` and `rejected` begin with another prompt than the row states. Remove its column.")
    return prompt, chosen[cut:], rejected[cut:]


def words(said: Said) -> list[str]:
    """Each turn's text, with single spaces."""
    texts = [said] if isinstance(said, str) else [turn["content"] for turn in said]
    return [" ".join(text.split()) for text in texts]
