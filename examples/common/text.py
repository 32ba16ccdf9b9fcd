"""Turn text rows into tokens, row by row or joined into blocks, and count what is dropped or cut."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

from datasets import Dataset, IterableDataset
from transformers import PreTrainedTokenizerBase, TrainingArguments
from transformers.hf_argparser import HfArg

from .arguments import DataArguments, logger
from .data import find_column, load_splits
from .reports import refuse_do_predict

Rows = Dataset | IterableDataset
Batch = dict[str, list[Any]]


@dataclass
class TextArguments(DataArguments):
    text_column_name: str | None = HfArg(default=None, help="Default: the column `text`, or the only column.")
    streaming: bool = HfArg(default=False, help="Read a Hub data set while training. Needs --max_steps.")
    keep_linebreaks: bool = HfArg(default=True, help="End each row with a line break when rows are joined.")


def load_text(data: TextArguments, args: TrainingArguments) -> dict[str, Rows]:
    """Each split with the one column `text`."""
    refuse_do_predict(args)
    if data.streaming and data.dataset_name and args.do_train and args.max_steps < 1:
        raise SystemExit("--streaming hides the length of the data. Pass --max_steps.")
    splits = {}
    for split, rows in load_splits(data, args).items():
        present = list(rows.column_names or next(iter(rows), ()))
        column = find_column(rows, data.text_column_name or "text", required=bool(data.text_column_name))
        if column is None and len(present) != 1:
            raise SystemExit(f"The {split} data has the columns {present} and no `text`. Pass --text_column_name.")
        column = column or present[0]
        rows = rows.select_columns(column)
        splits[split] = rows if column == "text" else rows.rename_column(column, "text")
    return splits


def is_filled(cell: Any) -> bool:
    if isinstance(cell, list | dict):
        raise SystemExit(f"A cell holds {str(cell)[:80]}, which is not text. Choose a column with text in it.")
    return cell is not None and bool(str(cell).strip())


def drop_blank_rows(rows: Rows, columns: list[str], split: str) -> Rows:
    filled = rows.filter(lambda *cells: all(map(is_filled, cells)), input_columns=columns)
    if isinstance(rows, Dataset):
        if not len(filled):
            raise SystemExit(f"Every {split} row is blank in one of {columns}. Pass data with text in it.")
        if dropped := len(rows) - len(filled):
            logger.info("%s: %d of %d rows dropped as blank in one of %s.", split, dropped, len(rows), columns)
    else:
        logger.info("%s: blank rows are dropped. A stream's rows are not counted.", split)
    return filled


def tokenize_rows(rows: Rows, columns: list[str], tokenizer: PreTrainedTokenizerBase, length: int, split: str) -> Rows:
    """One sequence per row, from one text or a pair. Other columns stay."""

    def encode(batch: Batch) -> Batch:
        texts = [["" if cell is None else str(cell) for cell in batch[column]] for column in columns]
        was_cut = [len(ids) > length for ids in tokenizer(*texts, verbose=False)["input_ids"]]
        return {**tokenizer(*texts, truncation=True, max_length=length), "was_cut": was_cut}

    tokens = rows.map(encode, batched=True, remove_columns=columns)
    if isinstance(tokens, Dataset):
        logger.info("%s: %d rows; %d cut to %d tokens.", split, len(tokens), sum(tokens["was_cut"]), length)
    return tokens.remove_columns("was_cut")


def tokenize_blocks(
    rows: Rows, data: TextArguments, tokenizer: PreTrainedTokenizerBase, length: int, split: str
) -> Rows:
    """Join the rows into blocks of `length` tokens. What is left of each thousand rows makes a shorter block."""
    ending = "\n" if data.keep_linebreaks else ""

    def join(batch: Batch) -> Batch:
        lines = [str(text).removesuffix(ending) + ending for text in batch["text"]]
        ids = list(chain.from_iterable(tokenizer(lines, verbose=False)["input_ids"]))
        return {"input_ids": [ids[at : at + length] for at in range(0, len(ids), length)]}

    blocks = rows.map(join, batched=True, remove_columns="text")
    # One token alone gives nothing to predict, and a batch of only that has a NaN loss.
    kept = blocks.filter(lambda ids: len(ids) > 1, input_columns="input_ids")
    if isinstance(kept, Dataset):
        if not len(kept):
            raise SystemExit(f"The {split} data has no two tokens in a row. Pass more text.")
        lone = f"; {len(blocks) - len(kept)} left-over tokens dropped" if len(kept) < len(blocks) else ""
        logger.info("%s: %d rows give %d blocks of up to %d tokens%s.", split, len(rows), len(kept), length, lone)
    return kept
