import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import run_lora_clm
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

ROOT = Path(__file__).parents[2]
TRAIN, HELD_OUT = ROOT / "examples/data/train.jsonl", ROOT / "examples/data/held_out.jsonl"


@pytest.fixture
def run(model_folder, tmp_path):
    def run(*flags, out="out"):
        base = ["--model_name_or_path", model_folder, "--output_dir", tmp_path / out, "--use_cpu", "--max_steps", 6]
        base += ["--per_device_train_batch_size", 2, "--learning_rate", 1e-2]
        run_lora_clm.main([str(flag) for flag in (*base, *flags)])
        return tmp_path / out

    return run


def results(folder, split):
    return json.loads((folder / f"{split}_results.json").read_text())


@pytest.mark.parametrize("packing", [[], ["--dataset_concatenation", "--max_seq_len", 32]], ids=["padded", "packed"])
def test_training_lowers_the_held_out_loss_and_saves_an_adapter(run, model_folder, packing):
    data = ["--train_file", TRAIN, "--validation_file", HELD_OUT, "--do_eval", *packing]
    before = results(run(*data, out="before"), "eval")
    out = run(*data, "--do_train", "--fp8", "True")
    train, after = results(out, "train"), results(out, "eval")
    assert after["eval_loss"] < before["eval_loss"]
    assert after["perplexity"] == pytest.approx(math.exp(after["eval_loss"]))
    assert 1 < train["train_perplexity"] == pytest.approx(math.exp(train["train_loss"]))
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_folder), out)
    assert all(weight.any() for name, weight in adapted.named_parameters() if "lora_B" in name)


def test_a_named_data_set_with_a_held_out_percentage(run, tmp_path):
    (tmp_path / "set").mkdir()
    shutil.copy(TRAIN, tmp_path / "set")
    out = run("--dataset_name", tmp_path / "set", "--validation_split_percentage", 25, "--do_train", "--do_eval")
    assert (results(out, "train")["train_samples"], results(out, "eval")["eval_samples"]) == (36, 12)


def test_a_text_file_and_flags_that_have_no_effect(run, tmp_path, caplog):
    (tmp_path / "lines.txt").write_text("one line\n\nanother line\nand a third\n")
    out = run("--train_file", tmp_path / "lines.txt", "--do_train", "--use_fused_rope", "False", "--use_cache", "False")
    assert results(out, "train")["train_samples"] == 3
    assert "--use_fused_rope has no effect" in caplog.text
    assert "--low_cpu_mem_usage" not in caplog.text


def test_resuming_ends_with_the_same_adapter(run):
    flags = ["--train_file", TRAIN, "--do_train", "--save_steps", 3]
    whole = run(*flags)
    resumed = run(*flags, "--resume_from_checkpoint", whole / "checkpoint-3", out="resumed")
    assert not (resumed / "checkpoint-3").exists()
    torch.testing.assert_close(*(load_file(folder / "adapter_model.safetensors") for folder in (whole, resumed)))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "No data was given"),
        (["--train_file", "absent.jsonl"], "no data file at .*absent.jsonl"),
        (["--train_file", __file__], "unknown type"),
        (["--train_file", TRAIN, "--dataset_name", "other"], "Keep one"),
        (["--train_file", TRAIN, "--do_eval"], "Pass --validation_file"),
        (["--validation_file", HELD_OUT], "needs a train split"),
        (["--train_file", TRAIN, "--lora_target_modules", "q_proj", "vproj"], "vproj matches no layer.*v_proj"),
    ],
)
def test_bad_flags_name_the_cure(run, flags, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        run("--do_train", *flags)


@pytest.mark.parametrize("content", ["", '{"text": "a"}\n{"text": '])
def test_a_broken_file_is_named(run, tmp_path, content):
    (tmp_path / "broken.jsonl").write_text(content)
    with pytest.raises(ValueError, match=r"broken\.jsonl (is empty|cannot be read)"):
        run("--do_train", "--train_file", tmp_path / "broken.jsonl")


@pytest.mark.slow
def test_the_fp8_benchmark_reports_three_losses(model_folder):
    command = [sys.executable, ROOT / "benchmarks/fp8_accuracy.py", TRAIN, HELD_OUT, "--model", model_folder]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=300, check=True).stdout
    untrained, without_fp8, with_fp8 = (float(line[21:].split()[0]) for line in output.splitlines())
    assert max(with_fp8, without_fp8) < untrained
