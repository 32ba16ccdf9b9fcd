"""Fine-tune with TRL's SFTTrainer. Two mixins add the Gaudi device, FP8 and sharding.

gaudi-spawn --world_size 2 examples/run_sft_trl.py --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \\
    --dataset_name trl-lib/Capybara --fp8 True --fsdp True --do_train --output_dir out

The data has one of TRL's formats: `text`, `messages`, or `prompt` and `completion`.
"""

from dataclasses import dataclass

from common.arguments import DataArguments, ModelArguments, parse_arguments
from common.data import find_column, load_splits
from common.models import load_for_full_training, load_tokenizer
from common.run import train_and_evaluate
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

from optimum_gaudi import GaudiArgumentsMixin, GaudiTrainerMixin


@dataclass
class Source:
    # SFTConfig has --trust_remote_code itself, so the other examples' ModelArguments would clash with it.
    model_name_or_path: str


class GaudiSFTConfig(GaudiArgumentsMixin, SFTConfig):
    """TRL's arguments with the Gaudi fields."""


class GaudiSFTTrainer(GaudiTrainerMixin, SFTTrainer):
    """TRL's trainer for Gaudi."""


def with_trl_names(rows: Dataset, text: str) -> Dataset:
    found = {name: find_column(rows, name, required=False) for name in (text, "messages", "prompt", "completion")}
    if not (found[text] or found["messages"] or (found["prompt"] and found["completion"])):
        raise SystemExit(
            f"The data has the columns {rows.column_names}. TRL needs `{text}`, `messages`, or `prompt` and "
            "`completion`. Rename yours, or pass --dataset_text_field."
        )
    return rows.rename_columns({column: name for name, column in found.items() if column and column != name})


def main(argv: list[str] | None = None) -> None:
    named, data, args = parse_arguments(Source, DataArguments, training=GaudiSFTConfig, argv=argv)
    source = ModelArguments(named.model_name_or_path, trust_remote_code=args.trust_remote_code)
    with args.main_process_first(desc="reading the data"):
        splits = {name: with_trl_names(rows, args.dataset_text_field) for name, rows in load_splits(data, args).items()}

    trainer = GaudiSFTTrainer(
        model=load_for_full_training(AutoModelForCausalLM, source),
        args=args,
        train_dataset=splits.get("train", splits.get("validation")),  # TRL wants one even if it only evaluates
        eval_dataset=splits.get("validation"),
        processing_class=load_tokenizer(source),
    )
    train_and_evaluate(trainer, perplexity=True)


if __name__ == "__main__":
    main()
