"""The rows for TRL's supervised training."""

from copy import deepcopy
from pathlib import Path

from datasets import Dataset
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from optimum_gaudi.trl import GaudiSFTConfig

from .arguments import logger
from .cells import is_blank, restored
from .chat_rows import Dropped
from .data import NUMBER
from .formats import ANSWERED, MESSAGES, SHAREGPT, exchange, plain_text
from .labelling import TOKENS, labelled, mark_all, mark_answers
from .read_row import Example
from .trl_rows import Cells, to_trl, trl_reader

TOKENIZED = ("input_ids", "labels", "completion_mask", "assistant_masks")


def sft_rows(
    rows: Dataset, split: str, tokenizer: PreTrainedTokenizerBase, args: GaudiSFTConfig, chat_prompt: bool
) -> Dataset:
    if "input_ids" in rows.column_names:
        return tokenized_rows(rows, split)
    tokenizer, text = as_trl_will_set_it(tokenizer, args), args.dataset_text_field
    # Where a data set has several formats side by side, TRL's own come first.
    formats = [exchange("prompt", "completion"), MESSAGES, SHAREGPT, *[plain_text(text)] * (not chat_prompt), *ANSWERED]
    lacking = "a prompt and an answer, or a conversation. Rename yours, or pass --dataset_text_field."
    if text != "text":
        formats, lacking = [plain_text(text)], f"`{text}`. Correct --dataset_text_field."
        if chat_prompt:
            raise SystemExit(f"--dataset_text_field {text} names text with no prompt. Drop it or --chat_prompt.")
    reader = trl_reader(rows, split, formats, tokenizer, chat_prompt, lacking)
    reader.report(unread=("rejected",))
    whole = text if "text" in reader.columns else "messages" if "turns" in reader.columns else None

    # TRL knows no weights and learns nothing of a prompt, but it takes labels that are made for it.
    own_labels = any(map(needs_labels, reader.examples()))
    if own_labels and args.chat_template_path and not is_template_file(args.chat_template_path):
        raise SystemExit(
            f"The {split} data has weights or a history, which are labelled before TRL adds the tokens of "
            f"--chat_template_path {args.chat_template_path}. Pass the template as a .jinja file instead."
        )
    learns_all = not args.assistant_only_loss and (whole or args.completion_only_loss is False)

    def change(example: Example) -> Cells:
        if is_blank(example.answer):
            raise Dropped("blank rows dropped")
        cells = {"prompt": example.whole_prompt(tokenizer.eos_token), "completion": example.answer}
        cells = {whole: example.answer} if whole else cells
        if not own_labels:
            return cells
        ids, learnt = (mark_all if learns_all else mark_answers)(example, tokenizer)
        if not any(learnt):
            raise Dropped("dropped with no answer to learn")
        return cells | labelled(ids, learnt)

    return to_trl(reader, [whole] if whole else ["prompt", "completion"], change, TOKENS if own_labels else None)


def needs_labels(example: Example) -> bool:
    if not example.is_chat:
        return bool(example.history)
    learns_prompt = any(index < len(example.prompt) for index in example.learnt_turns())
    return learns_prompt or any(turn.get("weight") == 0 for turn in example.prompt + example.answer)


def is_template_file(name: str) -> bool:
    return Path(name).is_file() and name.endswith((".jinja", ".j2"))


def as_trl_will_set_it(tokenizer: PreTrainedTokenizerBase, args: GaudiSFTConfig) -> PreTrainedTokenizerBase:
    """A copy with --eos_token and --chat_template_path, which TRL applies only when the model is loaded."""
    tokenizer, path = deepcopy(tokenizer), args.chat_template_path
    tokenizer.eos_token = args.eos_token or tokenizer.eos_token
    if path and is_template_file(path):
        tokenizer.chat_template = Path(path).read_text(encoding="utf-8")
    elif path:
        tokenizer.chat_template = AutoTokenizer.from_pretrained(path).chat_template
    return tokenizer


def tokenized_rows(rows: Dataset, split: str) -> Dataset:
    """TRL takes these as they are."""
    logger.info("%s: the format is tokens, in the columns %s.", split, [n for n in rows.column_names if n in TOKENIZED])
    rows = rows.remove_columns([name for name in rows.column_names if name == NUMBER])
    return rows.map(
        lambda row: {name: restored(cell, None) for name, cell in row.items()}, remove_columns=rows.column_names
    )
