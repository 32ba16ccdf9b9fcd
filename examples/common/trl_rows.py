"""Hand the reader's examples to TRL in its own formats, so that TRL tokenizes them as it always does."""

import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

from datasets import Dataset, Features, Json, List, Value
from datasets.features.features import register_feature
from transformers import PreTrainedTokenizerBase

from .chat_rows import ChatRows
from .data import BadRow
from .formats import Format
from .read_row import Example, Said
from .reports import report_rows

Cells = dict[str, object]


@dataclass
class ExactJson(Json):
    """`Json` reads 0.3 in a tool's arguments back as 0.30000000000000004, which the model would learn."""

    _type: str = field(default="ExactJson", init=False, repr=False)

    def decode_example(self, example_data: str | None, token_per_repo_id: object = None) -> object:
        return None if example_data is None else json.loads(example_data)


with warnings.catch_warnings(action="ignore"):  # that it is experimental
    register_feature(ExactJson, "ExactJson")


def trl_reader(
    rows: Dataset,
    split: str,
    formats: list[Format],
    tokenizer: PreTrainedTokenizerBase,
    chat_prompt: bool,
    lacking: str,
) -> ChatRows:
    lacking = f"{lacking} See the formats in docs/data-files.md."
    return ChatRows(rows, split, formats, tokenizer, lacking=lacking, chat_prompt=chat_prompt, prefer_template=True)


def is_chat(reader: ChatRows) -> bool:
    return next((example.is_chat for example in reader.examples()), False)


def to_trl(
    reader: ChatRows, said: list[str], change: Callable[[Example], Cells], more: Features | None = None
) -> Dataset:
    """`change` gives the columns `said`, which hold text or turns, and those in `more`."""
    chat = is_chat(reader)
    features = {name: List(ExactJson()) if chat else Value("string") for name in said} | (more or {})
    if chat:
        features |= {"tools": Value("string"), "chat_template_kwargs": ExactJson()}

    def stored(value: Said) -> str | list[str]:
        return value if isinstance(value, str) else [json.dumps(turn) for turn in value]

    def convert(example: Example) -> Cells:
        cells = change(example)
        if example.is_chat != chat:  # TRL judges a data set by its first row
            raise BadRow("of this row and the first, one is a conversation and one is text. Pass --chat_prompt.")
        setting = {"tools": json.dumps(example.tools), "chat_template_kwargs": json.dumps(example.options)}
        return cells | {name: stored(cells[name]) for name in said} | (setting if chat else {})

    rows, dropped = reader.convert(convert, Features(features))
    report_rows(reader.split, len(reader.rows), f"{len(rows)} examples", dropped)
    return rows
