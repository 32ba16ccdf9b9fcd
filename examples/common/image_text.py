"""Turn rows of images, a question and an answer into a vision-language model's batches."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from datasets import Dataset
from jinja2 import TemplateError
from PIL import Image, ImageOps
from transformers import ProcessorMixin, TrainingArguments
from transformers.hf_argparser import HfArg

from .arguments import DataArguments
from .chat import MARKER, encode_chat
from .data import UNLABELLED, find_column
from .media import BadRow, MediaRows, load_media, open_cell, text_of
from .reports import report_rows

IMAGE, QUESTION, ANSWER = ("image", "images"), ("query", "question"), ("answers", "answer")


@dataclass
class ImageTextArguments(DataArguments):
    input_column_names: list[str] | None = HfArg(
        default=None,
        help="The column of images (paths from the table's folder; blank for none), then that of questions, which "
        "captions may do without. Default: image or images, and query or question.",
    )
    output_column_names: str | None = HfArg(default=None, help="The column of answers. Default: answers or answer.")
    max_seq_length: int | None = HfArg(
        default=None, help="A row with more tokens, its images' included, stops the run. Default: the model's limit."
    )

    def columns(self, rows: Dataset) -> list[str]:
        """The answer's, the image's and the question's, if there is one."""

        def usual(names: tuple[str, ...], flag: str) -> str:
            if found := next(filter(None, (find_column(rows, name, required=False) for name in names)), None):
                return found
            raise SystemExit(f"The data has the columns {rows.column_names} and none of {names}. Pass --{flag}.")

        inputs = self.input_column_names or [usual(names, "input_column_names") for names in (IMAGE, QUESTION)]
        if len(inputs) > 2:
            raise SystemExit(f"--input_column_names {' '.join(inputs)} is too many. Name the images', then the text's.")
        output = self.output_column_names or usual(ANSWER, "output_column_names")
        return [find_column(rows, name) for name in (output, *inputs)]


class Exchange(NamedTuple):
    images: list[Image.Image]
    question: str
    answer: str


def read_image(file: BinaryIO) -> Image.Image:
    """As a viewer shows it: upright, in 8-bit colour, and white where it is transparent."""
    name = getattr(file, "name", "an embedded file")
    try:
        with file:
            image = ImageOps.exif_transpose(Image.open(file))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise BadRow(f"{name} cannot be read as an image ({error}). Save it again as PNG or JPEG.") from error
    if image.mode in ("I", "F"):
        raise BadRow(f"{name} has 32-bit values, of which white could be any. Save it with 8 or 16 bits.")
    if image.mode.startswith("I;16"):  # `convert` would clip it to white
        image = image.convert("I").point(lambda value: value / 256)
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def read_exchange(folder: Path, answer: Any, image: Any, question: Any = None) -> Exchange:
    cells = image if isinstance(image, list) else [image]
    images = [read_image(open_cell(cell, folder)) for cell in cells if cell is not None and str(cell).strip()]
    answers = map(text_of, answer if isinstance(answer, list) else [answer])
    if isinstance(question, dict) and "en" in question:  # DocVQA has each question in several languages
        question = question["en"]
    exchange = Exchange(images, text_of(question), next(filter(None, answers), ""))
    if not exchange.answer:
        raise BadRow("the answer is empty, so there is nothing to learn. Write one, or remove the row.")
    if not (exchange.images or exchange.question):
        raise BadRow("there is neither an image nor a question. Add one, or remove the row.")
    return exchange


def render(turns: list[dict[str, str]], images: int, processor: ProcessorMixin) -> str:
    """A question and its answer in the processor's chat template."""
    question, answer = (turn["content"] for turn in turns)
    asked = [{"type": "image"}] * images + [{"type": "text", "text": question}] * bool(question)

    def write(text: str) -> str:
        reply = [{"type": "text", "text": text}]
        turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": reply}]
        return processor.apply_chat_template(turns, tokenize=False)

    # If the template puts nothing after an answer, the model would never learn to stop.
    open_ended = write(MARKER).rstrip().endswith(MARKER)
    return write(answer).rstrip() + processor.tokenizer.eos_token if open_ended else write(answer)


def collate(rows: list[Exchange], processor: ProcessorMixin) -> dict[str, torch.Tensor]:
    """Only an answer and the token that ends it are labelled."""
    tokenizer, images = processor.tokenizer, [row.images for row in rows]
    chats = [[{"role": "user", "content": row.question}, {"role": "assistant", "content": row.answer}] for row in rows]
    writers = [partial(render, images=len(row.images), processor=processor) for row in rows]
    texts = [write(chat) for write, chat in zip(writers, chats, strict=True)]
    batch = processor(
        text=texts,
        images=images if any(images) else None,
        add_special_tokens=not (tokenizer.bos_token and texts[0].startswith(tokenizer.bos_token)),
        padding=True,
        padding_side="right",  # left padding would move the real tokens' positions
        return_tensors="pt",
    )
    labels = torch.full_like(batch["input_ids"], UNLABELLED)
    for row, end in enumerate(batch["attention_mask"].sum(dim=1).tolist()):
        # The processor writes many tokens for each image, so the answer is found by counting from the end.
        ids, chosen = map(torch.tensor, encode_chat(chats[row], tokenizer, writers[row], wanted=[1]))
        tail = len(ids) - int(chosen.nonzero()[0])
        if not torch.equal(batch["input_ids"][row, end - tail : end], ids[-tail:]):
            raise ValueError("it changes the answer, or adds to it")
        labels[row, end - tail : end] = ids.where(chosen, UNLABELLED)[-tail:]
    return {**batch, "labels": labels}


def load_exchanges(
    data: ImageTextArguments, args: TrainingArguments, processor: ProcessorMixin, limit: int
) -> dict[str, MediaRows]:
    if data.max_seq_length is not None and not 0 < data.max_seq_length <= limit:
        raise SystemExit(f"--max_seq_length {data.max_seq_length} is outside what the model takes. Pass 1 to {limit}.")
    room, image_token = data.max_seq_length or limit, str(getattr(processor, "image_token", None) or "")

    def has_images(row: Exchange) -> bool:
        if image_token and image_token in row.question + row.answer:
            raise BadRow(f"the text holds {image_token}, which the chat template writes for each image. Take it out.")
        try:
            tokens = collate([row], processor)["input_ids"].shape[1]
        except (ValueError, TemplateError) as error:
            raise BadRow(f"the model's processor fails ({error}). Change or remove the row.") from error
        if tokens > room:
            cure = "Raise --max_seq_length" if tokens <= limit else "Shorten the text, or use fewer or smaller images"
            raise BadRow(f"the images and the text make {tokens} tokens, and there is room for {room}. {cure}.")
        return bool(row.images)

    splits = load_media(data, args, data.columns, read_exchange)
    for split, rows in splits.items():
        pictured = rows.check(has_images, args)
        report_rows(split, len(rows), f"{len(rows)} answers", {"with no image": pictured.count(False)})
        flag = "per_device_train_batch_size" if split == "train" else "per_device_eval_batch_size"
        if len(set(pictured)) > 1 and getattr(args, flag) > 1:
            try:
                collate([rows[pictured.index(kind)] for kind in (False, True)], processor)
            except ValueError as error:
                reason = f"The processor cannot put rows with and without an image in one batch ({error})."
                raise SystemExit(f"{reason} Pass --{flag} 1.") from error
    return splits
