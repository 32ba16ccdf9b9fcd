"""Fine-tune Whisper on a table of audio files and transcripts, and report the word error rate.

python examples/run_speech_recognition_seq2seq.py --model_name_or_path openai/whisper-tiny --language english \\
    --train_file train.csv --validation_file held_out.csv --do_train --do_eval --predict_with_generate --output_dir out
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from common import needs_extra
from transformers import AutoModelForSpeechSeq2Seq, EvalPrediction, GenerationConfig, WhisperProcessor
from transformers.hf_argparser import HfArg

from optimum_gaudi import GaudiSeq2SeqTrainer, GaudiSeq2SeqTrainingArguments

with needs_extra("speech"):
    from common.arguments import ModelArguments, logger, parse_arguments
    from common.data import UNLABELLED
    from common.media import load_processor
    from common.models import hub_options, load_config, load_for_full_training
    from common.reports import save_predictions
    from common.run import train_and_evaluate
    from common.speech import SpeechArguments, collate, load_clips


@dataclass
class WhisperArguments(ModelArguments):
    language: str | None = HfArg(default=None, help="What the clips are spoken in, such as hindi or hi.")
    task: str | None = HfArg(
        default=None,
        help="translate: the transcripts are English translations. Default: the model's last, or else transcribe.",
        metadata={"choices": ["transcribe", "translate"]},
    )
    freeze_encoder: bool = HfArg(default=False, help="Train the decoder only.")
    freeze_feature_encoder: bool = HfArg(default=False, help="Freeze the convolutions that begin the encoder.")
    apply_spec_augment: bool = HfArg(default=False, help="Mask random spans of the spectrogram in training.")


def set_prompt(source: WhisperArguments, processor: WhisperProcessor) -> dict[str, str]:
    """Make the labels begin with the tokens that generation begins with. Return the settings for the latter."""
    name = source.model_name_or_path
    saved = GenerationConfig.from_pretrained(name, **hub_options(source)).to_dict()
    language, task = source.language or saved.get("language"), source.task or saved.get("task") or "transcribe"
    if not saved.get("is_multilingual"):
        if (language or "en").lower() not in ("en", "english") or task != "transcribe":
            raise SystemExit(f"{name} only transcribes English. Drop --language and --task, or use another model.")
        return {}
    if not language:
        raise SystemExit(f"{name} is multilingual, and its labels name their language. Pass --language, such as en.")
    try:
        processor.tokenizer.set_prefix_tokens(language=language, task=task)
    except ValueError as error:
        raise SystemExit(f"--language {language}: {error}") from error
    if processor.tokenizer.prefix_tokens[1] not in saved["lang_to_id"].values():
        raise SystemExit(f"{name} has no token for --language {language}. Use a newer Whisper, or a related language.")
    return {"language": language, "task": task}


def main(argv: list[str] | None = None) -> None:
    source, data, args = parse_arguments(
        WhisperArguments, SpeechArguments, training=GaudiSeq2SeqTrainingArguments, argv=argv
    )
    with needs_extra("speech"):
        import jiwer
    if args.do_eval and not args.predict_with_generate:
        logger.info("Evaluation reports the loss only. Pass --predict_with_generate for the word error rate.")
    processor = load_processor(source)
    if not isinstance(processor, WhisperProcessor):
        raise SystemExit(f"{source.model_name_or_path} is not a Whisper model. Use one such as openai/whisper-tiny.")
    prompt = set_prompt(source, processor)

    # The data comes first, so that a bad file stops the run before a large model loads.
    splits, transcripts = load_clips(data, args, processor, load_config(source))

    def compute_metrics(output: EvalPrediction) -> dict[str, float]:
        ids = np.where(output.predictions == UNLABELLED, processor.tokenizer.pad_token_id, output.predictions)
        texts = [" ".join(text.split()) for text in processor.batch_decode(ids, skip_special_tokens=True)]
        texts = [text.lower() for text in texts] if data.do_lower_case else texts
        pairs = zip(texts, transcripts["validation"], strict=True)
        save_predictions(args, [{"prediction": text, "reference": reference} for text, reference in pairs])
        return {"wer": jiwer.wer(transcripts["validation"], texts)}

    model = load_for_full_training(AutoModelForSpeechSeq2Seq, source, apply_spec_augment=source.apply_spec_augment)
    if source.freeze_encoder:
        model.freeze_encoder()
    if source.freeze_feature_encoder:
        model.get_encoder().conv1.requires_grad_(False)
        model.get_encoder().conv2.requires_grad_(False)
    trainer = GaudiSeq2SeqTrainer(
        model=model,
        args=args,
        train_dataset=splits.get("train"),
        eval_dataset=splits.get("validation"),
        data_collator=partial(collate, processor=processor, length=data.label_features_max_length),
        processing_class=processor,
        compute_metrics=compute_metrics if args.predict_with_generate else None,
    )
    for name, value in prompt.items():  # only now, because --generation_config replaces the model's
        setattr(model.generation_config, name, value)
    train_and_evaluate(trainer)


if __name__ == "__main__":
    main()
