"""Train, save, evaluate and report. Every rank calls these; rank 0 prints and writes."""

import math
from collections.abc import Sized

from transformers import Trainer


def train_and_evaluate(trainer: Trainer, *, perplexity: bool = False) -> None:
    """Do what --do_train and --do_eval ask for, and write train_results.json and eval_results.json."""
    if trainer.args.do_train:
        metrics = trainer.train(resume_from_checkpoint=trainer.args.resume_from_checkpoint).metrics
        trainer.save_model()
        trainer.save_state()
        if isinstance(trainer.train_dataset, Sized):
            metrics["train_samples"] = len(trainer.train_dataset)
        if perplexity:
            metrics["train_perplexity"] = to_perplexity(metrics["train_loss"])
        report(trainer, "train", metrics)
    if trainer.args.do_eval:
        metrics = trainer.evaluate()
        if isinstance(trainer.eval_dataset, Sized):
            metrics["eval_samples"] = len(trainer.eval_dataset)
        if perplexity:
            metrics["perplexity"] = to_perplexity(metrics["eval_loss"])
        report(trainer, "eval", metrics)


def to_perplexity(loss: float) -> float:
    try:
        return math.exp(loss)
    except OverflowError:
        return math.inf


def report(trainer: Trainer, split: str, metrics: dict[str, float]) -> None:
    trainer.log_metrics(split, metrics)
    trainer.save_metrics(split, metrics)
