"""The rows for TRL's training on the model's own answers."""

from datasets import Dataset, Features, Value
from transformers import PreTrainedTokenizerBase

from .cells import is_blank
from .chat_rows import Dropped
from .data import BadRow, find_column
from .formats import ANSWERED, ASKED, CHAT, CONVERSATIONS, QUESTIONS, UNANSWERED, Format
from .read_row import Example, Said, says_nothing
from .trl_rows import Cells, to_trl, trl_reader

# What the reward compares with. A `response` or a last turn beside one of these is only an attempt at it.
TRUTHS = ("answer", "ground_truth")


def checked(prompt: str, truth: str) -> Format:
    is_turns = prompt in CONVERSATIONS  # `verbatim` lets a table's cell spell them out
    return Format(f"{prompt} and {truth}", {"prompt": prompt, "answer": truth}, CHAT if is_turns else ASKED, is_turns)


CHECKED = [checked(prompt, truth) for truth in TRUTHS for prompt in (*CONVERSATIONS, *QUESTIONS)]


def prompt_rows(
    rows: Dataset, split: str, tokenizer: PreTrainedTokenizerBase, chat_prompt: bool, needs_answer: bool
) -> Dataset:
    """The columns `prompt` and `answer`. The row's answer is for a reward function, and the model never sees it."""
    # TRL has one list of tools and one set of template options for all rows.
    known = [*CHECKED, *ANSWERED] if needs_answer else [each.without("label") for each in ANSWERED]
    formats = [each.without("tools", "options") for each in (*known, *UNANSWERED)]
    reader = trl_reader(rows, split, formats, tokenizer, chat_prompt, "a prompt or a conversation. Rename yours.")
    truths = [name for truth in TRUTHS if (name := find_column(rows, truth, required=False))]
    if needs_answer and truths and reader.columns.get("answer") not in truths:
        raise SystemExit(f"The {split} data has `{truths[0]}` and no column for its prompt. Add a `question`.")
    may_be_answered = reader.format.needs.get("prompt") in CONVERSATIONS
    reader.report(unread=("rejected",) if needs_answer or "prompt" not in reader.columns else ("answer", "rejected"))

    def change(example: Example) -> Cells:
        prompt, answer = prompt_and_answer(example, tokenizer.eos_token)
        if may_be_answered and example.is_chat and prompt and prompt[-1]["role"] == "assistant":
            prompt = prompt[:-1]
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
