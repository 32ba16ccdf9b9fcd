"""What the package tells the user."""

import logging
import os
from collections.abc import Iterable
from difflib import get_close_matches

logger = logging.getLogger("optimum_gaudi")


def warn_rank_zero(message: str) -> None:
    """Show one message, once per job. At warning level, so that it appears with no logging set up."""
    if os.environ.get("RANK", "0") == "0":
        logger.warning("[optimum_gaudi] %s", message)


def in_one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def in_units(size: float) -> str:
    """A number of bytes."""
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A question that names the known word nearest to a mistyped one. Empty if none is near."""
    return "".join(f"Did you mean '{guess}'?" for guess in get_close_matches(word, list(known), n=1))
