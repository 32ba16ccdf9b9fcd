"""Fine-tune a vision-language model with LoRA on a table of images, questions and answers, and save the adapter.

A row may have no image. Only the answers are learnt.

python examples/run_image2text_lora.py --model_name_or_path HuggingFaceTB/SmolVLM-256M-Instruct \\
    --train_file questions.jsonl --do_image_splitting False --do_train --output_dir out
"""

import re
from dataclasses import dataclass
from functools import partial

from common import needs_extra
from torch import nn
from transformers import AutoModelForImageTextToText, PreTrainedModel
from transformers.hf_argparser import HfArg

from optimum_gaudi import GaudiTrainer

with needs_extra("examples"):
    from common.adapters import LoraArguments, checked_targets
    from common.arguments import ModelArguments, logger, parse_arguments
    from common.image_text import ImageTextArguments, collate, load_exchanges
    from common.media import load_processor
    from common.models import load_config, load_model, longest_input
    from common.run import train_and_evaluate
    from peft import LoraConfig, get_peft_model


@dataclass
class VisionLoraArguments(LoraArguments):
    lora_target_modules: list[str] | None = HfArg(
        default=None,
        help="Names of the layers to adapt, all-linear, or one regular expression for their whole names. "
        "Default: the linear layers in the language model's blocks.",
    )
    do_image_splitting: bool | None = HfArg(default=None, help="Cut images into tiles. Default: as the processor does.")


def lora_targets(model: PreTrainedModel, targets: list[str] | None) -> list[str] | str:
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    if not targets:
        inside = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
        return [name for name, layer in layers.items() if layer in inside]
    if len(targets) > 1 or re.fullmatch(r"[\w.-]+", targets[0]):
        return checked_targets(model, "lora_target_modules", targets, dimensions=2)
    try:
        if matches := [name for name in layers if re.fullmatch(targets[0], name)]:
            return matches
        fault = "matches no linear layer"
    except re.error as error:
        fault = f"is not a regular expression ({error})"
    raise SystemExit(f"--lora_target_modules {targets[0]} {fault}. Match whole names, such as {next(iter(layers))}.")


def main(argv: list[str] | None = None) -> None:
    source, data, lora, args = parse_arguments(ModelArguments, ImageTextArguments, VisionLoraArguments, argv=argv)
    name, processor = source.model_name_or_path, load_processor(source)
    if not (hasattr(processor, "image_processor") and processor.chat_template):
        raise SystemExit(f"{name} lacks an image processor or a chat template. Use a vision-language model for chat.")
    if hasattr(processor.image_processor, "do_image_splitting") and lora.do_image_splitting is not None:
        processor.image_processor.do_image_splitting = lora.do_image_splitting
    elif lora.do_image_splitting is not None:
        raise SystemExit(f"The processor of {name} has no such setting as --do_image_splitting. Drop the flag.")
    processor.tokenizer.pad_token = processor.tokenizer.pad_token or processor.tokenizer.eos_token

    # The data comes first, so that a bad file stops the run before a large model loads.
    splits = load_exchanges(data, args, processor, longest_input(processor.tokenizer, load_config(source)))

    model = load_model(AutoModelForImageTextToText, source)
    options = {"r": lora.lora_rank, "lora_alpha": lora.lora_alpha, "lora_dropout": lora.lora_dropout}
    targets = lora_targets(model, lora.lora_target_modules)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules=targets, **options))
    logger.info("lora trains %s of %s parameters.", *(f"{count:,}" for count in model.get_nb_trainable_parameters()))
    trainer = GaudiTrainer(
        model=model,
        args=args,
        train_dataset=splits.get("train"),
        eval_dataset=splits.get("validation"),
        data_collator=partial(collate, processor=processor),
        processing_class=processor,
    )
    train_and_evaluate(trainer, perplexity=True)


if __name__ == "__main__":
    main()
