"""Sizes of memory, as users write and read them."""

import math

from accelerate.utils import convert_file_size_to_int

from ..messages import in_units


def read_size(text: str) -> int | None:
    """The bytes in "80GiB" or "80 GB". None for anything else."""
    try:
        return convert_file_size_to_int(text.strip().upper()) or None  # to accelerate, a small b means bits
    except (ValueError, OverflowError):
        return None


def budget_in_bytes(budget: float | str, total: int) -> int:
    """`memory_budget` for a device that has `total` bytes."""
    if (size := read_size(str(budget))) is None:
        return int(_share(budget) * total)
    if size > total:
        raise ValueError(
            f"memory_budget={budget!r} is more than the device's {in_units(total)}. Pass less, or a share such as 0.85."
        )
    return size


def check_budget(budget: float | str | None) -> None:
    if budget is not None and read_size(str(budget)) is None:
        _share(budget)


def _share(budget: float | str) -> float:
    try:
        share = float(str(budget))
    except ValueError:
        share = math.nan
    if not 0 < share <= 1:
        raise ValueError(
            f"memory_budget={budget!r} is neither a share of the card nor a size. Pass a number above 0 and up to 1, "
            'such as 0.85, or a size with its unit, such as "80GiB".'
        )
    return share
