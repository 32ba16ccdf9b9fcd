"""Read labelled images from a Hub data set, or from a folder with one subfolder per class."""

from dataclasses import dataclass
from pathlib import Path

import PIL.Image
from datasets import ClassLabel, Dataset, Image, load_dataset
from transformers import TrainingArguments
from transformers.hf_argparser import HfArg

from .data import find_column, first_rows
from .reports import report_rows


@dataclass
class ImageArguments:
    dataset_name: str | None = HfArg(default=None, help="A data set on the Hub.")
    dataset_config_name: str | None = HfArg(default=None, help="The configuration of that data set.")
    image_column_name: str = HfArg(default="image", help="That data set's column of images.")
    label_column_name: str = HfArg(default="label", help="That data set's column of classes.")
    train_dir: str | None = HfArg(default=None, help="A folder to train on, with one subfolder per class.")
    validation_dir: str | None = HfArg(default=None, help="Such a folder to evaluate on.")
    train_val_split: float = HfArg(default=0.15, help="The share to hold out if there is no validation data.")
    max_train_samples: int | None = HfArg(default=None, help="Train on this many images only.")
    max_eval_samples: int | None = HfArg(default=None, help="Evaluate on this many images only.")

    def __post_init__(self) -> None:
        if bool(self.dataset_name) == bool(self.train_dir or self.validation_dir):
            raise SystemExit("Pass either --dataset_name, or folders with --train_dir and --validation_dir.")
        if not 0 < self.train_val_split < 1:
            raise SystemExit(f"--train_val_split is {self.train_val_split:g}. Pass a share above 0 and below 1.")
        for flag in ("max_train_samples", "max_eval_samples"):
            if (limit := getattr(self, flag)) is not None and limit < 1:
                raise SystemExit(f"--{flag} {limit} leaves no images. Pass 1 or more.")


def read_folder(name: str, split: str) -> Dataset:
    root = Path(name)
    if not root.is_dir():
        raise SystemExit(f"There is no folder at {root.absolute()}. Check the path.")
    found = sorted(path.relative_to(root) for path in root.rglob("*") if path.is_file())
    files = [path for path in found if not any(part.startswith(".") for part in path.parts)]
    suffixes = {suffix for suffix, kind in PIL.Image.registered_extensions().items() if kind in PIL.Image.OPEN}
    images = [path for path in files if len(path.parts) > 1 and path.suffix.lower() in suffixes]
    if not images:
        raise SystemExit(f"{root} has no images in subfolders. Arrange them as {root / 'cat' / '1.png'}.")
    for path in images:
        try:
            with PIL.Image.open(root / path) as image:
                image.verify()
        except (OSError, SyntaxError, PIL.Image.DecompressionBombError) as error:
            raise SystemExit(f"{root / path} cannot be read as an image ({error}). Replace or remove it.") from error
    skipped = {"skipped as not an image in a class's folder": len(files) - len(images)}
    report_rows(split, len(files), f"{len(images)} images", skipped)
    paths, classes = [str(root.absolute() / path) for path in images], [path.parts[0] for path in images]
    return Dataset.from_dict({"pixel_values": paths, "labels": classes}).cast_column("pixel_values", Image())


def read_hub_split(rows: Dataset, data: ImageArguments, split: str) -> Dataset:
    image, label = find_column(rows, data.image_column_name), find_column(rows, data.label_column_name)
    if not isinstance(rows.features[image], Image):
        raise SystemExit(f"The column `{image}` holds no images. Name the right one with --image_column_name.")
    kind = rows.features[label]
    values = rows.with_format("arrow")[label].to_pylist() if len(rows) else []
    if isinstance(kind, ClassLabel):  # which marks an unlabelled row with -1
        values = [None if value is None or value < 0 else kind.names[value] for value in values]
    kept = [at for at, value in enumerate(values) if value is not None]
    if not kept:
        raise SystemExit(f"No {split} row has a class in `{label}`. Name the right column with --label_column_name.")
    report_rows(split, len(rows), f"{len(kept)} images", {"dropped with no class": len(rows) - len(kept)})
    images = rows.select_columns(image).add_column("labels", [str(value) for value in values]).select(kept)
    return images if image == "pixel_values" else images.rename_column(image, "pixel_values")


def load_images(data: ImageArguments, args: TrainingArguments) -> tuple[dict[str, Dataset], list[str]]:
    """Return the splits that the run needs and the names of all classes.

    The columns are `pixel_values` (images) and `labels` (names): the trainer drops what the model has no input for.
    """
    if data.dataset_name:
        hub = load_dataset(data.dataset_name, data.dataset_config_name)
        found = {split: read_hub_split(hub[split], data, split) for split in ("train", "validation") if split in hub}
    else:
        folders = {"train": data.train_dir, "validation": data.validation_dir}
        found = {split: read_folder(folder, split) for split, folder in folders.items() if folder}
    if "train" not in found and (args.do_train or not found):
        raise SystemExit("The data has no train split. Pass --train_dir, or a data set that has one.")

    classes = {split: set(rows["labels"]) for split, rows in found.items()}
    names = sorted(set().union(*classes.values()))
    if args.do_train and (unseen := set(names) - classes["train"]):
        raise SystemExit(f"The classes {sorted(unseen)} have no training images. Add some, or correct their names.")
    if args.do_train and len(names) < 2:
        raise SystemExit(f"The only class is {names[0]}. Pass images of two classes or more.")
    if args.do_eval and "validation" not in found:
        parts = found["train"].train_test_split(data.train_val_split, seed=args.seed)
        found = {"train": parts["train"], "validation": parts["test"]}

    limits = {"train": data.max_train_samples, "validation": data.max_eval_samples}
    wanted = [split for split, needed in (("train", args.do_train), ("validation", args.do_eval)) if needed]
    # Images are often sorted by class, so the first few would all be alike.
    return {split: first_rows(found[split].shuffle(seed=args.seed), limits[split]) for split in wanted}, names
