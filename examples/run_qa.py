"""Fine-tune an encoder or a decoder to find a question's answer in a context, and report exact match and F1.

python examples/run_qa.py --model_name_or_path distilbert/distilbert-base-uncased --dataset_name rajpurkar/squad \\
    --do_train --do_eval --output_dir out

A row is {"question": "...", "context": "...", "answers": {"text": ["..."], "answer_start": [17]}}.
"""

from typing import Any

from common.arguments import ModelArguments, parse_arguments
from common.data import load_splits
from common.metrics import load_metric
from common.models import load_config, load_for_full_training, load_tokenizer
from common.question_answering import QuestionArguments, best_answers, make_windows
from common.reports import refuse_do_predict, save_predictions
from common.run import train_and_evaluate
from datasets import Dataset
from transformers import (
    MODEL_FOR_QUESTION_ANSWERING_MAPPING,
    MODEL_MAPPING,
    AutoModelForQuestionAnswering,
    DataCollatorWithPadding,
    EvalPrediction,
    PreTrainedModel,
)

from optimum_gaudi import GaudiTrainer


def load_reader(source: ModelArguments) -> PreTrainedModel:
    """Some decoders, Llama among them, name their body otherwise in this task, and would start from random weights."""
    kind = type(load_config(source))
    saved, wanted = (
        getattr(classes.get(kind, None), "base_model_prefix", None)
        for classes in (MODEL_MAPPING, MODEL_FOR_QUESTION_ANSWERING_MAPPING)
    )
    if not (saved and wanted) or saved == wanted:
        return load_for_full_training(AutoModelForQuestionAnswering, source)
    model = load_for_full_training(AutoModelForQuestionAnswering, source, key_mapping={rf"^{saved}\.": f"{wanted}."})
    model._weight_conversions = None  # or saving would undo the renaming, and the result would not load either
    return model


def squad_scores(metric: Any, questions: Dataset, answers: list[str], version_2: bool) -> dict[str, float]:
    # Rows are matched by number, since a file's own ids may repeat.
    extra = {"no_answer_probability": 0.0} if version_2 else {}
    predictions = [{"id": str(at), "prediction_text": answer, **extra} for at, answer in enumerate(answers)]
    references = [
        {"id": str(at), "answers": {"text": row["answers"], "answer_start": row["starts"]}}
        for at, row in enumerate(questions)
    ]
    return metric.compute(predictions=predictions, references=references)


def main(argv: list[str] | None = None) -> None:
    source, data, args = parse_arguments(ModelArguments, QuestionArguments, argv=argv)
    refuse_do_predict(args)
    metric = load_metric("squad_v2" if data.version_2_with_negative else "squad") if args.do_eval else None

    tokenizer = load_tokenizer(source)
    tokenizer.padding_side = "right"  # left padding would move the answers' positions
    if not tokenizer.is_fast:
        raise SystemExit(f"{tokenizer.name_or_path} has no fast tokenizer, which locates answers. Use another model.")
    if data.max_seq_length > tokenizer.model_max_length:
        raise SystemExit(f"--max_seq_length {data.max_seq_length} is too long. Pass {tokenizer.model_max_length}.")

    # The data comes first, so that a bad file stops the run before a large model loads.
    with args.main_process_first(desc="preparing the data"):
        splits = {name: make_windows(rows, tokenizer, data, name) for name, rows in load_splits(data, args).items()}
    inputs = {name: windows.remove_columns(["offsets", "row", "question_cut"]) for name, (_, windows) in splits.items()}

    def compute_metrics(output: EvalPrediction) -> dict[str, float]:
        questions, windows = splits["validation"]
        answers = best_answers(questions, windows, output.predictions, data)
        pairs = zip(questions["id"], answers, strict=True)
        save_predictions(args, [{"id": key, "prediction": answer} for key, answer in pairs])
        return {} if metric is None else squad_scores(metric, questions, answers, data.version_2_with_negative)

    trainer = GaudiTrainer(
        model=load_reader(source),
        args=args,
        train_dataset=inputs.get("train"),
        eval_dataset=inputs.get("validation"),
        data_collator=DataCollatorWithPadding(tokenizer),
        processing_class=tokenizer,
        compute_metrics=compute_metrics,
    )
    train_and_evaluate(trainer)


if __name__ == "__main__":
    main()
