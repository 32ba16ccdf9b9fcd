"""The Whisper script. The clips are tones that the tests make: each word has its pitch."""

import json
import logging
import sys
import wave
from itertools import permutations

import numpy as np
import pytest
import run_speech_recognition_seq2seq as script
import torch
import transformers as hf
from common.media import open_cell
from common.speech import read_audio
from datasets import Audio, Dataset
from safetensors.torch import load_file
from tokenizers.pre_tokenizers import ByteLevel

from .launch import on_two_ranks, results, write_rows

av, jiwer = pytest.importorskip("av"), pytest.importorskip("jiwer")
pytestmark = pytest.mark.host
slow = pytest.mark.slow

PITCHES = {"low": 220, "middle": 523, "high": 1245, "top": 2960}
TEXTS = ["low", "High middle", "top low high", "middle top"]


def tones(text, rate=16000, seconds=0.25):
    time = np.arange(int(rate * seconds)) / rate
    swell = 0.5 * np.sin(np.pi * time / seconds)
    return np.concatenate([swell * np.sin(2 * np.pi * PITCHES[word] * time) for word in text.lower().split()])


def write_wav(path, samples):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(np.round(samples * 2**15).astype("<i2").tobytes())


def write_table(path, texts):
    (path.parent / "clips").mkdir(parents=True, exist_ok=True)
    for text in texts:
        write_wav(path.parent / "clips" / f"{text}.wav", tones(text))
    path.write_text("audio,text\n" + "".join(f"clips/{text}.wav,{text}\n" for text in texts))
    return path


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    """It hears one second, writes up to 24 tokens of one byte each, and knows English and Chinese."""
    folder = tmp_path_factory.mktemp("whisper")
    names = ["endoftext", "startoftranscript", "en", "zh", "translate", "transcribe", "notimestamps"]
    special = [f"<|{name}|>" for name in names]
    ids = {token: at for at, token in enumerate([*sorted(ByteLevel.alphabet()), *special])}
    end, start, english, chinese, translate, transcribe, plain = (ids[token] for token in special)
    tokenizer = hf.WhisperTokenizer(vocab=ids, merges=[], pad_token=special[0], extra_special_tokens=special[1:])
    hf.WhisperProcessor(hf.WhisperFeatureExtractor(feature_size=8, chunk_length=1), tokenizer).save_pretrained(folder)
    tokens = {"pad_token_id": end, "bos_token_id": end, "eos_token_id": end, "decoder_start_token_id": start}
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    sizes |= {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 24}
    torch.manual_seed(0)
    model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(vocab_size=len(ids), init_std=0.2, **sizes, **tokens))
    model.generation_config = hf.GenerationConfig(
        max_length=24,
        is_multilingual=True,
        lang_to_id={"<|en|>": english, "<|zh|>": chinese},
        task_to_id={"translate": translate, "transcribe": transcribe},
        no_timestamps_token_id=plain,
        **tokens,
    )
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path / "data" / "train.csv", TEXTS)


@pytest.fixture
def flags(whisper, table, tmp_path):
    flags = ["--model_name_or_path", whisper, "--train_file", table, "--validation_file", table, "--do_eval"]
    return [*flags, "--output_dir", tmp_path / "out", "--max_steps", 2, "--optim", "sgd", "--learning_rate", 0.1]


@pytest.fixture
def run(flags, tmp_path, caplog):
    def run(more="", language="--language english"):
        script.main([*map(str, flags), "--use_cpu", *language.split(), *more.split()])
        return results(tmp_path / "out")

    caplog.set_level(logging.INFO, "examples")
    return run


def predictions(folder):
    rows = map(json.loads, (folder / "eval_predictions.jsonl").read_text().splitlines())
    return [row["prediction"] for row in rows]


