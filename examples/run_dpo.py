"""Align a model with pairs of a chosen and a rejected answer, by TRL's DPOTrainer, in full or with --use_peft.

gaudi-spawn --world_size 2 examples/run_dpo.py --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \\
    --train_file examples/data/pairs.jsonl --use_peft --learning_rate 5e-4 --do_train --output_dir out

docs/data-files.md lists the forms that the pairs may have. The reference is the model as it was at the start.
"""

from common.arguments import ModelArguments, parse_arguments
from common.data import load_splits
from common.models import load_tokenizer
from common.run import train_and_evaluate
from common.trl_pairs import pair_rows
from common.trl_preview import check_lengths, show_pair
from common.trl_setup import ChatDataArguments, OptionalLora, Source, load_policy

from optimum_gaudi.trl import GaudiDPOConfig, GaudiDPOTrainer


def main(argv: list[str] | None = None) -> None:
    groups = Source, ChatDataArguments, OptionalLora
    named, data, lora, args = parse_arguments(*groups, training=GaudiDPOConfig, argv=argv)
    source = ModelArguments(named.model_name_or_path, trust_remote_code=args.trust_remote_code)

    # The data comes first, so that a bad file stops the run before a large model loads.
    tokenizer = load_tokenizer(source)
    with args.main_process_first(desc="reading the data"):
        found = load_splits(data, args, numbered=True, pack=True)
        splits = {name: pair_rows(rows, name, tokenizer, data.chat_prompt) for name, rows in found.items()}

    model, peft_config = load_policy(source, lora, args)
    trainer = GaudiDPOTrainer(
        model=model,
        args=args,
        train_dataset=splits.get("train", splits.get("validation")),  # TRL wants one even if it only evaluates
        eval_dataset=splits.get("validation"),
        processing_class=tokenizer,
        peft_config=peft_config,
    )
    check_lengths(trainer, splits)
    show_pair(trainer)
    train_and_evaluate(trainer)


if __name__ == "__main__":
    main()
