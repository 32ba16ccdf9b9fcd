"""Fine-tune with TRL's SFTTrainer, in full or with --use_peft.

gaudi-spawn --world_size 2 examples/run_sft_trl.py --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \\
    --train_file examples/data/train.jsonl --fp8 True --fsdp True --do_train --output_dir out

The data is instructions, conversations or plain text, in a format from docs/data-files.md.
"""

from common.arguments import ModelArguments, parse_arguments
from common.data import load_splits
from common.models import load_tokenizer
from common.run import train_and_evaluate
from common.trl_preview import check_lengths, show_sequence
from common.trl_setup import ChatDataArguments, OptionalLora, Source, load_policy
from common.trl_sft import sft_rows

from optimum_gaudi.trl import GaudiSFTConfig, GaudiSFTTrainer


def main(argv: list[str] | None = None) -> None:
    groups = Source, ChatDataArguments, OptionalLora
    named, data, lora, args = parse_arguments(*groups, training=GaudiSFTConfig, argv=argv)
    source = ModelArguments(named.model_name_or_path, trust_remote_code=args.trust_remote_code)

    # The data comes first, so that a bad file stops the run before a large model loads.
    tokenizer = load_tokenizer(source)
    with args.main_process_first(desc="reading the data"):
        found = load_splits(data, args, numbered=True, pack=True)
        splits = {name: sft_rows(rows, name, tokenizer, args, data.chat_prompt) for name, rows in found.items()}

    model, peft_config = load_policy(source, lora, args)
    trainer = GaudiSFTTrainer(
        model=model,
        args=args,
        train_dataset=splits.get("train", splits.get("validation")),  # TRL wants one even if it only evaluates
        eval_dataset=splits.get("validation"),
        processing_class=tokenizer,
        peft_config=peft_config,
    )
    check_lengths(trainer, splits)
    show_sequence(trainer)
    train_and_evaluate(trainer, perplexity=True)


if __name__ == "__main__":
    main()
