"""Fine-tune an encoder-decoder model to summarize, and report ROUGE.

python examples/run_summarization.py --model_name_or_path google-t5/t5-small --source_prefix "summarize: " \\
    --train_file train.csv --validation_file held_out.csv --do_train --do_eval --predict_with_generate --output_dir out
"""

import re
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from common.arguments import ModelArguments, logger, parse_arguments
from common.data import find_column
from common.models import load_tokenizer
from common.seq2seq import PairReader, Seq2SeqDataArguments, Task, fine_tune
from datasets import Dataset
from transformers.hf_argparser import HfArg

from optimum_gaudi import GaudiSeq2SeqTrainingArguments

TEXT_NAMES = ("text", "article", "document", "dialogue")
SUMMARY_NAMES = ("summary", "highlights")


@dataclass
class SummarizationArguments(Seq2SeqDataArguments):
    text_column: str | None = HfArg(default=None, help=f"Default: one of {TEXT_NAMES}, or else the first column.")
    summary_column: str | None = HfArg(default=None, help=f"Default: one of {SUMMARY_NAMES}, or else the next one.")

    def pair_reader(self, rows: Dataset) -> PairReader:
        text = named_column(rows, self.text_column, TEXT_NAMES)
        summary = named_column(rows, self.summary_column, SUMMARY_NAMES)
        others = (name for name in rows.column_names if name not in (text, summary))
        columns = text or next(others, None), summary or next(others, None)
        if None in columns or columns[0] == columns[1]:
            raise SystemExit(
                f"The data has the columns {rows.column_names}, and a text and its summary need one each. "
                "Name them with --text_column and --summary_column."
            )
        logger.info("The text is in the column `%s` and its summary in `%s`.", *columns)
        return itemgetter(*columns)


def named_column(rows: Dataset, chosen: str | None, usual: tuple[str, ...]) -> str | None:
    if chosen:
        return find_column(rows, chosen)
    return next(filter(None, (find_column(rows, name, required=False) for name in usual)), None)


def rouge(metric: Any, predictions: list[str], references: list[str]) -> dict[str, float]:
    def by_sentence(texts: list[str]) -> list[str]:  # rougeLsum expects one per line
        return [re.sub(r"(?<=[.!?])\s+", "\n", text) for text in texts]

    scores = metric.compute(predictions=by_sentence(predictions), references=by_sentence(references), use_stemmer=True)
    return {name: 100 * float(score) for name, score in scores.items()}


def main(argv: list[str] | None = None) -> None:
    source, data, args = parse_arguments(
        ModelArguments, SummarizationArguments, training=GaudiSeq2SeqTrainingArguments, argv=argv
    )
    fine_tune(Task(data.pair_reader, "rouge", rouge), load_tokenizer(source), source, data, args)


if __name__ == "__main__":
    main()
