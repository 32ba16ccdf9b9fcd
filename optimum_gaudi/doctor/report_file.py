"""Writes the report to a file, and never over anything but an earlier report."""

import json
import tempfile
from pathlib import Path

from .report import SIGNATURE

DEFAULT_NAME = "gaudi-doctor-report.json"
_START = json.dumps(SIGNATURE, indent=2).removesuffix("\n}").encode()


def check_writable(path: Path) -> None:
    """Raises OSError if the report could not or should not go there. It leaves no trace."""
    if not path.exists():
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
        return
    if not path.is_file():
        raise FileExistsError(None, "It is not a regular file")
    with path.open("r+b") as file:
        if file.read(len(_START)) not in (b"", _START):
            raise FileExistsError(None, "It exists, and is not a report of gaudi-doctor")


def write(path: Path, report: str) -> None:
    check_writable(path)  # Minutes have passed since the first check.
    path.write_text(report + "\n")
