"""What the package tells the user."""

import logging
import os

logger = logging.getLogger("optimum_gaudi")


def say(message: str) -> None:
    """Show one message, once per job. At warning level, so that it appears with no logging set up."""
    if os.environ.get("RANK", "0") == "0":
        logger.warning("[optimum_gaudi] %s", message)
