"""The rows for TRL's training on preferences."""

from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from .chat_rows import Dropped
from .data import BadRow
from .formats import PAIRS
from .read_row import Example, says_nothing
from .trl_rows import Cells, to_trl, trl_reader


def pair_rows(rows: Dataset, split: str, tokenizer: PreTrainedTokenizerBase, chat_prompt: bool) -> Dataset:
    reader = trl_reader(rows, split, PAIRS, tokenizer, chat_prompt, "`chosen` and `rejected`. Rename yours.")
    reader.report()

    def change(example: Example) -> Cells:
        if says_nothing(example.answer) or says_nothing(example.rejected):
            raise Dropped("dropped with a blank answer")
        if example.answer == example.rejected:
            raise Dropped("dropped with two equal answers")
        if says_nothing(example.prompt):
            raise BadRow("the prompt is blank. Write one, or remove the row.")
        if example.is_chat and any(turn.get("weight") == 0 for turn in example.answer + example.rejected):
            raise BadRow("a turn of an answer has the weight 0, but answers are scored whole. Move it to the prompt.")
        prompt = example.whole_prompt(tokenizer.eos_token)
        return {"prompt": prompt, "chosen": example.answer, "rejected": example.rejected}

    return to_trl(reader, ["prompt", "chosen", "rejected"], change)
