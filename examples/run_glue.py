"""Fine-tune a model to classify or score a text or a pair of texts: a GLUE task, or files with a `label` column.

python examples/run_glue.py --model_name_or_path distilbert/distilbert-base-uncased --task_name mrpc \\
    --do_train --do_eval --output_dir out
"""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from pathlib import Path

from common.arguments import DataArguments, ModelArguments, logger, no_effect, parse_arguments
from common.data import find_column, load_splits
from common.labels import find_classes, label_ids, label_names
from common.metrics import load_metric
from common.models import fit_length, load_config, load_for_full_training, load_tokenizer, longest_input
from common.run import train_and_evaluate
from common.text import drop_blank_rows, tokenize_rows
from datasets import Dataset
from transformers import (
    AutoModelForSequenceClassification,
    DataCollatorWithPadding,
    EvalPrediction,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    TrainingArguments,
)
from transformers.hf_argparser import HfArg

from optimum_gaudi import GaudiTrainer

GLUE = "nyu-mll/glue"
TASKS = ["cola", "mnli", "mrpc", "qnli", "qqp", "rte", "sst2", "stsb", "wnli"]
USUAL_COLUMNS = [
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("sentence",),
    ("text",),
]


@dataclass
class GlueArguments(DataArguments):
    task_name: str | None = HfArg(default=None, help=f"One of {', '.join(TASKS)}. Files replace its data.")
    test_file: str | None = HfArg(default=None, help="A local file for --do_predict.")
    max_predict_samples: int | None = HfArg(default=None, help="Predict for the first rows only.")
    text_column_names: str | None = HfArg(default=None, help="One or two columns, with a comma between them.")
    label_column_name: str = HfArg(default="label", help="The column to predict.")
    do_regression: bool | None = HfArg(
        default=None, help="Labels are scores. Default: if one has a fraction.", metadata={"nargs": "?", "const": True}
    )
    max_seq_length: int = HfArg(default=128, help="Longer rows are cut to this many tokens.")
    pad_to_max_length: bool = HfArg(default=False, help="Pad every batch to max_seq_length.")
    add_pad_token: bool | None = no_effect("a tokenizer with no padding token always pads with its end token")

    def __post_init__(self) -> None:
        if self.task_name:
            self.task_name = self.task_name.lower()
            if self.task_name not in TASKS:
                raise SystemExit(f"--task_name {self.task_name} is not a GLUE task. Choose from: {', '.join(TASKS)}.")
            if self.task_name == "stsb":
                self.do_regression = True
            if not (self.dataset_name or self.train_file or self.validation_file or self.test_file):
                self.dataset_name, self.dataset_config_name = GLUE, self.task_name
        if self.dataset_name or self.train_file or self.validation_file or not self.test_file:
            super().__post_init__()


def load_rows(data: GlueArguments, args: TrainingArguments) -> dict[str, Dataset]:
    if (data.dataset_name, data.dataset_config_name) != (GLUE, "mnli"):
        return load_splits(data, args)
    logger.info("MNLI is evaluated on its matched splits.")
    training, testing = copy(args), copy(args)
    training.do_eval = training.do_predict = testing.do_train = False
    return load_splits(data, training) | load_splits(data, testing, config_name="mnli_matched")


def text_columns(rows: Dataset, data: GlueArguments) -> list[str]:
    if data.text_column_names:
        columns = [find_column(rows, name) for name in data.text_column_names.split(",")]
    else:
        found = ([find_column(rows, name, required=False) for name in names] for names in USUAL_COLUMNS)
        others = {find_column(rows, name, required=False) for name in (data.label_column_name, "id", "idx")}
        columns = next(filter(all, found), [name for name in rows.column_names if name not in others])
    if len(columns) not in (1, 2):
        raise SystemExit(f"The text would come from {columns}. Name one or two columns with --text_column_names.")
    return columns


def prepare(
    data: GlueArguments, args: TrainingArguments, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig
) -> tuple[dict[str, Dataset], list[str] | None]:
    """The tokenized splits, and the classes or None for regression."""
    length = fit_length("max_seq_length", data.max_seq_length, tokenizer, config)
    classes = list(config.id2label.values()) if config.num_labels > 1 else None
    splits = {}
    for split, rows in load_rows(data, args).items():
        columns = text_columns(rows, data)
        texts = rows.select_columns(columns)
        if split != "test":  # each test row gets a prediction, so that the lines match
            label = find_column(rows, data.label_column_name)
            texts = drop_blank_rows(texts.add_column("labels", label_names(rows, label)), [*columns, "labels"], split)
            names = list(texts["labels"])
            if not splits:
                classes = find_classes(set(names), rows.features[label], config, data.do_regression, args.do_train)
                logger.info("From %s, the model predicts %s.", columns, f"one of {classes}" if classes else "a score")
            texts = texts.remove_columns("labels").add_column("labels", label_ids(names, classes, split))
        splits[split] = tokenize_rows(texts, columns, tokenizer, length, split)
    return splits, classes


def make_scorer(task: str | None, regression: bool) -> Callable[[EvalPrediction], dict[str, float]] | None:
    metric = load_metric("glue", task) if task else load_metric("mse" if regression else "accuracy")

    def score(outcome: EvalPrediction) -> dict[str, float]:
        answers = outcome.predictions[:, 0] if regression else outcome.predictions.argmax(-1)
        return metric.compute(predictions=answers, references=outcome.label_ids)

    return None if metric is None else score


def write_predictions(trainer: GaudiTrainer, rows: Dataset, classes: list[str] | None) -> None:
    logits = trainer.predict(rows).predictions
    answers = [classes[index] for index in logits.argmax(-1)] if classes else logits[:, 0]
    if trainer.is_world_process_zero():
        path = Path(trainer.args.output_dir, "predictions.txt")
        path.write_text("".join(f"{answer}\n" for answer in answers), encoding="utf-8")
        logger.info("%s has one prediction per line.", path)


def main(argv: list[str] | None = None) -> None:
    source, data, args = parse_arguments(ModelArguments, GlueArguments, predicts=True, argv=argv)

    # The data comes first, so that a bad file stops the run before a large model loads.
    tokenizer, config = load_tokenizer(source), load_config(source)
    with args.main_process_first(desc="preparing the data"):
        splits, classes = prepare(data, args, tokenizer, config)
    scorer = make_scorer(data.task_name, regression=not classes) if args.do_eval else None

    config.id2label = dict(enumerate(classes or ["score"]))
    config.label2id = {name: index for index, name in config.id2label.items()}
    config.problem_type = "single_label_classification" if classes else "regression"
    config.pad_token_id = tokenizer.pad_token_id  # a decoder finds its last real token by this
    padding = {"padding": "max_length", "max_length": min(data.max_seq_length, longest_input(tokenizer, config))}
    trainer = GaudiTrainer(
        # A checkpoint's head is replaced if it has another number of classes.
        model=load_for_full_training(
            AutoModelForSequenceClassification, source, config=config, ignore_mismatched_sizes=args.do_train
        ),
        args=args,
        train_dataset=splits.get("train"),
        eval_dataset=splits.get("validation"),
        data_collator=DataCollatorWithPadding(tokenizer, **padding if data.pad_to_max_length else {}),
        processing_class=tokenizer,
        compute_metrics=scorer,
        preprocess_logits_for_metrics=lambda logits, _: logits[0] if isinstance(logits, tuple) else logits,
    )
    train_and_evaluate(trainer)
    if "test" in splits:
        write_predictions(trainer, splits["test"], classes)


if __name__ == "__main__":
    main()
