"""Read a Hub data set or local files into the splits that a run needs."""

from pathlib import Path

from datasets import Dataset, load_dataset
from datasets.exceptions import DatasetGenerationError
from transformers import TrainingArguments

from .arguments import DataArguments, logger

READERS = {
    ".json": Dataset.from_json,
    ".jsonl": Dataset.from_json,
    ".txt": Dataset.from_text,
    ".text": Dataset.from_text,
}


def read_file(name: str | Path) -> Dataset:
    """Read one file. Each line of a text file becomes a row with the column `text`."""
    path = Path(name)
    if not path.is_file():
        raise FileNotFoundError(f"There is no data file at {path.absolute()}. Check the path.")
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise ValueError(f"{path} is of an unknown type. Save it as one of: {', '.join(READERS)}.")
    if path.stat().st_size == 0:
        raise ValueError(f"{path} is empty. Pass a file with at least one row.")
    try:
        return reader(str(path))
    except (DatasetGenerationError, ValueError) as error:
        cause = error.__cause__ or error
        raise ValueError(f"{path} cannot be read ({cause}). Save it as valid UTF-8 {path.suffix}.") from error


def load_splits(data: DataArguments, args: TrainingArguments) -> dict[str, Dataset]:
    """Return `train` if the run trains, and `validation` if it evaluates."""
    found = dict(load_dataset(data.dataset_name, data.dataset_config_name)) if data.dataset_name else {}
    for split, file in (("train", data.train_file), ("validation", data.validation_file)):
        if file:
            found[split] = read_file(file)

    if data.validation_split_percentage and "validation" in found:
        logger.warning("--validation_split_percentage has no effect: there is validation data already.")
    elif data.validation_split_percentage and "train" in found:
        parts = found["train"].train_test_split(data.validation_split_percentage / 100, seed=args.seed)
        found.update(train=parts["train"], validation=parts["test"])

    splits = {}
    if args.do_train:
        if "train" not in found:
            raise ValueError(f"--do_train needs a train split, and the data has {list(found)}. Pass --train_file.")
        splits["train"] = first_rows(found["train"], data.max_train_samples)
    if args.do_eval:
        if "validation" not in found:
            raise ValueError(
                f"Evaluation needs a validation split, and the data has {list(found)}. "
                "Pass --validation_file or --validation_split_percentage."
            )
        splits["validation"] = first_rows(found["validation"], data.max_eval_samples)
    elif data.validation_file or data.validation_split_percentage:
        logger.warning("The validation data is not used. Pass --do_eval to evaluate on it.")
    return splits


def first_rows(rows: Dataset, limit: int | None) -> Dataset:
    return rows if limit is None else rows.select(range(min(limit, len(rows))))
