"""Read JSON Lines, a JSON array, or records under a `data` key, one record at a time."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import ijson

from .read_text import ROW_LIMIT, Rows, TextFile


def json_rows(file: TextFile) -> Rows:
    first = next((piece.lstrip() for _, piece in file.pieces() if piece.strip()), "")
    if not first:
        return
    if first.startswith("["):
        records = streamed(file, ijson.items_coro, "item")
    elif is_json_lines(file):
        records = one_per_line(file)
    else:
        records = streamed(file, ijson.items_coro, "data.item" if has_data_key(file) else "")
    for number, record in records:
        if not isinstance(record, dict):
            raise file.error(number, f'the record {record!r:.60} is not an object. Write it as {{"text": ...}}.')
        yield number, record


def is_json_lines(file: TextFile) -> bool:
    """Whether the first line is a whole record, and more follows."""
    pieces = (item for item in file.pieces() if item[1].strip())
    number, line = next(pieces, (0, ""))
    for at, piece in pieces:
        if at > number:
            try:
                json.loads(line.removeprefix("\ufeff"))
            except (ValueError, RecursionError):
                return False
            return True
        line += piece
        if len(line) > ROW_LIMIT:
            break
    return False


def one_per_line(file: TextFile) -> Iterator[tuple[int, Any]]:
    for number, line in file.lines():
        try:
            yield number, json.loads(line, object_pairs_hook=without_repeats) if line.strip() else {}
        except json.JSONDecodeError as error:
            cause = f"{error.msg} at column {error.pos + 1}"
            raise file.error(number, f"this is not valid JSON ({cause}). Write one whole object a line.") from error
        except (ValueError, RecursionError) as error:
            raise file.error(number, f"{error}. Correct the record.") from error


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = Record()
    for key, value in pairs:
        record[key] = value
    return record


class Record(dict[str, Any]):
    """Parsers keep the last value of a repeated key, and say nothing."""

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self:
            raise ValueError(f"the key `{key}` appears twice in one object")
        super().__setitem__(key, value)


def has_data_key(file: TextFile) -> bool:
    for _, (prefix, event, _) in streamed(file, ijson.parse_coro):
        if (prefix, event) == ("data.item", "start_map"):
            return True
        if (prefix, event) == ("", "end_map"):
            break
    return False


def streamed(file: TextFile, parser: Any, *prefix: str) -> Iterator[tuple[int, Any]]:
    """Feed ijson piece by piece, so that the line is known and a huge record is stopped early."""
    found, number, pending = ijson.sendable_list(), 1, 0
    options = {"map_type": Record} if prefix else {}
    sink = parser(found, *prefix, use_float=True, multiple_values=True, **options)
    try:
        for number, piece in file.pieces():
            pending += len(piece)
            if pending > ROW_LIMIT:
                raise file.too_long(number)
            try:
                sink.send(piece.encode())
            except ValueError as error:
                raise file.error(number, f"{error}. Correct the record.") from error
            if found:
                yield from ((number, item) for item in found)
                found.clear()
                pending = 0
        sink.close()
        yield from ((number, item) for item in found)
    except ijson.JSONError as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise file.error(number, f"this is not valid JSON ({cause}). Correct it, or export the file again.") from error
    finally:
        with suppress(ijson.JSONError):  # a parser that is left early complains of the missing end
            sink.close()
