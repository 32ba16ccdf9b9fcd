"""Show the first row as a TRL trainer has prepared it, so that what is marked is what it learns."""

from datasets import Dataset
from transformers import Trainer

from .arguments import logger
from .chat import Template
from .data import UNLABELLED
from .preview import shortened, show_row


def check_lengths(trainer: Trainer, splits: dict[str, Dataset]) -> None:
    """TRL drops a row whose prompt fills --max_length, and does not say so."""
    for split, rows in splits.items():
        kept = len(trainer.train_dataset if split == "train" else trainer.eval_dataset)
        fault = f"no answer within their first {trainer.args.max_length} tokens"
        if not kept:
            raise SystemExit(f"All {split} rows have {fault}. Raise --max_length.")
        packed = getattr(trainer.args, "packing", False) or getattr(trainer.args, "eval_packing", False)
        if kept < len(rows) and not packed:
            logger.warning("%s: %d rows dropped with %s.", split, len(rows) - kept, fault)


def show_sequence(trainer: Trainer) -> None:
    row = trainer.train_dataset[0]
    learnt = [label != UNLABELLED for label in row.get("labels", row["input_ids"])]
    show_row("The first sequence", row["input_ids"], learnt, trainer.processing_class)


def show_pair(trainer: Trainer) -> None:
    batch = trainer.data_collator([trainer.train_dataset[0]])
    for index, side in enumerate(("chosen", "rejected")):
        real = batch["attention_mask"][index].bool()
        ids, learnt = (batch[key][index][real].tolist() for key in ("input_ids", "completion_mask"))
        show_row(f"The first {side} answer", ids, learnt, trainer.processing_class)


def show_prompt(trainer: Trainer) -> None:
    prompt = trainer.train_dataset[0]["prompt"]
    if isinstance(prompt, list):
        template = Template(trainer.processing_class, options=trainer.args.chat_template_kwargs or {})
        prompt = template(prompt, add_generation_prompt=True)
    logger.info("The first prompt, with the learnt part in ⟦ ⟧:\n%s⟦the model's own answers⟧", shortened(prompt))
