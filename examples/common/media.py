"""Tables whose rows name image or audio files. A file is checked once at the start, and read again for each batch."""

import reprlib
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

from accelerate.utils import gather_object
from datasets import Dataset
from transformers import AutoProcessor, ProcessorMixin, TrainingArguments

from .arguments import DataArguments, ModelArguments
from .data import NUMBER, BadRow, load_splits
from .models import hub_options
from .reports import refuse_do_predict


@dataclass
class MediaRows(Sequence):
    """Gives `read(folder, *cells)` for each row. That must not be a dict, from which the trainer would drop keys."""

    rows: Dataset
    columns: list[str]
    read: Callable[..., Any]
    origin: str  # the table's file, or the data set's name

    def __post_init__(self) -> None:
        self.rows = self.rows.with_format("arrow")  # so that `datasets` does not decode embedded files itself

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        [row] = self.rows[index].to_pylist()
        origin = Path(self.origin).expanduser().absolute()
        return self.read(origin if origin.is_dir() else origin.parent, *(row[column] for column in self.columns))

    def check(self, measure: Callable[[Any], Any], args: TrainingArguments) -> list[Any]:
        """`measure` of each row. The ranks share the work and all stop at a bad row, so call it on all of them."""
        values, faults = [], []
        for index in range(args.process_index, len(self), args.world_size):
            try:
                values.append((index, measure(self[index])))
            except BadRow as error:
                faults.append((index, str(error)))
        if faults := sorted(gather_object(faults)):
            index, fault = faults[0]
            [row] = self.rows[index].to_pylist()
            brief = reprlib.Repr()
            brief.maxstring = 100
            shown = ", ".join(brief.repr(row[column]) for column in self.columns)
            others = f" {len(faults) - 1} more of the {len(self)} rows have faults." * (len(faults) > 1)
            raise SystemExit(f"{self.origin}: row {row[NUMBER]} ({shown}): {fault}{others}")
        return [value for _, value in sorted(gather_object(values))]

    def select(self, indices: list[int]) -> "MediaRows":
        return replace(self, rows=self.rows.select(indices))


def load_media(
    data: DataArguments, args: TrainingArguments, columns_of: Callable[[Dataset], list[str]], read: Callable[..., Any]
) -> dict[str, MediaRows]:
    refuse_do_predict(args)
    with args.main_process_first(desc="reading the data"):
        splits = load_splits(data, args, numbered=True)
    origins = {"train": data.train_file or data.dataset_name}
    origins["validation"] = data.validation_file or origins["train"]
    tables = {}
    for split, rows in splits.items():
        try:
            tables[split] = MediaRows(rows, columns_of(rows.remove_columns(NUMBER)), read, origins[split])
        except SystemExit as error:
            raise SystemExit(f"{origins[split]}: {error}") from error
    return tables


def open_cell(cell: Any, folder: Path) -> BinaryIO:
    """The file that a cell names, or holds as `datasets` embeds one."""
    if isinstance(cell, dict) and isinstance(cell.get("bytes"), bytes):
        return BytesIO(cell["bytes"])
    name = cell.get("path") if isinstance(cell, dict) else cell
    if not isinstance(name, str) or not name.strip():
        raise BadRow(f"{cell!r:.70} is not a file's path. Write the path there, or remove the row.")
    name = name.strip().replace("\\", "/")
    # Reading the table joined accents to their letters, and a file's name that came from a Mac keeps them apart.
    paths = [folder / Path(spelling).expanduser() for spelling in (name, unicodedata.normalize("NFD", name))]
    try:
        return next(filter(Path.is_file, paths)).open("rb")
    except StopIteration:
        raise BadRow(f"there is no file at {paths[0]}. Give a local path, absolute or from {folder}.") from None
    except OSError as error:
        raise BadRow(f"the file cannot be opened ({error}). Correct its path or its permissions.") from error


def text_of(cell: Any) -> str:
    if isinstance(cell, list | dict | bytes):
        raise BadRow(f"{cell!r:.70} is not text. Choose a column with text in it.")
    return "" if cell is None else str(cell).strip()


def load_processor(source: ModelArguments) -> ProcessorMixin:
    if source.tokenizer_name:
        raise SystemExit(f"--tokenizer_name {source.tokenizer_name} cannot replace the processor's own. Drop it.")
    try:
        return AutoProcessor.from_pretrained(source.model_name_or_path, **hub_options(source))
    except ImportError as error:
        reason = " ".join(str(error).split())
        cure = "Install the release that matches your torch with --no-deps, or pip may replace torch."
        raise SystemExit(f"The processor of {source.model_name_or_path} needs a package: {reason} {cure}") from error
