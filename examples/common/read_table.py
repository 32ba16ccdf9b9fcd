"""Read CSV and TSV with the `csv` module: find the separator and the header, and keep every cell as text."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice, tee
from typing import NamedTuple

SEPARATORS = ",;\t|"
SAMPLE_ROWS = 100
ROW_LIMIT = 2**24  # characters
OFFSETS = "answer_start"  # counts characters, so a row that has it must stay as it is
LETTER = re.compile(r"[^\W\d_]")
NUMBER = re.compile(r"-?\d[\d.,]*")
UNIT = re.compile(r"\(.{1,12}\)|\[.{1,12}\]|[-%]")

Rows = Iterator[tuple[str, dict[str, object]]]  # each with its place in the file, such as "line 3"


class Record(NamedTuple):
    line: int
    written: str
    padded: list[str]
    cells: list[str]  # without the spaces around them

    @property
    def width(self) -> int:
        return max((at for at, cell in enumerate(self.cells, 1) if cell), default=0)

    def fits(self, header: "Record") -> bool:
        return len(self.cells) >= header.width >= self.width

    def unpadded(self, cell: str) -> str:
        """Spaces inside quotes stay. `csv` does not tell which cells had quotes, but the row as written does."""
        return cell if '"' + cell.replace('"', '""') + '"' in self.written else cell.strip()


def table_rows(lines: Iterable[str], usual_separator: str, notes: Counter[str]) -> Rows:
    """`lines` is read more than once. What is left out is counted in `notes`."""
    declared = re.fullmatch(r'"?sep=(.)"?\n', next(iter(lines), ""), re.IGNORECASE)  # Excel's first line
    samples, quoted = {}, {}
    for separator in declared[1] if declared else usual_separator + SEPARATORS.replace(usual_separator, ""):
        quoted[separator] = separator != "\t" or quotes_pair_up(lines)
        rows = islice(records(lines, separator, quoted[separator], strict=False), 1 if declared else 0, None)
        samples[separator] = list(islice((row for row in rows if any(row.cells)), SAMPLE_ROWS))
    if not all(samples.values()):
        return
    separator, header = choose_separator(samples)
    check_header(header, [row for row in samples[separator] if row.line > header.line])
    notes["file with unpaired quotes, so all quotes are kept as text"] += not quoted[separator]

    names = header.cells
    for row in records(lines, separator, quoted[separator]):
        if row.line <= header.line:
            notes["rows above the header skipped"] += row.line < header.line
        elif row.cells == names and header.width > 1:
            notes["repeated headers dropped"] += 1
        elif any(row.cells) and not row.fits(header):
            raise ValueError(
                f"line {row.line}: the row has {len(row.cells)} cells, and the header on line {header.line} has "
                f"{header.width}. Put quotes around text that holds {separator!r} or a line break, and remove notes."
            )
        else:
            nameless = any(cell for name, cell in zip(names, row.cells, strict=False) if not name)
            notes["cells in a column with no name ignored"] += nameless
            named = {name: cell for name, cell in zip(names, row.padded, strict=False) if name}
            if OFFSETS not in repr(named):
                named = {name: row.unpadded(cell) for name, cell in named.items()}
            yield f"line {row.line}", named


def records(lines: Iterable[str], separator: str, quoted: bool, strict: bool = True) -> Iterator[Record]:
    csv.field_size_limit(ROW_LIMIT)
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    offsets = any(OFFSETS in line for line in islice(lines, SAMPLE_ROWS))
    to_parse, as_written = tee(lines)
    reader = csv.reader(to_parse, delimiter=separator, quoting=quoting, skipinitialspace=not offsets, strict=strict)
    done = 0
    try:
        for cells in reader:
            written = "".join(islice(as_written, reader.line_num - done))
            yield Record(done + 1, written, cells, [cell.strip() for cell in cells])
            done = reader.line_num
    except csv.Error as error:
        cure = 'Close each quoted cell, and write a quote inside one as "".'
        raise ValueError(f"line {done + 1}: the quotes in this row do not pair up ({error}). {cure}") from error


def quotes_pair_up(lines: Iterable[str]) -> bool:
    """Spreadsheets quote the cells of a TSV file. Most corpora do not, and their quotes are part of the text."""
    try:
        return not any("\t" in cell and "\n" in cell for row in records(lines, "\t", True) for cell in row.padded)
    except ValueError:
        return False


def choose_separator(samples: dict[str, list[Record]]) -> tuple[str, Record]:
    """The separator under which most rows fit a header, and that header."""

    def merit(candidate: tuple[str, Record]) -> tuple[int, int]:
        separator, header = candidate
        return sum(row.fits(header) for row in samples[separator]), header.width

    if found := [(separator, header) for separator, rows in samples.items() if (header := find_header(rows))]:
        return max(found, key=merit)
    # The file has one column, or faults. Rows that do not fit the first one are reported later.
    separator = max(samples, key=lambda each: samples[each][0].width)
    return separator, samples[separator][0]


def find_header(sample: list[Record]) -> Record | None:
    """The first row that names every column, if what is above it is a title or is set off by a blank row."""
    lengths = Counter(len(row.cells) for row in sample)
    length = max(lengths, key=lambda each: (lengths[each], each))
    # The first column may lack a name: pandas writes its index so.
    used = {at for row in sample if len(row.cells) == length for at, cell in enumerate(row.cells) if cell and at}
    for index, row in enumerate(sample):
        cells = row.cells
        if used and len(cells) > max(used) and are_names([cells[0] or "index", *(cells[at] for at in used)]):
            above = [list(filter(None, each.cells)) for each in sample[:index]]
            set_off = index > 0 and row.line > sample[index - 1].line + 1
            # `text` alone is the header of a single column, and a sentence is more likely data than a name.
            titles = all(len(each) == 1 and each[0].lower() != "text" for each in above)
            sentence = any(cell.endswith((".", "!")) for cell in cells)
            return row if not above or ((set_off or titles) and not sentence) else None
    return None


def are_names(cells: Iterable[str]) -> bool:
    return all(LETTER.search(cell) and not cell.endswith(":") for cell in cells)


def check_header(header: Record, below: list[Record]) -> None:
    """Refuse a header that would lose a column or a row of data, or that goes on in the next row."""
    names = [name.casefold() for name in header.cells if name]
    cure = "Start the table with one row that gives each column a name of its own."
    if not are_names(names):
        raise ValueError(f"line {header.line}: {header.cells!r:.80} does not look like column names. {cure}")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"line {header.line}: two columns are called `{repeated[0]}`. {cure}")
    if not below:
        return
    line, filled = below[0].line, list(filter(None, below[0].cells))
    if header.width > 1 and all(map(UNIT.fullmatch, filled)):
        raise ValueError(f"line {line}: {filled} looks like a row of units. Remove it, or move it down if it is data.")
    columns = zip(*(row.cells for row in below), strict=False)
    if len(below) > 3 and are_names(filled) and any(top and all(map(NUMBER.fullmatch, rest)) for top, *rest in columns):
        raise ValueError(f"line {line}: a word above a column of numbers: a second header? Remove or correct the row.")
