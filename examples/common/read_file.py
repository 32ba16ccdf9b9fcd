"""Turn one local file into a `Dataset` that is mapped from the cache on disk."""

import hashlib
import json
import logging
import re
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import chardet
import datasets
import pyarrow as pa
from pyarrow.parquet import ParquetFile

from .arguments import logger
from .cells import packed
from .read_table import OFFSETS, ROW_LIMIT, Rows, table_rows

JSON = (".json", ".jsonl", ".ndjson")
TABLES = {".csv": ",", ".tsv": "\t"}
SUFFIXES = (*JSON, *TABLES, ".txt", ".text", ".parquet")
# Given more one-byte encodings to choose from, chardet takes short Windows-1252 texts for them.
ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
BATCH_ROWS = 100
EMPTY = "it is empty: it has no row of data. Pass a file with at least one."
NOT_SPACE = re.compile(r"\S")


@dataclass
class Lines:
    """A file's lines, read anew by each loop. Every kind of line end becomes `\\n`."""

    path: Path
    encoding: str

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding)
        except LookupError as error:
            raise SystemExit(f"--encoding {self.encoding} is unknown. Use a name such as utf-8 or cp1251.") from error

    def __iter__(self) -> Iterator[str]:
        with self.path.open(encoding=self.encoding) as file:
            # Files that were joined have byte-order marks in the middle too.
            yield from (line.lstrip("\ufeff") for line in file)


def read_file(name: str | Path, encoding: str | None = None, *, pack: bool = False) -> datasets.Dataset:
    """Read one file, or end the script with one message. Each line of a text file is a row with the column `text`.

    With `pack`, JSON values of any shape are kept as text, for `cells.restored`.
    """
    path = Path(name).expanduser()
    suffix = path.suffix.strip().lower()
    if not path.is_file():
        raise SystemExit(f"There is no data file at {path.absolute()}. Check the path.")
    if suffix not in SUFFIXES:
        raise SystemExit(f"{path} is of an unknown type. Save it as one of: {', '.join(SUFFIXES)}.")
    try:
        if suffix == ".parquet":
            return read_parquet(path)
        encoding = encoding or find_encoding(path)
        return read_lines(Lines(path, encoding), suffix, pack)
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 20]
        raise SystemExit(f"{path}: {near!r} is not {encoding} text. Correct it, or pass another --encoding.") from error
    except (ValueError, OSError, RecursionError) as error:
        raise SystemExit(f"{path}: {error}") from error


def find_encoding(path: Path) -> str:
    content = path.read_bytes()  # all of it, since the first accent may come in the last line
    found = chardet.detect(
        content, max_bytes=len(content) + 1, include_encodings=ENCODINGS, no_match_encoding=None, compat_names=False
    )
    if (encoding := found["encoding"]) is None:
        raise ValueError("it is not text in UTF-8, UTF-16 or Windows-1252. Pass --encoding, or export it as UTF-8.")
    if encoding in ("cp1252", "utf-16-le", "utf-16-be"):  # neither a byte-order mark nor validity proves these
        logger.warning("%s is read as %s. If that is wrong, pass --encoding.", path, encoding)
    return encoding


def read_parquet(path: Path) -> datasets.Dataset:
    stamp = f"{path.resolve()} {path.stat().st_size} {path.stat().st_mtime_ns}"
    try:
        with ParquetFile(path) as file:
            if not file.metadata.num_rows:
                raise ValueError(EMPTY)
            return cached(hashlib.sha256(stamp.encode()).hexdigest(), file.schema_arrow, file.iter_batches(256))
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"it cannot be read as Parquet ({error}). Export or copy it again.") from error


def read_lines(lines: Lines, suffix: str, pack: bool) -> datasets.Dataset:
    # The first pass checks every row and finds the columns' types; the second writes.
    schema, count, digest, notes = pa.schema([]), 0, hashlib.sha256(), Counter[str]()
    for place, row in tidy_rows(lines, suffix, notes, pack):
        try:
            if (own := pa.schema(pa.array([row]).type)) != schema:
                schema = pa.unify_schemas([schema, own], promote_options="permissive")
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            raise ValueError(f"{place}: a value does not fit its column ({error}). Give each key one type.") from error
        digest.update(repr(row).encode())
        count += 1
    if not count:
        raise ValueError(EMPTY)
    remarks = "".join(f"; {times} {note}" for note, times in notes.items() if times)
    logger.log(logging.WARNING if remarks else logging.INFO, "%s: %d rows%s.", lines.path, count, remarks)
    try:
        return cached(digest.hexdigest(), schema, batches(tidy_rows(lines, suffix, notes, pack), schema))
    except pa.ArrowInvalid as error:
        raise ValueError(f"a value does not fit its column ({error}). Write it as text.") from error


