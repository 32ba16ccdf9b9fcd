"""Read a Hub data set or local files into the splits that a run needs."""

from datasets import Dataset, IterableDataset, load_dataset
from transformers import TrainingArguments

from .arguments import DataArguments, logger
from .read_file import folded, read_file

UNLABELLED = -100  # the label that losses pass over
NUMBER = "__row__"


class BadRow(ValueError):
    """What is wrong with a row, and the cure."""


def find_column(rows: Dataset | IterableDataset, wanted: str, required: bool = True) -> str | None:
    """The column's name as the data spells it. Letter case and stray spaces do not count."""
    present = list(rows.column_names or next(iter(rows), ()))
    found = spelling(wanted, present)
    if required and found is None:
        raise SystemExit(f"The data has no column `{wanted}`. Its columns are {present}.")
    return found


def spelling(wanted: str, present: list[str]) -> str | None:
    matches = [wanted] if wanted in present else [name for name in present if folded(name) == folded(wanted)]
    if len(matches) > 1:
        raise SystemExit(f"The columns {matches} could each be `{wanted}`. Rename all but one.")
    return matches[0] if matches else None


def load_splits(
    data: DataArguments,
    args: TrainingArguments,
    *,
    dataset_name: str | None = None,
    config_name: str | None = None,
    numbered: bool = False,
    pack: bool = False,
) -> dict[str, Dataset]:
    """Return `train` if the run trains, `validation` if it evaluates, and `test` if it predicts and there is one.

    `dataset_name` and `config_name` stand in for the flags. With --streaming, Hub splits are `IterableDataset`s.
    `numbered` adds the column `NUMBER`, with each row's place before any were held out. `pack` is `read_file`'s.
    """
    name, streaming = dataset_name or data.dataset_name, getattr(data, "streaming", False)
    if streaming and not name:
        logger.warning("--streaming has no effect: local files are read row by row into a cache on disk.")
    found = dict(load_dataset(name, config_name or data.dataset_config_name, streaming=streaming)) if name else {}
    for split, flag in (("train", "train_split_name"), ("validation", "eval_split_name")):
        if wanted := getattr(data, flag, None):
            if not name or getattr(data, f"{split}_file"):
                raise SystemExit(f"--{flag} {wanted} needs --dataset_name and no --{split}_file. Drop it.")
            try:
                found[split] = load_dataset(name, data.dataset_config_name, split=wanted)
            except ValueError as error:
                raise SystemExit(f"--{flag} {wanted}: {error}") from error
    files = {split: file for split in ("train", "validation", "test") if (file := getattr(data, f"{split}_file", None))}
    if data.encoding and all(file.lower().endswith(".parquet") for file in files.values()):
        logger.warning("--encoding has no effect: it applies to local text, CSV and JSON files.")
    found |= {split: read_file(file, data.encoding, pack=pack) for split, file in files.items()}
    if numbered:
        found = {split: rows.add_column(NUMBER, range(1, len(rows) + 1)) for split, rows in found.items()}

    if data.validation_split_percentage and "validation" in found:
        logger.warning("--validation_split_percentage has no effect: there is validation data already.")
    elif data.validation_split_percentage and "train" in found:
        found["train"], found["validation"] = hold_out(found["train"], data.validation_split_percentage, args.seed)

    splits = {}
    if args.do_train:
        if "train" not in found:
            raise SystemExit(f"--do_train needs a train split, and the data has {list(found)}. Pass --train_file.")
        splits["train"] = first_rows(found["train"], data.max_train_samples)
    if args.do_eval:
        if "validation" not in found:
            raise SystemExit(
                f"Evaluation needs a validation split, and the data has {list(found)}. "
                "Pass --validation_file or --validation_split_percentage."
            )
        splits["validation"] = first_rows(found["validation"], data.max_eval_samples)
    elif data.validation_file or data.validation_split_percentage:
        logger.warning("The validation data is not used. Pass --do_eval to evaluate on it.")
    if args.do_predict and not hasattr(data, "test_file"):
        logger.warning("--do_predict has no effect: this script does not predict.")
    elif args.do_predict and "test" in found:
        splits["test"] = first_rows(found["test"], getattr(data, "max_predict_samples", None))
    elif args.do_predict:
        logger.warning("--do_predict has no effect: there is no test split or test file.")
    elif getattr(data, "test_file", None):
        logger.warning("The test file is not used. Pass --do_predict to predict on it.")
    return splits


def hold_out(rows: Dataset | IterableDataset, percent: float, seed: int) -> tuple[Dataset, Dataset]:
    if isinstance(rows, Dataset):
        parts = rows.train_test_split(percent / 100, seed=seed)
        return parts["train"], parts["test"]

    # A stream has no length, so evenly spaced rows are held out.
    def held(index: int) -> bool:
        return (index * percent) % 100 < percent

    return (
        rows.filter(lambda _, index: not held(index), with_indices=True),
        rows.filter(lambda _, index: held(index), with_indices=True),
    )


def first_rows(rows: Dataset | IterableDataset, limit: int | None) -> Dataset:
    if limit is None:
        return rows
    return rows.take(limit) if isinstance(rows, IterableDataset) else rows.select(range(min(limit, len(rows))))
