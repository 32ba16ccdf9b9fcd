"""Turn text, instruction or chat rows into labelled tokens for a causal language model."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

from datasets import Dataset
from transformers import DataCollatorForSeq2Seq, PreTrainedTokenizerBase
from transformers.hf_argparser import HfArg

from .arguments import DataArguments
from .chat import encode_chat
from .data import UNLABELLED, find_column
from .reports import report_rows


@dataclass
class CausalDataArguments(DataArguments):
    max_seq_length: int = HfArg(default=512, help="Longer rows are cut to this many tokens.")
    dataset_concatenation: bool = HfArg(default=False, help="Join the rows into blocks of max_seq_length tokens.")
    instruction_column_name: str | None = HfArg(default=None, help="The column to use as `instruction`.")
    input_column_name: str | None = HfArg(default=None, help="The column to use as `input`.")
    output_column_name: str | None = HfArg(default=None, help="The column to use as `output`.")
    sql_prompt: bool = HfArg(default=False, help="The columns are `question`, `context` and `answer`.")
    chat_prompt: bool = HfArg(default=False, help="Write prompts with the tokenizer's chat template.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_seq_length < 2:
            raise SystemExit(f"--max_seq_length {self.max_seq_length} leaves no token to predict. Pass 2 or more.")


def instruction_prompt(instruction: str, context: str = "") -> str:
    """The text that comes before an answer. Prompt the trained model in the same way."""
    input_section = f"### Input:\n{context}\n\n" if context else ""
    return f"### Instruction:\n{instruction}\n\n{input_section}### Response:\n"


def find_columns(rows: Dataset, data: CausalDataArguments) -> tuple[str | None, str | None, str]:
    """Name the instruction, input and output columns. Plain text is an output with no instruction."""
    chosen = (data.instruction_column_name, data.input_column_name, data.output_column_name)
    usual = ("question", "context", "answer") if data.sql_prompt else ("instruction", "input", "output")
    instruction, context, output = (name or default for name, default in zip(chosen, usual, strict=True))
    found = {name: find_column(rows, name, required=False) for name in (instruction, context, output, "text")}
    missing = {name for name in (instruction, output, *filter(None, chosen)) if not found[name]}
    if not missing:
        return found[instruction], found[context], found[output]
    if found["text"] and not (any(chosen) or data.sql_prompt or data.chat_prompt):
        return None, None, found["text"]
    raise SystemExit(
        f"The data has the columns {rows.column_names} and lacks {sorted(missing)}. Name yours with "
        "--instruction_column_name, --input_column_name and --output_column_name, or pass conversations in a column "
        "`messages` or plain text in a column `text`, with no prompt flags."
    )


def tokenize(rows: Dataset, tokenizer: PreTrainedTokenizerBase, data: CausalDataArguments, split: str) -> Dataset:
    """Return `input_ids` and `labels`. Prompts carry no label; each answer or text ends with the end token."""
    named = data.instruction_column_name or data.input_column_name or data.output_column_name or data.sql_prompt
    messages = None if named else find_column(rows, "messages", required=False)
    columns = (None, None, messages) if messages else find_columns(rows, data)
    if (messages or data.chat_prompt) and not tokenizer.chat_template:
        raise SystemExit(
            f"{tokenizer.name_or_path} has no chat template, which {'`messages`' if messages else '--chat_prompt'} "
            "needs. Use a chat model, or pass its tokenizer as --tokenizer_name."
        )
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    length = data.max_seq_length

    def encode_messages(row: dict[str, Any], index: int) -> dict[str, list[int]]:
        try:
            ids, chosen = encode_chat(row[messages], tokenizer)
        except ValueError as error:
            raise SystemExit(f"In {split} conversation {index + 1}, {error}. Correct or remove the row.") from error
        return {"input_ids": ids, "labels": [id if keep else UNLABELLED for id, keep in zip(ids, chosen, strict=True)]}

    def encode(row: dict[str, Any]) -> dict[str, list[int]]:
        instruction, context, output = ("" if row.get(name) is None else str(row[name]) for name in columns)
        if data.chat_prompt:
            turn = {"role": "user", "content": f"{instruction}\n\n{context}".strip()}
            prompt = tokenizer.apply_chat_template([turn], add_generation_prompt=True, return_dict=False)
        else:
            prompt = tokenizer.encode(instruction_prompt(instruction, context) if columns[0] else "")
        answer = tokenizer.encode(output, add_special_tokens=False) + end
        return {"input_ids": prompt + answer, "labels": [UNLABELLED] * len(prompt) + answer}

    def pack(batch: dict[str, list[list[int]]]) -> dict[str, list[list[int]]]:
        joined = {key: list(chain.from_iterable(lists)) for key, lists in batch.items()}
        return {key: [ids[at : at + length] for at in range(0, len(ids), length)] for key, ids in joined.items()}

    filled = rows.filter(
        lambda output: output not in (None, []) and bool(str(output).strip()), input_columns=columns[2]
    )
    if not len(filled):
        raise SystemExit(f"The column `{columns[2]}` is blank in every {split} row. Pass data with text in it.")
    encoder = encode_messages if messages else encode
    tokens = filled.map(encoder, with_indices=bool(messages), remove_columns=rows.column_names)
    notes = {"blank rows dropped": len(rows) - len(filled)}
    if data.dataset_concatenation:
        tokens = tokens.map(pack, batched=True)
    else:
        notes[f"cut to {length} tokens"] = sum(len(ids) > length for ids in tokens["input_ids"])
        tokens = tokens.map(lambda row: {key: ids[:length] for key, ids in row.items()})

    # A batch with nothing to predict has a NaN loss. The first token of a row is never predicted.
    labelled = tokens.filter(lambda labels: any(label != UNLABELLED for label in labels[1:]), input_columns="labels")
    if not len(labelled):
        cure = "Raise --max_seq_length" + (", or add turns with the role `assistant`" if messages else "")
        raise SystemExit(f"No {split} row has an answer within its first {length} tokens. {cure}.")
    notes["dropped with no answer token left"] = len(tokens) - len(labelled)
    report_rows(split, len(rows), f"{len(labelled)} sequences", notes)
    return labelled


def make_collator(tokenizer: PreTrainedTokenizerBase, data: CausalDataArguments) -> DataCollatorForSeq2Seq:
    """Pad each batch to its longest row; with packing, pad the odd short block so that all batches share a shape."""
    # Left padding would move the real tokens' positions.
    tokenizer.padding_side = "right"
    if data.dataset_concatenation:
        return DataCollatorForSeq2Seq(tokenizer, padding="max_length", max_length=data.max_seq_length)
    return DataCollatorForSeq2Seq(tokenizer)
