"""Turn one local file into a `Dataset` that is mapped from the cache on disk, not held in memory."""

import hashlib
import logging
import tempfile
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from pyarrow.parquet import ParquetFile

from .read_json import json_rows
from .read_table import table_rows
from .read_text import Rows, TextFile, text_rows

logger = logging.getLogger("examples")

READERS: dict[str, Callable[[TextFile], Rows]] = {
    ".json": json_rows,
    ".jsonl": json_rows,
    ".ndjson": json_rows,
    ".csv": table_rows,
    ".tsv": table_rows,
    ".txt": text_rows,
    ".text": text_rows,
}
BATCH_CHARACTERS = 2**20


def read_file(name: str | Path) -> datasets.Dataset:
    """Read one file. Each line of a text file becomes a row with the column `text`."""
    path = Path(name).expanduser()
    suffix = path.suffix.strip().lower()
    if not path.is_file():
        raise FileNotFoundError(f"There is no data file at {path.absolute()}. Check the path.")
    if suffix == ".parquet":
        return read_parquet(path)
    if suffix not in READERS:
        raise ValueError(f"{path} is of an unknown type. Save it as one of: {', '.join(READERS)}, .parquet.")

    # The first pass checks every row and finds the columns' types; the second writes.
    file = TextFile(path)
    schema, count, digest = pa.schema([]), 0, hashlib.sha256()
    for number, row in tidy_rows(file, READERS[suffix]):
        schema = widened(schema, row, file, number)
        digest.update(repr(row).encode())
        count += 1
    if not count:
        raise ValueError(f"{path} is empty: it has no row of data. Pass a file with at least one.")
    remarks = "".join(f"; {times} {note}" for note, times in file.notes.items() if times)
    if file.encoding == "cp1252":
        remarks += "; not UTF-8, so read as Windows-1252"
    logger.log(logging.WARNING if remarks else logging.INFO, "%s: %d rows%s.", path, count, remarks)
    try:
        return cached(digest.hexdigest(), schema, batches(tidy_rows(file, READERS[suffix]), schema))
    except pa.ArrowInvalid as error:
        raise ValueError(f"{path} holds a value that does not fit its column ({error}). Write it as text.") from error


def read_parquet(path: Path) -> datasets.Dataset:
    stamp = f"{path.resolve()} {path.stat().st_size} {path.stat().st_mtime_ns}"
    try:
        with ParquetFile(path) as file:
            if not file.metadata.num_rows:
                raise ValueError(f"{path} is empty: it has no row of data. Pass a file with at least one.")
            return cached(hashlib.sha256(stamp.encode()).hexdigest(), file.schema_arrow, file.iter_batches(256))
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path} cannot be read as Parquet ({error}). Export or copy it again.") from error


def folded(name: str) -> str:
    return " ".join(name.split()).casefold()


def tidy_rows(file: TextFile, reader: Callable[[TextFile], Rows]) -> Rows:
    """Drop blank rows, and give each column and each accent one spelling."""
    spellings: dict[str, str] = {}
    for number, row in reader(file):
        if all(value is None or (isinstance(value, str) and not value.strip()) for value in row.values()):
            file.notes["blank rows dropped"] += 1
            continue
        named = {spellings.setdefault(folded(key), key.strip()): value for key, value in row.items()}
        if len(named) < len(row):
            raise file.error(number, f"two of the names {list(row)} differ only in case or spaces. Rename one.")
        # Character offsets into a text would no longer fit a tidied one.
        try:
            if "answer_start" not in repr(row):
                named = {key: composed(item.strip() if reader is table_rows else item) for key, item in named.items()}
        except RecursionError as error:
            raise file.error(number, "the record is nested too deeply. Flatten it.") from error
        yield number, named


def composed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: composed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [composed(item) for item in value]
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


def widened(schema: pa.Schema, row: dict[str, Any], file: TextFile, number: int) -> pa.Schema:
    try:
        own = pa.schema(pa.array([row]).type)
        return schema if own == schema else pa.unify_schemas([schema, own], promote_options="permissive")
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise file.error(number, f"a value does not fit its column ({error}). Give each key one type.") from error


def batches(rows: Rows, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    batch, size = [], 0
    for _, row in rows:
        batch.append(row)
        size += len(repr(row))
        if size >= BATCH_CHARACTERS:
            yield pa.RecordBatch.from_pylist(batch, schema)
            batch, size = [], 0
    if batch:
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
