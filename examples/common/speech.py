"""Turn rows of clips and transcripts into Whisper's batches."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from datasets import Dataset
from transformers import PreTrainedConfig, TrainingArguments, WhisperProcessor
from transformers.hf_argparser import HfArg

from . import needs_extra
from .arguments import DataArguments, no_effect
from .data import UNLABELLED, find_column
from .media import BadRow, MediaRows, load_media, open_cell, text_of
from .reports import report_rows


@dataclass
class SpeechArguments(DataArguments):
    audio_column_name: str = HfArg(default="audio", help="The column of audio files: paths from the table's folder.")
    text_column_name: str = HfArg(default="text", help="The column of transcripts.")
    do_lower_case: bool = HfArg(default=True, help="Put the transcripts and the predictions in lower case.")
    min_duration_in_seconds: float = HfArg(default=0, help="Leave out shorter clips.")
    max_duration_in_seconds: float | None = HfArg(
        default=None, help="Leave out longer clips. Default: a clip that is too long for the model stops the run."
    )
    label_features_max_length: int | None = HfArg(
        default=None, help="Pad every transcript to this many tokens, not to its batch's longest."
    )
    train_split_name: str | None = HfArg(default=None, help="The data set's split, such as train+validation.")
    eval_split_name: str | None = HfArg(default=None, help="Its split to evaluate on. Default: validation.")
    preprocessing_num_workers: int | None = no_effect("clips are read for each batch, by --dataloader_num_workers")

    def columns(self, rows: Dataset) -> list[str]:
        for flag in ("audio_column_name", "text_column_name"):
            if not find_column(rows, name := getattr(self, flag), required=False):
                raise SystemExit(f"The data has the columns {rows.column_names} and no `{name}`. Pass --{flag}.")
        return [find_column(rows, self.audio_column_name), find_column(rows, self.text_column_name)]


class Clip(NamedTuple):
    samples: np.ndarray
    text: str
    labels: list[int]


def read_audio(file: BinaryIO, rate: int) -> np.ndarray:
    """One channel at the given rate, through FFmpeg and 16 bits, as Whisper's own training data was."""
    with needs_extra("speech"):
        import av

    resampler = av.AudioResampler("s16", "mono", rate)
    try:
        # With no protocol allowed, a playlist cannot send FFmpeg to other files or hosts.
        with av.open(file, "r", options={"protocol_whitelist": "none"}, metadata_errors="ignore") as container:
            frames = container.decode(audio=0) if container.streams.audio else ()
            parts = [part.to_ndarray()[0] for frame in frames for part in resampler.resample(frame)]
            parts += [part.to_ndarray()[0] for part in resampler.resample(None)]
    except (av.FFmpegError, OSError, ValueError) as error:
        raise BadRow(f"the file cannot be read as audio ({error}). Export it again, or remove the row.") from error
    if not parts:
        raise BadRow("the file holds no sound. Export it again, or remove the row.")
    return np.concatenate(parts).astype(np.float32) / 2**15


def read_clip(folder: Path, audio: Any, transcript: Any, *, processor: WhisperProcessor, lower_case: bool) -> Clip:
    text = " ".join(text_of(transcript).split())
    if not text:
        raise BadRow("the transcript is empty. Write what is said, or remove the row.")
    text = text.lower() if lower_case else text
    with open_cell(audio, folder) as file:
        samples = read_audio(file, processor.feature_extractor.sampling_rate)
    # Whisper learnt to begin with a space. The first token is an input only, so it is no label.
    return Clip(samples, text, processor.tokenizer(f" {text}", verbose=False)["input_ids"][1:])


def load_clips(
    data: SpeechArguments, args: TrainingArguments, processor: WhisperProcessor, config: PreTrainedConfig
) -> tuple[dict[str, MediaRows], dict[str, list[str]]]:
    """The splits, and the transcripts of each."""
    window, rate = processor.feature_extractor.chunk_length, processor.feature_extractor.sampling_rate
    for flag, most in (("max_duration_in_seconds", window), ("label_features_max_length", config.max_target_positions)):
        if (value := getattr(data, flag)) is not None and not 0 < value <= most:
            raise SystemExit(f"--{flag} {value:g} is outside what the model takes. Pass more than 0, up to {most}.")
    shortest, longest = data.min_duration_in_seconds, data.max_duration_in_seconds or np.inf
    room = data.label_features_max_length or config.max_target_positions

    def transcript_if_kept(clip: Clip) -> str | None:
        seconds, tokens = len(clip.samples) / rate, len(clip.labels)
        if not shortest <= seconds <= longest:
            return None
        if seconds > window:
            raise BadRow(
                f"the clip lasts {seconds:g} seconds, and the model hears {window}. Split it, or pass "
                f"--max_duration_in_seconds {window} to leave such clips out."
            )
        if tokens > room:
            cure = "Split the clip" if tokens > config.max_target_positions else "Raise --label_features_max_length"
            raise BadRow(f"the transcript has {tokens} tokens, and there is room for {room}. {cure}.")
        return clip.text

    read = partial(read_clip, processor=processor, lower_case=data.do_lower_case)
    splits, transcripts = {}, {}
    for split, rows in load_media(data, args, data.columns, read).items():
        kept = {index: text for index, text in enumerate(rows.check(transcript_if_kept, args)) if text}
        if not kept:
            raise SystemExit(
                f"No {split} clip lasts between {shortest:g} and {longest:g} seconds. "
                "Change --min_duration_in_seconds or --max_duration_in_seconds."
            )
        report_rows(split, len(rows), f"{len(kept)} clips", {"left out for their duration": len(rows) - len(kept)})
        splits[split], transcripts[split] = rows.select(list(kept)), list(kept.values())
    return splits, transcripts


def collate(clips: list[Clip], processor: WhisperProcessor, length: int | None) -> dict[str, torch.Tensor]:
    extractor, tokenizer = processor.feature_extractor, processor.tokenizer
    sounds = [clip.samples for clip in clips]
    batch = extractor(sounds, sampling_rate=extractor.sampling_rate, return_attention_mask=True, return_tensors="pt")
    labels = torch.full((len(clips), length or max(len(clip.labels) for clip in clips)), UNLABELLED)
    # The model would make these from the labels, but label smoothing keeps the labels from it.
    inputs = torch.full_like(labels, tokenizer.pad_token_id)
    for row, clip in enumerate(clips):
        labels[row, : len(clip.labels)] = torch.tensor(clip.labels)
        inputs[row, : len(clip.labels)] = torch.tensor([tokenizer.prefix_tokens[0], *clip.labels[:-1]])
    return {**batch, "decoder_input_ids": inputs, "labels": labels}
