"""The rows for TRL's training on the model's own answers."""

from datasets import Dataset, Features, Value
from transformers import PreTrainedTokenizerBase

from .cells import is_blank
from .chat_rows import Dropped
from .data import BadRow
from .formats import ANSWERED, UNANSWERED
from .read_row import Example, Said, says_nothing
from .trl_rows import Cells, to_trl, trl_reader


def prompt_rows(
    rows: Dataset, split: str, tokenizer: PreTrainedTokenizerBase, chat_prompt: bool, needs_answer: bool
) -> Dataset:
    """The columns `prompt` and `answer`. The row's answer is for a reward function, and the model never sees it."""
    # TRL has one list of tools and one set of template options for all rows.
    formats = [each.without("tools", "options") for each in (*ANSWERED, *UNANSWERED)]
    reader = trl_reader(rows, split, formats, tokenizer, chat_prompt, "a prompt or a conversation. Rename yours.")
    reader.report(unread=("rejected",) if needs_answer or "prompt" not in reader.columns else ("answer", "rejected"))

    def change(example: Example) -> Cells:
        prompt, answer = prompt_and_answer(example, tokenizer.eos_token)
        if says_nothing(prompt):
            raise Dropped("dropped with a blank prompt")
        if needs_answer and is_blank(answer):
            raise BadRow("it has no answer for the reward `answer` to compare with. Add one, or choose another reward.")
        return {"prompt": prompt, "answer": answer}

    return to_trl(reader, ["prompt"], change, Features(answer=Value("string"))).select_columns(["prompt", "answer"])


def prompt_and_answer(example: Example, end: str) -> tuple[Said, str]:
    if not example.is_chat:
        return example.whole_prompt(end), example.answer
    turns = example.prompt + example.answer
    if turns and turns[-1]["role"] == "assistant" and example.answer:
        return example.prompt or turns[:-1], turns[-1]["content"]
    return turns, ""
