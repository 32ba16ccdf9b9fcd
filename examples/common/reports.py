"""Tell the user what became of their rows, and what the model made of them."""

import json
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from .arguments import logger


def report_rows(split: str, rows: int, result: str, notes: dict[str, int]) -> None:
    """One line per split, with each note whose count is not zero."""
    remarks = "".join(f"; {count} {note}" for note, count in notes.items() if count)
    logger.info("%s: %d rows give %s%s.", split, rows, result, remarks)


def refuse_do_predict(args: TrainingArguments) -> None:
    if args.do_predict:
        raise SystemExit("This script has no --do_predict. Pass the test data as validation data, with --do_eval.")


def save_predictions(args: TrainingArguments, predictions: list[dict[str, Any]]) -> None:
    """Keep the latest evaluation's predictions, so that they can be read, or scored elsewhere."""
    if args.should_save:
        lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in predictions)
        Path(args.output_dir, "eval_predictions.jsonl").write_text(lines, encoding="utf-8")
