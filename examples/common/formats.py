"""Recognise the format of a data set by its columns."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from .data import spelling

QUESTIONS, ANSWERS = ("instruction", "prompt", "question"), ("output", "response", "completion", "answer")
# The parts that a format may have, and the usual names of their columns.
CHAT = {
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "options": ("chat_template_kwargs",),
}
ASKED = {"context": ("input", "context"), "history": ("history",), **CHAT}
RATED = {"label": ("kto_tag", "label")}  # in KTO's data, false marks an answer to avoid
CONVERSATIONS = ("messages", "conversations")
TITLES = {
    ("instruction", "output"): "Alpaca",
    ("instruction", "response"): "Dolly",
}


@dataclass(frozen=True)
class Format:
    title: str
    needs: dict[str, str]  # the column of each part that it must have
    takes: dict[str, tuple[str, ...]]
    verbatim: bool = False  # text is used as it stands, as TRL does

    def columns(self, present: Iterable[str]) -> dict[str, str] | None:
        """The column of each part as the data spells it, or None if this is not the data's format."""
        present = list(present)
        found = {part: spelling(name, present) for part, name in self.needs.items()}
        if not all(found.values()):
            return None
        for part, names in self.takes.items():
            free = [column for column in present if column not in found.values()]
            found.setdefault(part, next(filter(None, (spelling(name, free) for name in names)), None))
        return {part: column for part, column in found.items() if column}

    def without(self, *parts: str) -> "Format":
        return replace(self, takes={part: names for part, names in self.takes.items() if part not in parts})


def exchange(question: str, answer: str) -> Format:
    title = TITLES.get((question, answer), f"{question} and {answer}")
    verbatim = (question, answer) == ("prompt", "completion")
    return Format(title, {"prompt": question, "answer": answer}, ASKED | RATED, verbatim)


def plain_text(column: str) -> Format:
    return Format("plain text", {"text": column}, {})


def pairs_after(prompt: str) -> Format:
    needs = {"prompt": prompt, "answer": "chosen", "rejected": "rejected"}
    return Format("preference pairs", needs, ASKED, verbatim=prompt == "prompt")


MESSAGES = Format("OpenAI messages", {"turns": "messages"}, CHAT | RATED)
SHAREGPT = Format("ShareGPT", {"turns": "conversations"}, CHAT | RATED)
EXCHANGES = [exchange(question, answer) for question in QUESTIONS for answer in ANSWERS]
IMPLIED_PAIRS = Format("preference pairs, prompt implied", {"answer": "chosen", "rejected": "rejected"}, CHAT, True)
PAIR_PROMPTS = ("prompt", "conversations", "messages", "instruction", "question", "query", "input")
PAIRS = [*map(pairs_after, PAIR_PROMPTS), IMPLIED_PAIRS]
ANSWERED = [MESSAGES, SHAREGPT, *PAIRS, *EXCHANGES]
UNANSWERED = [Format("prompts", {"prompt": name}, ASKED, verbatim=name == "prompt") for name in QUESTIONS]


def recognise(
    formats: list[Format], present: list[str], ends_with_answer: Callable[[str], bool]
) -> tuple[Format, dict[str, str]] | None:
    """The first of the formats that the columns fit."""
    has_pairs = IMPLIED_PAIRS.columns(present)
    for candidate in formats:
        if columns := candidate.columns(present):
            # Beside `chosen` and `rejected`, a conversation that is still open is their prompt.
            if has_pairs and "turns" in columns and not ends_with_answer(columns["turns"]):
                continue
            return candidate, columns
    return None