def tidy_rows(lines: Lines, suffix: str, notes: Counter[str], pack: bool) -> Rows:
    """Drop blank rows, and give each column and each accent one spelling."""
    if next(iter(lines), "").startswith(("version https://git-lfs", "{\\rtf")):
        raise ValueError("it is a Git LFS pointer or rich text, not the data. Fetch it, or save it as plain text.")
    if suffix in JSON:
        rows = json_rows(lines)
    elif suffix in TABLES:
        rows = table_rows(lines, TABLES[suffix], notes)
    else:
        rows = ((f"line {number}", {"text": line.rstrip()}) for number, line in enumerate(lines, 1))
    spellings: dict[str, str] = {}
    for place, row in rows:
        if all(value is None or (isinstance(value, str) and not value.strip()) for value in row.values()):
            notes["blank rows dropped"] += 1
            continue
        named = {spellings.setdefault(folded(key), key.strip()): value for key, value in row.items()}
        if len(named) < len(row):
            raise ValueError(f"{place}: two of the names {list(row)} differ only in case or spaces. Rename one.")
        shown = repr(row)
        if len(shown) > ROW_LIMIT:
            raise ValueError(f"{place}: the row is longer than {ROW_LIMIT:,} characters. Split it into shorter rows.")
        notes["rows hold NUL characters (if the file is UTF-16, pass --encoding)"] += r"\x00" in shown
        tidy = named if OFFSETS in shown else {key: composed(value) for key, value in named.items()}
        yield place, {key: packed(value) for key, value in tidy.items()} if pack else tidy


def folded(name: str) -> str:
    return " ".join(name.split()).casefold()


def composed(value: object) -> object:
    if isinstance(value, dict):
        return {key: composed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [composed(item) for item in value]
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


def json_rows(lines: Lines) -> Rows:
    """JSON Lines, or else objects that may span lines, an array of them, or such an array under the key `data`."""
    if is_json_lines(lines):
        numbered = enumerate(lines, 1)
        found = ((f"line {number}", value) for number, line in numbered for value in decoded(line, number) or [{}])
    else:
        values = (record for value in decoded("".join(lines), 1) for record in unwrapped(value))
        found = ((f"record {number}", value) for number, value in enumerate(values, 1))
    for place, value in found:
        if not isinstance(value, dict):
            raise ValueError(f'{place}: {value!r:.60} is not an object. Write it as {{"text": ...}}.')
        yield place, value


def is_json_lines(lines: Lines) -> bool:
    """Whether the first line is a whole object, and more follows."""
    head = list(islice(filter(str.strip, lines), 2))
    try:
        return len(head) == 2 and isinstance(json.loads(head[0]), dict)
    except (ValueError, RecursionError):
        return False


def decoded(text: str, first_line: int) -> list[object]:
    """All the JSON values in a text."""
    values, end, text = [], 0, text.rstrip()
    while start := NOT_SPACE.search(text, end):
        try:
            value, end = json.JSONDecoder(object_pairs_hook=without_repeats).raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            line, cause = first_line + error.lineno - 1, f"{error.msg}: column {error.colno}"
            raise ValueError(f"line {line}: this is not valid JSON ({cause}). Correct it, or export again.") from error
        except (ValueError, RecursionError) as error:
            raise ValueError(f"from line {first_line} on: {error}. Correct the record.") from error
        values.append(value)
    return values


def without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """`json` would keep the last value of a repeated key, and say nothing."""
    if len(record := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key `{key}` appears twice in the object {record!r:.80}")
    return record


def unwrapped(value: object) -> list[object]:
    data = value.get("data") if isinstance(value, dict) else None
    if isinstance(data, list) and any(isinstance(item, dict) for item in data):
        return data
    return value if isinstance(value, list) else [value]


def batches(rows: Rows, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    while batch := [row for _, row in islice(rows, BATCH_ROWS)]:
        yield pa.RecordBatch.from_pylist(batch, schema)


def cached(key: str, schema: pa.Schema, content: Iterable[pa.RecordBatch]) -> datasets.Dataset:
    target = Path(datasets.config.HF_DATASETS_CACHE, "data-files", key, "rows.arrow")
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        # Several ranks may write at once, so each finishes its own copy first.
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            draft = Path(folder, target.name)
            with draft.open("wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
                for batch in content:
                    writer.write_batch(batch)
            draft.replace(target)
    return datasets.Dataset.from_file(str(target))
