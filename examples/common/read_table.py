"""Read CSV and TSV: find the separator and the header, and keep every cell as text."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile, islice

from .read_text import ROW_LIMIT, Rows, TextFile

SEPARATORS = ",;\t|"
SAMPLE_ROWS = 100
LETTER = re.compile(r"[^\W\d_]")
NUMBER = re.compile(r"-?\d[\d.,]*")
TOTAL = re.compile(r"(grand )?totals?:?|sum", re.IGNORECASE)
UNIT = re.compile(r"\(.{1,12}\)|\[.{1,12}\]|[-%]")

Cells = tuple[int, list[str]]  # the line on which a row starts, and its cells


@dataclass
class Layout:
    separator: str
    quoted: bool
    header_line: int
    names: list[str]
    fitting_rows: int = 0
    second_header_line: int = 0


def table_rows(file: TextFile) -> Rows:
    layout = find_layout(file)
    if layout is None:
        return
    names, width = layout.names, filled_width(layout.names)
    named = [name.casefold() for name in names if name]
    if repeated := [name for name in named if named.count(name) > 1]:
        raise file.error(layout.header_line, f"two columns are called `{repeated[0]}`. Keep one row of distinct names.")
    if layout.second_header_line:
        cure = "Keep one row of column names, or correct the value."
        raise file.error(layout.second_header_line, f"a word above a column of numbers: a second header? {cure}")
    if not layout.quoted:
        file.notes["file with unpaired quotes, so all quotes are kept as text"] = 1
    last: Cells | None = None
    for number, cells in parsed(file, layout.separator, layout.quoted):
        bare = [cell.strip() for cell in cells]
        if number <= layout.header_line:
            file.notes["rows above the header skipped"] += number < layout.header_line
        elif not any(bare):
            yield number, {}
        elif bare == names and width > 1:
            file.notes["repeated headers dropped"] += 1
        elif len(bare) < width or filled_width(bare) > width:
            raise file.error(
                number,
                f"the row has {len(bare)} cells, and the header on line {layout.header_line} has {width}. "
                f"Put quotes around text that holds {layout.separator!r} or a line break, and remove any notes.",
            )
        elif last is None and width > 1 and all(UNIT.fullmatch(cell) for cell in bare if cell):
            raise file.error(number, f"{bare} looks like a row of units. Remove it, or move it down if it is data.")
        else:
            if any(cell for name, cell in zip(names, bare, strict=False) if not name):
                file.notes["cells in a column with no name ignored"] += 1
            last = number, bare
            yield number, {name: cell for name, cell in zip(names, cells, strict=False) if name}
    if last and width > 1 and is_total(last[1]):
        raise file.error(last[0], f"{last[1]} looks like a row of totals. Remove it, or move it up if it is data.")


def is_total(cells: list[str]) -> bool:
    words = [cell for cell in cells if LETTER.search(cell)]
    return len(words) == 1 and bool(TOTAL.fullmatch(words[0]))


def filled_width(cells: list[str]) -> int:
    return len(list(dropwhile(lambda cell: not cell, reversed(cells))))


def parsed(file: TextFile, separator: str, quoted: bool, strict: bool = True) -> Iterator[Cells]:
    csv.field_size_limit(ROW_LIMIT)
    # Offsets into a cell count its leading spaces.
    has_offsets = any("answer_start" in line for _, line in islice(file.lines(), SAMPLE_ROWS))
    reader = csv.reader(
        (line for _, line in file.lines()),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=not has_offsets,
        strict=strict,
    )
    start = 1
    try:
        for cells in reader:
            if sum(map(len, cells)) > ROW_LIMIT:
                raise file.too_long(start)
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        cure = 'Close each quoted cell, and write a quote inside one as "".'
        raise file.error(start, f"the quotes in this row do not pair up ({error}). {cure}") from error


def find_layout(file: TextFile) -> Layout | None:
    """The separator under which most rows fit a header. If there is none, the file has one column."""
    usual = "\t" if file.path.suffix.lower() == ".tsv" else ","
    declared = re.fullmatch(r'"?sep=(.)"?\n', next(file.lines(), (0, ""))[1], re.IGNORECASE)
    separators = declared[1] if declared else usual + SEPARATORS.replace(usual, "")
    samples, layouts = {}, []
    for separator in separators:
        quoted = separator != "\t" or quotes_pair_up(file)
        rows = islice(parsed(file, separator, quoted, strict=False), bool(declared), None)
        filled = ((number, [cell.strip() for cell in cells]) for number, cells in rows if "".join(cells).strip())
        sample = list(islice(filled, SAMPLE_ROWS))
        if not sample:
            return None
        samples[separator] = Layout(separator, quoted, *sample[0], second_header_line=second_header(sample[1:]))
        if header := find_header(sample):
            below = [row for row in sample if row[0] > header[0]]
            fitting = sum(len(cells) >= filled_width(header[1]) >= filled_width(cells) for _, cells in sample)
            layouts.append(Layout(separator, quoted, *header, fitting, second_header(below)))
    if layouts:
        return max(layouts, key=lambda layout: (layout.fitting_rows, filled_width(layout.names)))
    # The first row is the header, and a row that does not fit it is reported as such.
    first = max(samples.values(), key=lambda layout: filled_width(layout.names))
    if not are_names([name for name in first.names if name]):
        cause = f"{first.names!r:.80} does not look like column names"
        raise file.error(first.header_line, f"{cause}. Start the file with one row that names every column.")
    return first


def quotes_pair_up(file: TextFile) -> bool:
    """Spreadsheets quote the cells of a TSV file. Most corpora do not, and their quotes are part of the text."""
    with suppress(ValueError):
        return all(not any("\t" in cell and "\n" in cell for cell in cells) for _, cells in parsed(file, "\t", True))
    return False


def are_names(cells: list[str]) -> bool:
    return all(LETTER.search(cell) and not cell.endswith(":") for cell in cells)


def second_header(rows: list[Cells]) -> int:
    """The line of the first row, if it is all words though some column holds only numbers below it."""
    if len(rows) < 4 or not are_names([cell for cell in rows[0][1] if cell]):
        return 0
    columns = zip(*(cells for _, cells in rows), strict=False)
    return rows[0][0] if any(top and all(map(NUMBER.fullmatch, rest)) for top, *rest in columns) else 0


def find_header(sample: list[Cells]) -> Cells | None:
    """The first row that names every column, if what is above it is a title or is set off by a blank row."""
    lengths = Counter(len(cells) for _, cells in sample)
    length = max(lengths, key=lambda each: (lengths[each], each))
    # The first column may lack a name: pandas writes its index so.
    used = {at for _, cells in sample if len(cells) == length for at, cell in enumerate(cells) if cell and at}
    for index, (number, cells) in enumerate(sample):
        if not used or len(cells) <= max(used) or not are_names([cells[at] for at in used] + [cells[0] or "index"]):
            continue
        above = [[cell for cell in row if cell] for _, row in sample[:index]]
        set_off = index and number > sample[index - 1][0] + 1
        # `text` alone is the header of a single column, and a sentence is more likely data than a name.
        titles = all(len(row) == 1 and row[0].lower() != "text" for row in above)
        if not above or ((set_off or titles) and not any(cell.endswith((".", "!")) for cell in cells)):
            return number, cells
        break
    return None