@pytest.mark.parametrize("more", ["", pytest.param("--label_features_max_length 20", marks=slow)])
def test_weights_loss_and_word_error_rate_are_stocks(run, whisper, tmp_path, more):
    found = run(f"--do_train --predict_with_generate --do_lower_case False {more}")

    processor = hf.AutoProcessor.from_pretrained(whisper, language="en", task="transcribe")
    sounds = [np.round(tones(text) * 2**15) / 2**15 for text in TEXTS]
    features = processor(audio=sounds, sampling_rate=16000, return_tensors="pt").input_features
    tokens = processor.tokenizer([f" {text}" for text in TEXTS], padding=True, return_tensors="pt")
    labels = tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100)[:, 1:]
    rows = [{"input_features": one, "labels": other} for one, other in zip(features, labels, strict=True)]
    model = hf.AutoModelForSpeechSeq2Seq.from_pretrained(whisper)
    args = hf.Seq2SeqTrainingArguments(tmp_path / "stock", use_cpu=True, max_steps=2, optim="sgd", learning_rate=0.1)
    stock = hf.Seq2SeqTrainer(model, args, train_dataset=rows)
    assert found["train_loss"] == pytest.approx(stock.train().training_loss, rel=1e-5)
    assert found["eval_loss"] == pytest.approx(stock.evaluate(rows)["eval_loss"], rel=1e-5)

    saved = hf.AutoModelForSpeechSeq2Seq.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(saved.state_dict(), model.state_dict())
    assert (saved.generation_config.language, saved.generation_config.task) == ("english", "transcribe")
    texts = processor.batch_decode(model.generate(features, language="en"), skip_special_tokens=True)
    texts = [" ".join(text.split()) for text in texts]
    assert (predictions(tmp_path / "out"), found["eval_wer"]) == (texts, jiwer.wer(TEXTS, texts))


@pytest.mark.parametrize(
    ("name", "codec", "rate", "layout", "error"),
    [
        ("a.wav", "pcm_s16le", 44100, "stereo", 1e-3),
        ("a.wav", "pcm_s24le", 48000, "mono", 1e-3),
        ("a.wav", "pcm_f32le", 8000, "stereo", 1e-3),
        ("a.flac", "flac", 32000, "stereo", 1e-3),
        ("a.mp3", "mp3", 44100, "stereo", 0.02),
        ("a.m4a", "aac", 44100, "stereo", 0.04),  # a shift by one sample would give twice that
        ("a.ogg", "libopus", 48000, "mono", 0.02),
    ],
)
def test_any_format_rate_and_channels_give_the_same_samples(tmp_path, name, codec, rate, layout, error):
    sound = tones("low high", rate).astype(np.float32)
    channels = np.stack([1.5 * sound, 0.5 * sound] if layout == "stereo" else [sound])
    frame = av.AudioFrame.from_ndarray(channels, format="fltp", layout=layout)
    frame.sample_rate, frame.pts = rate, 0
    with av.open(tmp_path / name, "w") as container:
        stream = container.add_stream(codec, rate, layout=layout)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    with open_cell(name, tmp_path) as file:
        samples, wanted = read_audio(file, 16000), tones("low high")
    assert len(samples) == pytest.approx(len(wanted), abs=400)  # AAC fills its last block
    assert np.std(samples[: len(wanted)] - wanted) < error


@pytest.mark.parametrize("cell", ["clips/\u00e9.wav", " clips\\e\u0301.wav ", {"path": "~/clips/\u00e9.wav"}])
def test_paths_as_windows_and_macs_write_them(tmp_path, monkeypatch, cell):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "clips").mkdir()
    (tmp_path / "clips" / "e\u0301.wav").write_bytes(b"found")
    with open_cell(cell, tmp_path) as file:
        assert file.read() == b"found"


