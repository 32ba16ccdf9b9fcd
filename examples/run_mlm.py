"""Train a masked language model on plain text, from a checkpoint or from scratch.

python examples/run_mlm.py --model_name_or_path FacebookAI/roberta-base --train_file book.txt \\
    --validation_split_percentage 5 --do_train --do_eval --output_dir out
"""

from dataclasses import dataclass
from typing import Any

from common.arguments import parse_arguments
from common.from_scratch import ScratchArguments, make_config, make_model
from common.models import fit_length, load_tokenizer, longest_input
from common.run import train_and_evaluate
from common.text import TextArguments, drop_blank_rows, load_text, tokenize_blocks, tokenize_rows
from transformers import AutoModelForMaskedLM, DataCollatorForLanguageModeling
from transformers.hf_argparser import HfArg

from optimum_gaudi import GaudiTrainer

MOST_DRAWS = 100


@dataclass
class MaskingArguments(TextArguments):
    max_seq_length: int | None = HfArg(default=None, help="Tokens per sequence. Default: the model's, up to 1024.")
    mlm_probability: float = HfArg(default=0.15, help="The share of tokens to predict.")
    line_by_line: bool = HfArg(default=False, help="One sequence per row, instead of joining rows into blocks.")
    pad_to_max_length: bool = HfArg(default=False, help="Pad single rows to max_seq_length, as blocks always are.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.mlm_probability <= 1:
            raise SystemExit(f"--mlm_probability is {self.mlm_probability:g}. Pass more than 0, up to 1.")


class MaskingCollator(DataCollatorForLanguageModeling):
    """Draws again if no token of a small batch was masked, as its loss would be NaN."""

    def torch_call(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        for _ in range(MOST_DRAWS):
            batch = super().torch_call(examples)
            if (batch["labels"] >= 0).any():
                break
        return batch


def main(argv: list[str] | None = None) -> None:
    source, data, args = parse_arguments(ScratchArguments, MaskingArguments, argv=argv)

    # The data comes first, so that a bad file stops the run before a large model loads.
    tokenizer, config = load_tokenizer(source), make_config(source)
    if tokenizer.mask_token is None:
        raise SystemExit(f"{tokenizer.name_or_path} has no mask token. Use a masked model, or run_clm.py for this one.")
    wanted = min(longest_input(tokenizer, config), 1024) if data.max_seq_length is None else data.max_seq_length
    length = fit_length("max_seq_length", wanted, tokenizer, config)
    splits = {}
    with args.main_process_first(desc="preparing the data"):
        for split, rows in load_text(data, args).items():
            filled = drop_blank_rows(rows, ["text"], split)
            if data.line_by_line:
                splits[split] = tokenize_rows(filled, ["text"], tokenizer, length, split)
            else:
                splits[split] = tokenize_blocks(filled, data, tokenizer, length, split)

    padded = length if data.pad_to_max_length or not data.line_by_line else None
    trainer = GaudiTrainer(
        model=make_model(AutoModelForMaskedLM, source, config, tokenizer),
        args=args,
        train_dataset=splits.get("train"),
        eval_dataset=splits.get("validation"),
        data_collator=MaskingCollator(tokenizer, mlm_probability=data.mlm_probability, pad_to_multiple_of=padded),
        processing_class=tokenizer,
    )
    train_and_evaluate(trainer, perplexity=True)


if __name__ == "__main__":
    main()
