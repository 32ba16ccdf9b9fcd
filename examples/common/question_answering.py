"""Turn SQuAD-shaped rows into windows of tokens, and a model's scores for those windows back into answers."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset, Features, List, Value
from transformers import PreTrainedTokenizerBase
from transformers.hf_argparser import HfArg

from .arguments import DataArguments
from .data import find_column
from .reports import report_rows

NO_ANSWER = 0  # a window without the answer points at its first token
TEXT = Value("string")
QUESTIONS = Features(id=TEXT, question=TEXT, context=TEXT, answers=List(TEXT), starts=List(Value("int64")))


@dataclass
class QuestionArguments(DataArguments):
    max_seq_length: int = HfArg(default=384, help="Tokens per window. A longer context gets several windows.")
    doc_stride: int = HfArg(default=128, help="Tokens that neighbouring windows share.")
    max_answer_length: int = HfArg(default=30, help="The longest answer to predict, in tokens.")
    pad_to_max_length: bool = HfArg(default=False, help="Pad every window to max_seq_length.")
    version_2_with_negative: bool = HfArg(default=False, help="Some questions have no answer, as in SQuAD 2.")
    null_score_diff_threshold: float = HfArg(default=0.0, help="By how much no answer must beat the best answer.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.doc_stride < 0 or self.max_answer_length < 1:
            raise SystemExit(
                f"--doc_stride {self.doc_stride} must be 0 or more, "
                f"and --max_answer_length {self.max_answer_length} must be 1 or more."
            )


def parse_answers(cell: Any) -> list[tuple[str, int]]:
    """Read {"text": [...], "answer_start": [...]} or a list of single answers. In a CSV cell, either is JSON."""
    answers = json.loads(cell) if isinstance(cell, str) and cell.strip() else cell or []
    if isinstance(answers, dict) and isinstance(answers["text"], list):
        return list(zip(answers["text"], map(int, answers["answer_start"]), strict=True))
    return [(one["text"], int(one["answer_start"])) for one in ([answers] if isinstance(answers, dict) else answers)]


def read_questions(rows: Dataset, split: str) -> Dataset:
    """Give the rows the columns of QUESTIONS, and stop at an answer that is not where its row says."""
    question, context, answers = (find_column(rows, name) for name in ("question", "context", "answers"))
    key = find_column(rows, "id", required=False)

    def read(row: dict[str, Any], index: int) -> dict[str, Any]:
        text = str(row[context] or "")
        try:
            found = parse_answers(row[answers])
        except (KeyError, TypeError, ValueError) as error:
            raise SystemExit(
                f"Row {index + 1} of the {split} data has the answers {row[answers]!r}. "
                'Write them as {"text": ["Paris"], "answer_start": [17]}.'
            ) from error
        for answer, start in found[:1]:  # the one that is trained on
            if text.strip() and not (isinstance(answer, str) and start >= 0 and text.startswith(answer, start)):
                raise SystemExit(
                    f"Row {index + 1} of the {split} data has the answer {answer!r} at character {start}, where its "
                    f"context reads {text[start : start + 30]!r}. Correct answer_start, which counts from 0."
                )
        return {
            "id": str(row[key] if key else index),
            "question": str(row[question] or "").strip(),
            "context": text,
            "answers": [answer for answer, _ in found],
            "starts": [start for _, start in found],
        }

    return rows.map(read, with_indices=True, remove_columns=rows.column_names, features=QUESTIONS)


def answer_tokens(offsets: list[tuple[int, int]], answer: str, start: int) -> tuple[int, int] | None:
    """The first and last token of an answer, if the window holds all of it."""
    start, end = start + len(answer) - len(answer.lstrip()), start + len(answer.rstrip())
    inside = [at for at, (left, right) in enumerate(offsets) if left < end and right > start]
    whole = inside and offsets[inside[0]][0] <= start and offsets[inside[-1]][1] >= end
    return (inside[0], inside[-1]) if whole else None


def make_windows(
    rows: Dataset, tokenizer: PreTrainedTokenizerBase, data: QuestionArguments, split: str
) -> tuple[Dataset, Dataset]:
    """Return the usable questions and their windows. A window's `row` is the index of its question."""
    # Each window must move on by at least one token, whatever the question's length.
    room = data.max_seq_length - tokenizer.num_special_tokens_to_add(pair=True) - data.doc_stride - 1
    if room < 1:
        raise SystemExit(
            f"--doc_stride {data.doc_stride} leaves no room for a question in --max_seq_length {data.max_seq_length}. "
            "Lower the first or raise the second."
        )
    filled = read_questions(rows, split).filter(lambda row: bool(row["question"] and row["context"].strip()))
    questions = filled.filter(lambda row: bool(row["answers"]) or data.version_2_with_negative)
    if not len(questions):
        raise SystemExit(f"No {split} row has a question, a context and an answer. Pass data that has all three.")

    def shortened(question: str) -> str:
        while len(spans := tokenizer(question, add_special_tokens=False).encodings[0].offsets) > room:
            question = question[: spans[room][0]]
        return question

    def encode(batch: dict[str, list[Any]], indices: list[int]) -> dict[str, Any]:
        asked = [shortened(question) for question in batch["question"]]
        windows = tokenizer(
            asked,
            batch["context"],
            max_length=data.max_seq_length,
            stride=data.doc_stride,
            truncation="only_second",
            padding="max_length" if data.pad_to_max_length else False,
            return_overflowing_tokens=True,
        )
        owners = windows.pop("overflow_to_sample_mapping")
        offsets, spans = [], []
        for window, at in zip(windows.encodings, owners, strict=True):
            parts = zip(window.offsets, window.sequence_ids, strict=True)
            offsets.append([offset if part == 1 else (0, 0) for offset, part in parts])  # empty outside the context
            answers, starts = batch["answers"][at], batch["starts"][at]
            spans.append(answer_tokens(offsets[-1], answers[0], starts[0]) if answers else None)
        return {
            **windows,
            "start_positions": [span[0] if span else NO_ANSWER for span in spans],
            "end_positions": [span[1] if span else NO_ANSWER for span in spans],
            "offsets": offsets,
            "row": [indices[at] for at in owners],
            "question_cut": [asked[at] != batch["question"][at] for at in owners],
        }

    windows = questions.map(encode, batched=True, with_indices=True, remove_columns=questions.column_names)

    def rows_with(column: str) -> int:
        return len({row for row, value in zip(windows["row"], windows[column], strict=True) if value})

    notes = {
        "dropped with a blank question or context": len(rows) - len(filled),
        "dropped with no answer (--version_2_with_negative keeps them)": len(filled) - len(questions),
        f"questions cut to {room} tokens": rows_with("question_cut"),
        "answers fit in no window": sum(map(bool, questions["answers"])) - rows_with("end_positions"),
    }
    report_rows(split, len(rows), f"{len(windows)} windows", notes)
    return questions, windows


def best_answers(questions: Dataset, windows: Dataset, logits: Any, data: QuestionArguments) -> list[str]:
    """For each question, the span of its context with the highest start and end scores in any window."""
    best = [(-np.inf, 0, 0)] * len(questions)
    no_answer = [np.inf] * len(questions)
    for row, offsets, starts, ends in zip(windows["row"], windows["offsets"], *logits[:2], strict=True):
        no_answer[row] = min(no_answer[row], starts[NO_ANSWER] + ends[NO_ANSWER])
        context = np.flatnonzero([right > left for left, right in offsets])
        lengths = context[None, :] - context[:, None] + 1
        allowed = (lengths >= 1) & (lengths <= data.max_answer_length)
        scores = np.where(allowed, starts[context, None] + ends[None, context], -np.inf)
        if scores.size:
            first, last = context[list(np.unravel_index(scores.argmax(), scores.shape))]
            best[row] = max(best[row], (scores.max(), offsets[first][0], offsets[last][1]))
    margin = data.null_score_diff_threshold if data.version_2_with_negative else np.inf
    return [
        "" if nothing - score > margin else context[left:right].strip()
        for context, (score, left, right), nothing in zip(questions["context"], best, no_answer, strict=True)
    ]