@pytest.mark.parametrize(
    ("audio", "text", "message"),
    [
        ("gone.wav", "low", r"rows\.jsonl: row 2 \('gone\.wav', 'low'\): there is no file at .*data.gone\.wav"),
        (None, "low", "None is not a file's path"),
        ("train.csv", "low", "cannot be read as audio"),
        ("nothing.wav", "low", "cannot be read as audio"),
        ("list.m3u8", "low", "cannot be read as audio"),
        ("silent.wav", "low", "holds no sound"),
        ("long.wav", "low", "lasts 1.5 seconds, and the model hears 1. Split it, or pass --max_duration_in_seconds 1"),
        ("clips/low.wav", " ", "the transcript is empty"),
        ("clips/low.wav", "x" * 20, "has 25 tokens, and there is room for 24. Split"),
    ],
)
def test_a_bad_row_stops_the_run_before_the_model_loads(run, table, monkeypatch, audio, text, message):
    monkeypatch.setattr("common.models.from_pretrained", lambda *_, **__: pytest.fail("the model was loaded"))
    write_wav(table.parent / "long.wav", tones("low", seconds=1.5))
    write_wav(table.parent / "silent.wav", np.zeros(0))
    (table.parent / "nothing.wav").touch()
    (table.parent / "list.m3u8").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nlong.wav\n#EXT-X-ENDLIST\n")
    rows = [{"audio": "clips/low.wav", "text": "low"}, {"audio": audio, "text": text}]
    with pytest.raises(SystemExit, match=message):
        run(f"--do_train --train_file {write_rows(table.parent / 'rows.jsonl', rows)}")


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("", "multilingual.*Pass --language"),
        ("--language elvish", "--language elvish: Unsupported"),
        ("--language german", "no token for --language german"),
        ("--language en --text_column_name sentence", "train.csv: .* no `sentence`. Pass --text_column_name"),
        ("--language en --max_duration_in_seconds 2", "up to 1"),
        ("--language en --min_duration_in_seconds 0.9", "No validation clip lasts"),
        ("--language en --label_features_max_length 10", "Raise --label_features_max_length"),
        ("--language en --eval_split_name test", "needs --dataset_name"),
        ("--language en --tokenizer_name other", "Drop it"),
    ],
)
def test_bad_flags_name_the_cure(run, more, message):
    with pytest.raises(SystemExit, match=message):
        run(more, language="")


def test_a_text_model_is_refused(run, model_folder):
    with pytest.raises(SystemExit, match="is not a Whisper model"):
        run(f"--model_name_or_path {model_folder}")


@pytest.mark.parametrize("package", ["av", "jiwer"])
def test_a_missing_package_names_its_extra(run, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(SystemExit, match=rf'{package}.*pip install "\.\[speech\]"'):
        run()


@slow
def test_a_held_out_row_keeps_its_number(whisper, table, tmp_path):
    (table.parent / "clips" / f"{TEXTS[2]}.wav").unlink()
    flags = f"--model_name_or_path {whisper} --language en --output_dir {tmp_path} --use_cpu --do_train --do_eval"
    with pytest.raises(SystemExit, match=r"train\.csv: row 3 "):
        script.main(f"{flags} --train_file {table} --validation_split_percentage 50".split())


@slow
def test_a_data_set_with_embedded_clips_takes_optimum_habanas_flags(run, whisper, table, tmp_path, caplog):
    wanted = run("--do_train")
    (tmp_path / "set").mkdir()
    for split, texts in {"train": TEXTS[:3], "validation": TEXTS[3:], "test": TEXTS}.items():
        clips = [{"bytes": (table.parent / "clips" / f"{text}.wav").read_bytes(), "path": None} for text in texts]
        rows = Dataset.from_dict({"audio": clips, "sentence": texts}).cast_column("audio", Audio())
        rows.to_parquet(tmp_path / "set" / f"{split}.parquet")
    flags = f"""--model_name_or_path {whisper} --dataset_name {tmp_path / "set"} --output_dir {tmp_path / "other"}
        --language english --task transcribe --train_split_name train+validation --eval_split_name test
        --preprocessing_num_workers 1 --max_duration_in_seconds 1 --text_column_name sentence --gradient_checkpointing
        --freeze_feature_encoder False --overwrite_output_dir --do_train --do_eval --label_features_max_length 24
        --dataloader_num_workers 1 --max_steps 2 --optim sgd --learning_rate 0.1 --use_cpu""".split()
    script.main(flags)
    assert results(tmp_path / "other")["eval_loss"] == pytest.approx(wanted["eval_loss"], rel=1e-5)
    assert "--preprocessing_num_workers has no effect" in caplog.text
    with pytest.raises(SystemExit, match="--eval_split_name dev: Unknown split"):
        script.main([*flags, "--eval_split_name", "dev"])


@slow
def test_clips_are_chosen_by_duration_and_lower_cased(run, tmp_path, caplog):
    run("--min_duration_in_seconds 0.3 --max_duration_in_seconds 0.6 --predict_with_generate")
    rows = map(json.loads, (tmp_path / "out" / "eval_predictions.jsonl").read_text().splitlines())
    assert [row["reference"] for row in rows] == ["high middle", "middle top"]
    assert all(text == text.lower() for text in predictions(tmp_path / "out"))
    assert "4 rows give 2 clips; 2 left out for their duration" in caplog.text


@slow
@pytest.mark.parametrize(("flag", "frozen"), [("--freeze_encoder", "encoder."), ("--freeze_feature_encoder", "conv")])
def test_frozen_weights_stay(run, whisper, tmp_path, flag, frozen):
    run(f"--do_train {flag} --label_smoothing_factor 0.1")
    before, after = (load_file(folder / "model.safetensors") for folder in (whisper, tmp_path / "out"))
    same = {name for name in before if torch.equal(before[name], after[name])} - {
        "model.encoder.embed_positions.weight"
    }
    assert same == {name for name in before if frozen in name} - {"model.encoder.embed_positions.weight"}


@slow
def test_masks_and_the_task_change_the_loss_and_the_saved_model_keeps_its_prompt(run, tmp_path):
    variants = ("", "--apply_spec_augment", "--task translate")
    found = [run(f"--do_train {more}") for more in variants]
    assert len({each["train_loss"] for each in found}) == 3
    assert run(f"--model_name_or_path {tmp_path / 'out'}", language="")["eval_loss"] == found[-1]["eval_loss"]


@slow
def test_an_english_only_model_takes_no_other_language(run, whisper, tmp_path):
    model = hf.AutoModelForSpeechSeq2Seq.from_pretrained(whisper)
    model.generation_config.is_multilingual = False
    del model.generation_config.lang_to_id, model.generation_config.task_to_id
    for part in (model, hf.AutoProcessor.from_pretrained(whisper)):
        part.save_pretrained(tmp_path / "english")
    assert run(f"--model_name_or_path {tmp_path / 'english'} --predict_with_generate", language="")["eval_wer"] > 0
    with pytest.raises(SystemExit, match="only transcribes English"):
        run(f"--model_name_or_path {tmp_path / 'english'} --language zh")


@slow
def test_two_ranks_predict_what_one_does(run, flags, table, tmp_path):
    more = f"--do_train --predict_with_generate --validation_file {write_table(table.with_stem('odd'), TEXTS[1:])}"
    run(more)
    more += f" --language en --fsdp True --per_device_train_batch_size 4 --output_dir {tmp_path / 'two'}"
    code, output = on_two_ranks(script, *flags, *more.split())
    assert code == 0, output
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("two", "out")))
    assert predictions(tmp_path / "two") == predictions(tmp_path / "out")


