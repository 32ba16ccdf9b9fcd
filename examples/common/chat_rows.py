"""The reader of all chat examples: it recognises a split's format, converts each row, and says what it did."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from datasets import Dataset, Features, Value
from transformers import PreTrainedTokenizerBase

from .arguments import logger
from .cells import is_blank, restored
from .chat import Template
from .data import NUMBER, BadRow
from .formats import ASKED, IMPLIED_PAIRS, Format, recognise
from .read_row import Example, read_row
from .turns import is_transcript, read_turns

NOTES, DROPPED = "__notes__", "__dropped__"


class Dropped(Exception):
    """Raised by a conversion for a row that has nothing to learn. Its text is the note under which it is counted."""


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
        self.verbatim = self.format.verbatim and not self.columns.keys() & (ASKED.keys() - {"tools", "options"})
        # Whole conversations in one string name their speakers, so they are turns to a chat model.
        spoken = self.format is IMPLIED_PAIRS and is_transcript(str(self.cells(0)[self.columns["answer"]]))
        templated = prefer_template and bool(tokenizer.chat_template) and (spoken or not self.verbatim)
        self.as_turns = chat_prompt or templated

    def cells(self, index: int) -> dict[str, object]:
        [row] = self.raw[index].to_pylist()
        return {name: restored(cell, self.rows.features[name]) for name, cell in row.items()}

    def ends_with_answer(self, column: str) -> bool:
        with suppress(BadRow, IndexError):
            return read_turns(self.cells(0)[column])[-1]["role"] == "assistant"
        return False

    def example(self, cells: dict[str, object]) -> Example:
        if all(is_blank(cells[self.columns[part]]) for part in self.format.needs):
            filled = [name for name in self.present if not is_blank(cells[name])]
            if other := recognise(self.formats, filled, lambda _: True):
                formats = f"its format is {other[0].title}, and that of others is {self.format.title}"
                raise BadRow(f"{formats}. Give all rows the same format.")
            raise Dropped("blank rows dropped")
        parts = {part: cells[column] for part, column in self.columns.items()}
        return read_row(parts, verbatim=self.verbatim, as_turns=self.as_turns)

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
        used = [column for part, column in self.columns.items() if part not in unread]
        logger.info("%s: the format is %s, in the columns %s.", self.split, self.format.title, used)
        if self.verbatim and self.tokenizer.chat_template and not any(e.is_chat for e in islice(self.examples(), 1)):
            logger.warning("%s: the text is used as it stands. --chat_prompt puts it in the chat template.", self.split)
        if unused := [name for name in self.present if name not in used]:
            logger.warning("%s: the columns %s are not used.", self.split, unused)
