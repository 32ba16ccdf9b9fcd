"""What summarization and translation share: fine-tune an encoder-decoder model on pairs of texts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset
from transformers import AutoModelForSeq2SeqLM, DataCollatorForSeq2Seq, EvalPrediction, PreTrainedTokenizerBase
from transformers.hf_argparser import HfArg

from optimum_gaudi import GaudiSeq2SeqTrainer, GaudiSeq2SeqTrainingArguments

from .arguments import DataArguments, ModelArguments, logger
from .data import UNLABELLED, load_splits
from .metrics import load_metric
from .models import load_config, load_for_full_training
from .reports import refuse_do_predict, report_rows, save_predictions
from .run import train_and_evaluate

PairReader = Callable[[dict[str, Any]], tuple[Any, Any]]


@dataclass
class Seq2SeqDataArguments(DataArguments):
    source_prefix: str = HfArg(default="", help="Put before every source. T5 expects one, such as 'summarize: '.")
    max_source_length: int = HfArg(default=1024, help="Longer sources are cut to this many tokens.")
    max_target_length: int = HfArg(default=128, help="Longer targets are cut to this many tokens.")
    pad_to_max_length: bool = HfArg(default=False, help="Pad every row to those lengths, not to its batch's longest.")
    ignore_pad_token_for_loss: bool = HfArg(default=True, help="Leave the targets' padding out of the loss.")
    num_beams: int | None = HfArg(default=None, help="Another name for --generation_num_beams.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for flag in ("max_source_length", "max_target_length"):
            if getattr(self, flag) < 3:
                raise SystemExit(f"--{flag} {getattr(self, flag)} leaves no room for text. Pass 3 or more.")


@dataclass
class Task:
    """How a script finds (source, target) in the rows of a split, and how it scores (predictions, references)."""

    pair_reader: Callable[[Dataset], PairReader]
    metric_name: str
    score: Callable[[Any, list[str], list[str]], dict[str, float]]
    first_token: int | None = None


def check_model(source: ModelArguments, data: Seq2SeqDataArguments) -> None:
    """Refuse a model of the wrong kind, and keep the lengths within its positions."""
    config = load_config(source)
    if not config.is_encoder_decoder:
        raise SystemExit(f"{source.model_name_or_path} is not an encoder-decoder model. Use one such as T5 or BART.")
    positions = getattr(config, "max_position_embeddings", None)
    for flag in ("max_source_length", "max_target_length"):
        if positions and getattr(data, flag) > positions:
            logger.warning("--%s is lowered to the model's %d positions.", flag, positions)
            setattr(data, flag, positions)


def read_pairs(rows: Dataset, pair_of: PairReader, split: str) -> Dataset:
    """Return the columns `source` and `target`, without the rows in which either is blank."""

    def as_text(row: dict[str, Any]) -> dict[str, str]:
        pair = pair_of(row)
        if any(isinstance(value, list | dict) for value in pair):
            raise SystemExit(f"A {split} row gives {str(pair)[:200]}, which is not two texts. Choose other columns.")
        source, target = ("" if value is None else str(value).strip() for value in pair)
        return {"source": source, "target": target}

    pairs = rows.map(as_text, remove_columns=rows.column_names).filter(lambda row: all(row.values()))
    if not len(pairs):
        raise SystemExit(f"The source or the target is blank in every {split} row. Pass data that has both.")
    return pairs


def tokenize(pairs: Dataset, tokenizer: PreTrainedTokenizerBase, data: Seq2SeqDataArguments) -> Dataset:
    """Add `input_ids`, `attention_mask` and `labels`, and note which rows were cut."""
    options = {"truncation": True, "padding": "max_length" if data.pad_to_max_length else False}

    def encode(batch: dict[str, list[str]]) -> dict[str, Any]:
        texts = [data.source_prefix + text for text in batch["source"]]
        inputs = tokenizer(texts, max_length=data.max_source_length, **options)
        targets = tokenizer(text_target=batch["target"], max_length=data.max_target_length, **options)
        labels = targets["input_ids"]
        if data.pad_to_max_length and data.ignore_pad_token_for_loss:
            labels = np.where(targets["attention_mask"], labels, UNLABELLED).tolist()
        whole = tokenizer(texts, text_target=batch["target"], verbose=False)
        return {
            "input_ids": inputs["input_ids"],
            "attention_mask": inputs["attention_mask"],
            "labels": labels,
            "source_cut": [len(ids) > data.max_source_length for ids in whole["input_ids"]],
            "target_cut": [len(ids) > data.max_target_length for ids in whole["labels"]],
        }

    return pairs.map(encode, batched=True)


def fine_tune(
    task: Task,
    tokenizer: PreTrainedTokenizerBase,
    source: ModelArguments,
    data: Seq2SeqDataArguments,
    args: GaudiSeq2SeqTrainingArguments,
) -> None:
    refuse_do_predict(args)
    check_model(source, data)
    generates = args.do_eval and args.predict_with_generate
    metric = load_metric(task.metric_name) if generates else None
    if args.do_eval and not generates:
        logger.info("Evaluation reports the loss only. Pass --predict_with_generate for %s.", task.metric_name)
    args.generation_max_length = args.generation_max_length or data.max_target_length
    args.generation_num_beams = data.num_beams or args.generation_num_beams

    # The data comes first, so that a bad file stops the run before a large model loads.
    splits, references = {}, []
    with args.main_process_first(desc="preparing the data"):
        for name, rows in load_splits(data, args).items():
            tokens = tokenize(read_pairs(rows, task.pair_reader(rows), name), tokenizer, data)
            notes = {
                "dropped with a blank source or target": len(rows) - len(tokens),
                f"sources cut to {data.max_source_length} tokens": sum(tokens["source_cut"]),
                f"targets cut to {data.max_target_length} tokens": sum(tokens["target_cut"]),
            }
            report_rows(name, len(rows), f"{len(tokens)} pairs", notes)
            splits[name] = tokens.select_columns(["input_ids", "attention_mask", "labels"])
            if name == "validation":
                # Decoded labels would be cut, and lack the characters that the tokenizer does not know.
                references = list(tokens["target"])

    def compute_metrics(output: EvalPrediction) -> dict[str, float]:
        ids = np.where(output.predictions == UNLABELLED, tokenizer.pad_token_id, output.predictions)
        texts = [text.strip() for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]
        pairs = zip(texts, references, strict=True)
        save_predictions(args, [{"prediction": text, "reference": reference} for text, reference in pairs])
        scores = {} if metric is None else task.score(metric, texts, references)
        return {**scores, "gen_len": float((ids != tokenizer.pad_token_id).sum(axis=1).mean())}

    model = load_for_full_training(AutoModelForSeq2SeqLM, source)
    if task.first_token is not None:
        model.generation_config.forced_bos_token_id = task.first_token
    label_padding = UNLABELLED if data.ignore_pad_token_for_loss else tokenizer.pad_token_id
    trainer = GaudiSeq2SeqTrainer(
        model=model,
        args=args,
        train_dataset=splits.get("train"),
        eval_dataset=splits.get("validation"),
        data_collator=DataCollatorForSeq2Seq(tokenizer, model=model, label_pad_token_id=label_padding),
        processing_class=tokenizer,
        compute_metrics=compute_metrics if generates else None,
    )
    train_and_evaluate(trainer)
