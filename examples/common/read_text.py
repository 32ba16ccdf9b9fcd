"""Decode a file as people save it, and read plain text."""

import codecs
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

ROW_LIMIT = 2**24  # characters
PIECE = 2**16

Rows = Iterator[tuple[int, dict[str, Any]]]  # each with its line number

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Office file",
    b"\xd0\xcf\x11\xe0": "an Office file",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF file",
    b"{\\rtf": "rich text",
    b"version https://git-lfs": "a Git LFS pointer",
}
UNDECODED = re.compile("[\udc80-\udcff]")  # what `surrogateescape` puts for a bad byte
# Other alphabets, read as Windows-1252, give runs of accented letters, or symbols inside words.
NOT_WESTERN = re.compile(r"[À-ÿ][¡-ÿ]{3}|ƒ|[a-z][³¹¿¾][a-z]")


@dataclass
class TextFile:
    path: Path
    encoding: str = "utf-8"
    notes: Counter[str] = field(default_factory=Counter)  # what was left out or assumed, and how often

    def __post_init__(self) -> None:
        with self.path.open("rb") as file:
            head = file.read(4096)
        for magic, kind in NOT_TEXT.items():
            if head.startswith(magic):
                raise ValueError(f"{self.path} is {kind}, not {self.path.suffix} text. Export or unpack the data.")
        even, odd = head[::2].count(0), head[1::2].count(0)
        if marked := [encoding for mark, encoding in MARKS.items() if head.startswith(mark)]:
            self.encoding = marked[0]
        elif abs(even - odd) > len(head) / 4:
            self.encoding = "utf-16-be" if even > odd else "utf-16-le"
        elif self._is_windows_1252():
            self.encoding = "cp1252"

    def _is_windows_1252(self) -> bool:
        first_bad, sample, valid = 0, b"", 0
        with self.path.open(encoding="utf-8", errors="surrogateescape") as file:
            for number, piece in numbered(file):
                if piece.isascii():
                    continue
                if not UNDECODED.search(piece):
                    valid = valid or number
                elif len(sample) < PIECE:
                    first_bad = first_bad or number
                    sample += piece.encode(errors="surrogateescape")
        if not first_bad:
            return False
        if valid:
            raise self.error(first_bad, f"this is not UTF-8, but line {valid} is. Retype it, and save as UTF-8.")
        if NOT_WESTERN.search(sample.decode("cp1252", "replace")) or not from_bytes(sample, cp_isolation=["cp1252"]):
            raise self.error(first_bad, "the encoding is not UTF-8, UTF-16 or Windows-1252. Save the file as UTF-8.")
        return True

    def error(self, line: int, cause: str) -> ValueError:
        return ValueError(f"{self.path}, line {line}: {cause}")

    def too_long(self, line: int) -> ValueError:
        return self.error(line, f"a row is longer than {ROW_LIMIT:,} characters. Split it into shorter rows.")

    def pieces(self) -> Iterator[tuple[int, str]]:
        """The text with every kind of line end as `\\n`, in pieces that do not span lines."""
        number, piece = 1, ""
        with self.path.open(encoding=self.encoding, errors="surrogateescape") as file:
            try:
                for number, piece in numbered(file):
                    if not piece.isascii() and UNDECODED.search(piece):
                        raise self.error(number, f"this is not valid {self.encoding}. Save the file as UTF-8.")
                    yield number, piece
            except UnicodeError as error:
                number += piece.endswith("\n")
                raise self.error(number, f"from here on, {error}. Save the file again as UTF-8.") from error

    def lines(self) -> Iterator[tuple[int, str]]:
        line = ""
        for number, piece in self.pieces():
            line += piece
            if len(line) > ROW_LIMIT:
                raise self.too_long(number)
            if line.endswith("\n"):
                yield number, line.removeprefix("\ufeff")  # files that were joined keep their marks
                line = ""
        if line:
            yield number, line.removeprefix("\ufeff")


def numbered(file: Any) -> Iterator[tuple[int, str]]:
    number = 1
    while piece := file.readline(PIECE):
        yield number, piece
        number += piece.endswith("\n")


def text_rows(file: TextFile) -> Rows:
    for number, line in file.lines():
        yield number, {"text": line.rstrip()}
