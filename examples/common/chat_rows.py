"""The reader of all chat examples: it recognises a split's format, converts each row, and says what it did."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice

from datasets import Dataset, Features, Value
from transformers import PreTrainedTokenizerBase

from .arguments import logger
from .cells import is_blank, restored
from .chat import Template
from .data import NUMBER, BadRow
from .formats import IMPLIED_PAIRS, Format, recognise
from .read_file import folded
from .read_row import Example, is_framed, read_row
from .turns import is_transcript, is_written_turns, read_turns

NOTES, DROPPED = "__notes__", "__dropped__"
ZERO = ("0", "0.0")


class Dropped(Exception):
    """Raised by a conversion for a row that has nothing to learn. Its text is the note under which it is counted."""


def spelt(label: object) -> str:
    """The same for a JSON value and for a table's cell."""
    return str(label).strip().lower()


def may_be_prompt(cell: object) -> bool:
    return isinstance(cell, str | list | dict) and any(map(str.isalpha, str(cell)))


class ChatRows:
    """One split. `lacking` ends the message for columns that fit none of the formats.

    Text is written with the chat template if `chat_prompt`; an instruction also if `prefer_template` and there is one.
    """

    def __init__(
        self,
        rows: Dataset,
        split: str,
        formats: list[Format],
        tokenizer: PreTrainedTokenizerBase,
        *,
        lacking: str,
        chat_prompt: bool = False,
        prefer_template: bool = False,
    ) -> None:
        self.rows, self.split, self.formats, self.tokenizer = rows, split, formats, tokenizer
        self.raw = rows.with_format("arrow")  # `datasets` would decode JSON itself, and round its numbers
        self.present = [name for name in rows.column_names if name != NUMBER]
        if not (found := recognise(formats, self.present, self.ends_with_answer)):
            raise SystemExit(f"The {split} data has the columns {self.present} and lacks {lacking}")
        self.format, self.columns = found
        # Of two names for an optional part, one that has only nulls gives way.
        needed = [self.columns[part] for part in self.format.needs]
        filled = [name for name in self.present if name in needed or rows.data[name].null_count < len(rows.data)]
        self.columns |= self.format.columns(filled)
        parts = (self.parts(self.cells(index)) for index in range(len(rows)))
        self.first = next((each for each in parts if not self.is_empty(each)), {})
        self.verbatim = self.format.verbatim and not is_framed(self.first)
        # Whole conversations in one string name their speakers, so they are turns to a chat model.
        self.implied = self.format.needs == IMPLIED_PAIRS.needs
        spoken = self.implied and is_transcript(str(self.first.get("answer")))
        templated = prefer_template and bool(tokenizer.chat_template)
        self.always_turns = chat_prompt or (templated and spoken)
        self.as_turns = self.always_turns or (templated and not self.verbatim)

    def cells(self, index: int) -> dict[str, object]:
        [row] = self.raw[index].to_pylist()
        return {name: restored(cell, self.rows.features[name]) for name, cell in row.items()}

    def parts(self, cells: dict[str, object]) -> dict[str, object]:
        return {part: cells[column] for part, column in self.columns.items()}

    def is_empty(self, parts: dict[str, object]) -> bool:
        return all(is_blank(parts[part]) for part in self.format.needs)

    def ends_with_answer(self, column: str) -> bool:
        with suppress(BadRow, IndexError):
            return read_turns(self.cells(0)[column])[-1]["role"] == "assistant"
        return False

    def example(self, cells: dict[str, object]) -> Example:
        parts = self.parts(cells)
        if self.is_empty(parts):
            filled = [name for name in self.present if not is_blank(cells[name])]
            if other := recognise(self.formats, filled, lambda _: True):
                formats = f"its format is {other[0].title}, and that of others is {self.format.title}"
                raise BadRow(f"{formats}. Give all rows the same format.")
            raise Dropped("blank rows dropped")
        self.check_label(parts.get("label"))
        self.check_framing(parts)
        if self.implied:
            self.check_no_other_prompt(cells)
        return read_row(parts, verbatim=self.format.verbatim, as_turns=self.as_turns)

    def check_label(self, label: object) -> None:
        """In KTO's data, it marks answers to avoid. In other data, a column of that name may be a class."""
        if (label := spelt(label)) not in ("false", *ZERO):
            return
        name = self.columns["label"]
        is_kto = self.format.verbatim or "turns" in self.columns or folded(name) == "kto_tag"
        if label == "false" and is_kto:
            raise Dropped(f"dropped with a false `{name}`")
        if label == "false" or (is_kto and self.has_two_labels):
            raise BadRow(
                f"`{name}` is {label}, which may mark an answer to avoid. "
                "If it does, remove such rows. If it does not, rename the column."
            )

    @cached_property
    def has_two_labels(self) -> bool:
        labels = (spelt(restored(label, None)) for label in self.raw[self.columns["label"]].to_pylist())
        return all(label in (*ZERO, "1", "1.0", "none", "") for label in labels)

    def check_framing(self, parts: dict[str, object]) -> None:
        """A model should not see some prompts bare and others under headings or in the template."""
        differs = self.format.verbatim and not self.always_turns and is_framed(parts) != is_framed(self.first)
        if differs and not read_row(parts, verbatim=True, as_turns=False).is_chat:
            raise BadRow(
                "of this row and the first, only one has a system prompt, an input or a history, so their text would "
                "be written in two ways. Pass --chat_prompt, or give the prompt in a column `question`."
            )

    def check_no_other_prompt(self, cells: dict[str, object]) -> None:
        """Two answers often begin with the same words, which would pass for their prompt."""
        chosen = cells[self.columns["answer"]]
        if not isinstance(chosen, str) or is_transcript(chosen) or is_written_turns(chosen):
            return
        unused = (name for name in self.present if name not in self.columns.values())
        if others := [name for name in unused if may_be_prompt(cells[name])]:
            raise BadRow(
                f"no column is known as the prompt, and it may be in one of {others}. Rename that one to `question`, "
                "or remove them if `chosen` and `rejected` begin with the prompt."
            )

    def examples(self) -> Iterator[Example]:
        """For a look ahead. It passes over the rows that `convert` will drop or refuse."""
        for index in range(len(self.rows)):
            with suppress(BadRow, Dropped):
                if (example := self.example(self.cells(index))).prompt or example.answer:
                    yield example

    def fitted(self, example: Example) -> tuple[Example, set[str]]:
        """The example as the chat template takes it, and what the template leaves out of it."""
        if not example.is_chat:
            return example, set()
        template, cut = Template(self.tokenizer, example.tools, example.options), len(example.prompt)
        chosen, rejected = (
            template.fitted(example.prompt + answer) for answer in (example.answer, example.rejected or [])
        )
        omitted = template.omissions(chosen) if chosen else set()
        omitted |= template.omissions(rejected) if example.rejected else set()
        return replace(example, prompt=chosen[:cut], answer=chosen[cut:], rejected=rejected[cut:]), omitted

    def convert(
        self, change: Callable[[Example], dict[str, object]], features: Features
    ) -> tuple[Dataset, Counter[str]]:
        """Each row as `change` returns it, and how many were dropped for each reason."""

        def convert_row(_: object, index: int) -> dict[str, object]:
            cells = self.cells(index)
            try:
                example, omitted = self.fitted(self.example(cells))
                return {**change(example), NOTES: "\n".join(sorted(omitted)), DROPPED: ""}
            except Dropped as reason:
                return {**dict.fromkeys(features), NOTES: "", DROPPED: str(reason)}
            except BadRow as error:
                raise SystemExit(f"In the {self.split} data, row {cells.get(NUMBER, index + 1)}: {error}") from error

        features = Features({**features, NOTES: Value("string"), DROPPED: Value("string")})
        rows = self.rows.map(convert_row, with_indices=True, features=features, remove_columns=self.rows.column_names)
        omitted = Counter(part for notes in rows[NOTES] for part in notes.splitlines())
        for part, count in omitted.items():
            logger.warning("%s: the chat template leaves out %s in %d rows.", self.split, part, count)
        kept = rows.filter(lambda reason: not reason, input_columns=DROPPED).remove_columns([NOTES, DROPPED])
        dropped = Counter(filter(None, rows[DROPPED]))
        if not len(kept):
            counts = "; ".join(f"{count} {reason}" for reason, count in dropped.items())
            raise SystemExit(f"What is to be learnt is blank in every {self.split} row ({counts}). Pass other data.")
        return kept, dropped

    def report(self, unread: tuple[str, ...] = ()) -> None:
        """`unread` names parts of the format that the script has no use for."""
        if spelt(self.first.get("label")) not in ("true", "false"):
            unread += ("label",)
        used = [column for part, column in self.columns.items() if part not in unread]
        logger.info("%s: the format is %s, in the columns %s.", self.split, self.format.title, used)
        if self.verbatim and self.tokenizer.chat_template and not any(e.is_chat for e in islice(self.examples(), 1)):
            logger.warning("%s: the text is used as it stands. --chat_prompt puts it in the chat template.", self.split)
        if unused := [name for name in self.present if name not in used]:
            logger.warning("%s: the columns %s are not used.", self.split, unused)
