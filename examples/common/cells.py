"""Carry JSON values through Arrow unchanged.

Arrow gives all objects of a column the same keys in the same order, and each key one type. A tool call would gain the
other calls' arguments as nulls, and text could not stand beside a list of parts.
"""

import json
from collections.abc import Mapping

PACKED = "\ue000json\ue000"  # private-use characters, so no text begins with them


def packed(value: object) -> str | None:
    """The value as a cell of a text column."""
    return value if value is None or isinstance(value, str) else PACKED + json.dumps(value)


def restored(cell: object, feature: object) -> object:
    """The value as it was written, from a raw Arrow cell and its `datasets` feature."""
    if isinstance(cell, str) and (cell.startswith(PACKED) or type(feature).__name__ == "Json"):
        return json.loads(cell.removeprefix(PACKED))
    if isinstance(cell, dict) and isinstance(feature, Mapping):
        # In a Parquet file or a Hub data set, a null stands for a key that only other objects have.
        return {key: restored(item, feature[key]) for key, item in cell.items() if item is not None}
    if isinstance(cell, list):
        return [restored(item, getattr(feature, "feature", None)) for item in cell]
    return cell


def is_blank(cell: object) -> bool:
    return cell in (None, [], {}) or (isinstance(cell, str) and not cell.strip())
