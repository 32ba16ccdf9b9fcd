"""Turn text, instruction or chat rows into labelled tokens for a causal language model."""

from dataclasses import dataclass
from itertools import chain

from datasets import Dataset
from transformers import DataCollatorForSeq2Seq, PreTrainedTokenizerBase
from transformers.hf_argparser import HfArg

from .arguments import DataArguments
from .cells import is_blank
from .chat_rows import ChatRows, Dropped
from .data import UNLABELLED, find_column
from .formats import ANSWERED, ANSWERS, ASKED, MESSAGES, QUESTIONS, RATED, Format, exchange, plain_text
from .labelling import TOKENS, labelled, mark_after_prompt, mark_answers
from .preview import show_row
from .read_row import Example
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


def chosen_formats(rows: Dataset, data: CausalDataArguments) -> tuple[list[Format], str]:
    """The formats that the flags allow, and what the data lacks if it has none of them."""
    named = {"prompt": data.instruction_column_name, "context": data.input_column_name}
    named = {part: name for part, name in (named | {"answer": data.output_column_name}).items() if name}
    usual = {"prompt": "instruction", "answer": "output"}
    if data.sql_prompt:
        usual = {"prompt": "question", "answer": "answer"}
        formats = [Format("SQL questions", usual | named, ASKED | RATED | {"context": ("context",)})]
    elif named:
        parts = ({"prompt": question, "answer": answer} for question in QUESTIONS for answer in ANSWERS)
        formats = [Format("as the flags say", needs | named, ASKED | RATED) for needs in parts]
    else:
        text = [] if data.chat_prompt else [plain_text("text")]
        formats = [MESSAGES, exchange("instruction", "output"), *text, *ANSWERED]
    missing = sorted(name for name in (usual | named).values() if not find_column(rows, name, required=False))
    return formats, (
        f"{missing}. Name yours with --instruction_column_name, --input_column_name and --output_column_name, or use "
        "a format from docs/data-files.md with no prompt flags."
    )


def tokenize(rows: Dataset, tokenizer: PreTrainedTokenizerBase, data: CausalDataArguments, split: str) -> Dataset:
    """Return `input_ids` and `labels`. Prompts carry no label; each answer or text ends with the end token."""
    formats, lacking = chosen_formats(rows, data)
    reader = ChatRows(rows, split, formats, tokenizer, lacking=lacking, chat_prompt=data.chat_prompt)
    reader.report(unread=("rejected",))
    length = data.max_seq_length

    def encode(example: Example) -> dict[str, list[int]]:
        if is_blank(example.answer):
            raise Dropped("blank rows dropped")
        only_text = example.is_chat and [turn.keys() for turn in example.answer] == [{"role", "content"}]
        mark = mark_after_prompt if data.chat_prompt and example.prompt and only_text else mark_answers
        return labelled(*mark(example, tokenizer))

    def pack(batch: dict[str, list[list[int]]]) -> dict[str, list[list[int]]]:
        joined = {key: list(chain.from_iterable(lists)) for key, lists in batch.items()}
        return {key: [ids[at : at + length] for at in range(0, len(ids), length)] for key, ids in joined.items()}

    tokens, notes = reader.convert(encode, TOKENS)
    if data.dataset_concatenation:
        tokens = tokens.map(pack, batched=True)
    else:
        notes[f"cut to {length} tokens"] = sum(len(ids) > length for ids in tokens["input_ids"])
        tokens = tokens.map(lambda row: {key: ids[:length] for key, ids in row.items()})

    # A batch with nothing to predict has a NaN loss. The first token of a row is never predicted.
    kept = tokens.filter(lambda labels: any(label != UNLABELLED for label in labels[1:]), input_columns="labels")
    if not len(kept):
        chat = "turns" in reader.columns
        cure = "Raise --max_seq_length" + (", or add turns with the role `assistant`" if chat else "")
        raise SystemExit(f"No {split} row has an answer within its first {length} tokens. {cure}.")
    notes["dropped with no answer token left"] = len(tokens) - len(kept)
    report_rows(split, len(rows), f"{len(kept)} sequences", notes)
    if split == "train":
        learnt = [label != UNLABELLED for label in kept[0]["labels"]]
        show_row("The first sequence", kept[0]["input_ids"], learnt, tokenizer)
    return kept


def make_collator(tokenizer: PreTrainedTokenizerBase, data: CausalDataArguments) -> DataCollatorForSeq2Seq:
    """Pad each batch to its longest row; with packing, pad the odd short block so that all batches share a shape."""
    # Left padding would move the real tokens' positions.
    tokenizer.padding_side = "right"
    if data.dataset_concatenation:
        return DataCollatorForSeq2Seq(tokenizer, padding="max_length", max_length=data.max_seq_length)
    return DataCollatorForSeq2Seq(tokenizer)
