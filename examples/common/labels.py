"""Work out from a label column whether a text model classifies or scores, and number the classes."""

import math
from typing import Any

from datasets import ClassLabel, Dataset
from transformers import PreTrainedConfig

from .arguments import logger


def label_names(rows: Dataset, column: str) -> list[str | None]:
    """Each row's label as text, so that 1 from JSON and "1" from CSV agree. A Hub data set marks no label with -1."""
    if isinstance(feature := rows.features[column], ClassLabel):
        return [None if label in (None, -1) else feature.names[label] for label in rows[column]]
    return [None if label is None else str(label).strip().removesuffix(".0") for label in rows[column]]


def as_number(name: str) -> float | None:
    try:
        return number if math.isfinite(number := float(name)) else None
    except ValueError:
        return None


def find_classes(
    names: set[str], feature: Any, config: PreTrainedConfig, regression: bool | None, training: bool
) -> list[str] | None:
    """The classes in the order of the model's outputs, or None for regression."""
    numbers = [as_number(name) for name in names]
    has_head = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    if regression is None:
        fractions = any(number is not None and not number.is_integer() for number in numbers)
        regression = fractions or (has_head and config.num_labels == 1 and not training)
    if regression:
        return None

    # A head that was trained before keeps its order.
    if has_head and config.num_labels > 1:
        known = [str(config.id2label[index]) for index in range(config.num_labels)]
        spellings = {name.casefold(): name for name in names}
        for candidate in ([spellings.get(name.casefold(), name) for name in known], [*map(str, range(len(known)))]):
            if names <= set(candidate):
                return candidate
    if isinstance(feature, ClassLabel):
        return feature.names
    if has_head and not training:
        raise SystemExit(f"The labels {sorted(names)[:20]} are not the model's, {config.id2label}. Use the model's.")
    if len(names) < 2:
        raise SystemExit(f"Every row has the label {min(names)!r}. Pass data with two classes or more.")
    if len({name.casefold() for name in names}) < len(names):
        logger.warning("Labels that differ in letter case only count as different classes.")
    return sorted(names, key=str if None in numbers else float)


def label_ids(names: list[str], classes: list[str] | None, split: str) -> list[int] | list[float]:
    if classes is None:
        if wrong := next((name for name in names if as_number(name) is None), None):
            raise SystemExit(
                f"The {split} label {wrong!r} is not a number. Correct it, or pass --do_regression False for classes."
            )
        return [float(name) for name in names]
    ids = {name: index for index, name in enumerate(classes)}
    if unknown := sorted(set(names) - set(ids)):
        raise SystemExit(
            f"The {split} labels {unknown[:20]} are not among the classes {classes[:20]}. "
            "Correct them, or add training rows that have them."
        )
    return [ids[name] for name in names]
