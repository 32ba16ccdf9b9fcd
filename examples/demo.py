"""Teach SmolLM2-135M to answer like a ship's officer, with LoRA, FP8 and FSDP.

gaudi-spawn --world_size 2 examples/demo.py
"""

import argparse
from pathlib import Path

import datasets
from common.adapters import AdapterArguments, add_adapters
from common.arguments import ModelArguments, logger, start_logging
from common.causal_lm import CausalDataArguments, make_collator, tokenize
from common.models import load_model, load_tokenizer
from common.read_file import read_file
from common.read_row import instruction_prompt
from transformers import AutoModelForCausalLM, set_seed

from optimum_gaudi import GaudiTrainer, GaudiTrainingArguments

SAMPLE = Path(__file__).parent / "data"


def answer(trainer: GaudiTrainer, question: str) -> str:
    """Every rank must call this: each holds only a part of the weights."""
    tokenizer = trainer.processing_class
    prompt = tokenizer(instruction_prompt(question), return_tensors="pt").to(trainer.args.device)
    trainer.model.eval()
    tokens = trainer.model.generate(
        **prompt, max_new_tokens=20, do_sample=False, use_cache=True, pad_token_id=tokenizer.pad_token_id
    )
    return tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    args = GaudiTrainingArguments(
        "out/demo",
        fp8=True,
        fsdp=True,
        max_steps=12,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=4,
        learning_rate=3e-3,
        logging_steps=2,
        save_strategy="no",
    )
    start_logging(args)
    set_seed(args.seed)
    datasets.disable_progress_bars()

    source = ModelArguments("HuggingFaceTB/SmolLM2-135M")
    data = CausalDataArguments(train_file=str(SAMPLE / "train.jsonl"), validation_file=str(SAMPLE / "held_out.jsonl"))
    tokenizer = load_tokenizer(source)
    with args.main_process_first(desc="preparing the data"):
        held_out = read_file(data.validation_file)
        train_tokens = tokenize(read_file(data.train_file), tokenizer, data, "train")
        held_out_tokens = tokenize(held_out, tokenizer, data, "held-out")

    adapter = AdapterArguments(lora_target_modules=["all-linear"], lora_dropout=0)
    trainer = GaudiTrainer(
        model=add_adapters(load_model(AutoModelForCausalLM, source), adapter, "CAUSAL_LM"),
        args=args,
        train_dataset=train_tokens,
        eval_dataset=held_out_tokens,
        data_collator=make_collator(tokenizer, data),
        processing_class=tokenizer,
    )

    question = held_out[0]["instruction"]
    logger.info("Trying the model before training...")
    # Evaluate before generating: it is what sends rank 0's weights to the other ranks.
    loss_before, answer_before = trainer.evaluate()["eval_loss"], answer(trainer, question)
    logger.info("Training...")
    trainer.train()
    trainer.save_model()
    logger.info("Trying the model after training...")
    loss_after, answer_after = trainer.evaluate()["eval_loss"], answer(trainer, question)

    logger.info("\nHeld-out loss:     %.3f before, %.3f after", loss_before, loss_after)
    logger.info("Held-out question: %s", question)
    logger.info("Answer before:     %r", answer_before)
    logger.info("Answer after:      %r", answer_after)
    logger.info("The adapter is in %s.", args.output_dir)


if __name__ == "__main__":
    main()
