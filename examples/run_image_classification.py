"""Fine-tune an image classifier, and report its accuracy. The model's own image processor prepares the images.

python examples/run_image_classification.py --model_name_or_path google/vit-base-patch16-224-in21k \\
    --train_dir photos --do_train --do_eval --output_dir out
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from common.arguments import ModelArguments, parse_arguments
from common.images import ImageArguments, load_images
from common.metrics import load_metric
from common.models import hub_options, load_config, load_for_full_training
from common.reports import refuse_do_predict
from common.run import train_and_evaluate
from transformers import AutoImageProcessor, AutoModelForImageClassification, EvalPrediction
from transformers.hf_argparser import HfArg

from optimum_gaudi import GaudiTrainer


@dataclass
class ImageModelArguments(ModelArguments):
    image_processor_name: str | None = HfArg(default=None, help="The image processor, if it is not the model's.")
    ignore_mismatched_sizes: bool = HfArg(default=False, help="Replace a head that has another number of classes.")

    def __post_init__(self) -> None:
        if self.tokenizer_name:
            raise SystemExit(f"--tokenizer_name {self.tokenizer_name} is for text. Pass --image_processor_name.")


def collate(rows: list[dict[str, Any]], processor: Any, label2id: dict[str, int]) -> dict[str, torch.Tensor]:
    images = processor([row["pixel_values"].convert("RGB") for row in rows], return_tensors="pt")
    return {"pixel_values": images["pixel_values"], "labels": torch.tensor([label2id[row["labels"]] for row in rows])}


def main(argv: list[str] | None = None) -> None:
    source, data, args = parse_arguments(ImageModelArguments, ImageArguments, argv=argv)
    refuse_do_predict(args)
    metric = load_metric("accuracy") if args.do_eval else None

    # The data comes first, so that a bad file stops the run before a large model loads.
    with args.main_process_first(desc="preparing the data"):
        splits, classes = load_images(data, args)
    options = hub_options(source)
    processor = AutoImageProcessor.from_pretrained(source.image_processor_name or source.model_name_or_path, **options)

    # A model that knows these classes already keeps its own numbers for them.
    id2label = load_config(source).id2label
    if unknown := set(classes) - set(id2label.values()):
        if not args.do_train:
            raise SystemExit(f"The model does not know the classes {sorted(unknown)}. Pass --do_train to teach it.")
        id2label = dict(enumerate(classes))
    label2id = {name: number for number, name in id2label.items()}

    def compute_metrics(output: EvalPrediction) -> dict[str, float]:
        return metric.compute(predictions=output.predictions.argmax(axis=-1), references=output.label_ids)

    head = {"id2label": id2label, "label2id": label2id, "ignore_mismatched_sizes": source.ignore_mismatched_sizes}
    trainer = GaudiTrainer(
        model=load_for_full_training(AutoModelForImageClassification, source, **head),
        args=args,
        train_dataset=splits.get("train"),
        eval_dataset=splits.get("validation"),
        data_collator=partial(collate, processor=processor, label2id=label2id),
        processing_class=processor,
        compute_metrics=None if metric is None else compute_metrics,
    )
    train_and_evaluate(trainer)


if __name__ == "__main__":
    main()
