"""Train all weights of a causal language model on plain text, from a checkpoint or from scratch.

python examples/run_clm.py --model_name_or_path distilbert/distilgpt2 --train_file book.txt \\
    --validation_split_percentage 5 --do_train --do_eval --output_dir out
"""

from dataclasses import dataclass

from common.arguments import parse_arguments
from common.from_scratch import ScratchArguments, make_config, make_model
from common.models import fit_length, load_tokenizer, longest_input
from common.run import train_and_evaluate
from common.text import TextArguments, drop_blank_rows, load_text, tokenize_blocks
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq
from transformers.hf_argparser import HfArg

from optimum_gaudi import GaudiTrainer


@dataclass
class BlockArguments(TextArguments):
    block_size: int | None = HfArg(default=None, help="Tokens per sequence. Default: the model's limit, up to 1024.")


def main(argv: list[str] | None = None) -> None:
    source, data, args = parse_arguments(ScratchArguments, BlockArguments, argv=argv)

    # The data comes first, so that a bad file stops the run before a large model loads.
    tokenizer, config = load_tokenizer(source), make_config(source)
    tokenizer.padding_side = "right"
    wanted = min(longest_input(tokenizer, config), 1024) if data.block_size is None else data.block_size
    length = fit_length("block_size", wanted, tokenizer, config)
    splits = {}
    with args.main_process_first(desc="preparing the data"):
        for split, rows in load_text(data, args).items():
            blocks = tokenize_blocks(drop_blank_rows(rows, ["text"], split), data, tokenizer, length, split)
            splits[split] = blocks.map(lambda batch: {"labels": batch["input_ids"]}, batched=True)

    trainer = GaudiTrainer(
        model=make_model(AutoModelForCausalLM, source, config, tokenizer),
        args=args,
        train_dataset=splits.get("train"),
        eval_dataset=splits.get("validation"),
        data_collator=DataCollatorForSeq2Seq(tokenizer, padding="max_length", max_length=length),
        processing_class=tokenizer,
    )
    train_and_evaluate(trainer, perplexity=True)


if __name__ == "__main__":
    main()