@slow
def test_a_bad_row_that_one_rank_finds_stops_both_with_one_message(flags, table):
    (table.parent / "clips" / f"{TEXTS[1]}.wav").unlink()
    code, output = on_two_ranks(script, *flags, "--language", "en")
    assert (code, output.count("there is no file at"), "Traceback" in output) == (1, 1, False), output


@slow
@pytest.mark.parametrize("precision", [[], ["--bf16", "True"]], ids=["fp32", "bf16"])
def test_whisper_tiny_improves_on_two_fsdp_ranks(tmp_path, precision):
    """Run it with -s to see the figures. No clip that it is evaluated on is trained on."""
    texts = [" ".join(words) for words in permutations(PITCHES, 3)]
    held_out = write_table(tmp_path / "held_out.csv", texts[::7])
    train = write_table(tmp_path / "train.csv", [text for text in texts if text not in texts[::7]])
    flags = ["--model_name_or_path", "openai/whisper-tiny", "--language", "en", "--output_dir", tmp_path / "out"]
    flags += ["--train_file", train, "--validation_file", held_out, "--do_train", "--do_eval", "--eval_on_start"]
    flags += ["--max_steps", 10, "--learning_rate", 1e-4, "--predict_with_generate", "--generation_max_length", 8]
    flags += ["--per_device_train_batch_size", 1, "--per_device_eval_batch_size", 2, "--save_strategy", "no"]
    code, output = on_two_ranks(script, *flags, "--fsdp", "True", *precision, timeout=900)
    assert code == 0 and "FSDP2 over 2 ranks" in output, output
    before = json.loads((tmp_path / "out" / "trainer_state.json").read_text())["log_history"][0]
    after = results(tmp_path / "out")
    print({key: (before[key], after[key]) for key in ("eval_loss", "eval_wer")}, predictions(tmp_path / "out"))
    assert after["eval_loss"] < before["eval_loss"] / 2
    assert after["eval_wer"] < before["eval_wer"]
