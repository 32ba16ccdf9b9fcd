"""Fine-tune a causal language model with LoRA or another PEFT adapter, and save the adapter.

The data is instructions, conversations or plain text, in a format from docs/data-files.md. Prompts are not learnt.
With --lora_dropout above 0, add --skip_padding True to spend no work on padding.

gaudi-spawn --world_size 2 examples/run_lora_clm.py --model_name_or_path HuggingFaceTB/SmolLM2-135M \\
    --train_file examples/data/train.jsonl --fp8 True --fsdp True --do_train --output_dir out
"""

from common.adapters import AdapterArguments, adapter_callbacks, add_adapters
from common.arguments import ModelArguments, parse_arguments
from common.causal_lm import CausalDataArguments, make_collator, tokenize
from common.data import load_splits
from common.models import load_model, load_tokenizer
from common.run import train_and_evaluate
from transformers import AutoModelForCausalLM

from optimum_gaudi import GaudiTrainer


def main(argv: list[str] | None = None) -> None:
    source, data, adapter, args = parse_arguments(ModelArguments, CausalDataArguments, AdapterArguments, argv=argv)
    callbacks = adapter_callbacks(adapter, args)

    # The data comes first, so that a bad file stops the run before a large model loads.
    tokenizer = load_tokenizer(source)
    with args.main_process_first(desc="preparing the data"):
        found = load_splits(data, args, numbered=True, pack=True)
        splits = {name: tokenize(rows, tokenizer, data, name) for name, rows in found.items()}

    trainer = GaudiTrainer(
        model=add_adapters(load_model(AutoModelForCausalLM, source), adapter, "CAUSAL_LM"),
        args=args,
        train_dataset=splits.get("train"),
        eval_dataset=splits.get("validation"),
        data_collator=make_collator(tokenizer, data),
        processing_class=tokenizer,
        callbacks=callbacks,
    )
    train_and_evaluate(trainer, perplexity=True)


if __name__ == "__main__":
    main()
