import json
import math
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import run_lora_clm
import torch
from common.causal_lm import UNLABELLED, CausalDataArguments, tokenize
from datasets import Dataset
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GemmaConfig, GemmaForCausalLM

pytestmark = pytest.mark.host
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


def test_resuming_takes_true_and_false_as_typed(run):
    flags = ["--train_file", TRAIN, "--do_train", "--max_train_samples", 2, "--logging_steps", 1]
    first = logged_losses(run(*flags, "--resume_from_checkpoint", "False", "--max_steps", 1))
    again = logged_losses(run(*flags, "--resume_from_checkpoint", "true", "--max_steps", 2, "--seed", 1))
    assert (again[:1], len(again)) == (first, 2)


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
    with pytest.raises(SystemExit, match=message):
        run("--do_train", *flags)


@pytest.mark.parametrize("content", ["", '{"text": "a"}\n{"text": '])
def test_a_broken_file_is_named(run, tmp_path, content):
    (tmp_path / "broken.jsonl").write_text(content)
    with pytest.raises(SystemExit, match=r"broken\.jsonl: (it is empty|line 2: this is not valid JSON)"):
        run("--do_train", "--train_file", tmp_path / "broken.jsonl")


def logged_losses(folder):
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return [entry["loss"] for entry in history if "loss" in entry]


@pytest.mark.parametrize("kind", ["adalora", "ia3", "llama-adapter", "vera", "ln_tuning"])
def test_each_kind_of_adapter_saves_what_lowers_the_loss(run, model_folder, kind):
    out = run("--train_file", TRAIN, "--do_train", "--peft_type", kind, "--max_train_samples", 2)
    tokenizer, model = AutoTokenizer.from_pretrained(model_folder), AutoModelForCausalLM.from_pretrained(model_folder)
    rows = Dataset.from_list([json.loads(TRAIN.read_text().splitlines()[0])])
    row = tokenize(rows, tokenizer, CausalDataArguments(train_file="rows"), "train").with_format("torch")[:1]
    before = model(**row).loss
    logits = PeftModel.from_pretrained(model, out)(row["input_ids"]).logits
    assert torch.nn.functional.cross_entropy(logits[0, :-1], row["labels"][0, 1:]) < before - 1e-4


def test_adalora_ends_at_its_target_rank(run, caplog):
    flags = ["--peft_type", "adalora", "--adalora_init_r", 6, "--adalora_target_r", 2, "--lora_rank", 3]
    out = run("--train_file", TRAIN, "--do_train", *flags, "--lora_target_modules", "q_proj", "v_proj")
    saved = load_file(out / "adapter_model.safetensors")
    ranks = [int(values.count_nonzero()) for name, values in saved.items() if "lora_E" in name]
    assert (len(ranks), sum(ranks)) == (4, 8)
    assert "--lora_rank has no effect with --peft_type adalora" in caplog.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--adalora_tinit", 50], "none of the run's 6 steps"),
        (["--resume_from_checkpoint", "True"], "cannot be used with --resume_from_checkpoint"),
        (["--adalora_target_r", 12], "nothing to prune"),
    ],
)
def test_adalora_refuses_what_it_cannot_do(run, flags, message):
    with pytest.raises(SystemExit, match=message):
        run("--train_file", TRAIN, "--do_train", "--peft_type", "adalora", *flags)


def test_adalora_refuses_a_job_that_may_restart(run, monkeypatch):
    monkeypatch.setenv("GAUDI_SPAWN_RESTART", "0")
    with pytest.raises(SystemExit, match="cannot be used with --max_restarts"):
        run("--train_file", TRAIN, "--do_train", "--peft_type", "adalora")


CHAT = [("system", "Be brief."), ("user", "Say hi"), ("Assistant", " hi "), ("user", "hi?"), ("assistant", "Olé")]
TEMPLATES = {
    "plain": "{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}</s>\n{% endfor %}",
    "last turn differs": "{% for m in messages %}<{{ m.role }}>{% if loop.last %}<think/>{% endif %}"
    "{{ m.content | trim }} </s>{% endfor %}",
}


def chat_labels(model_folder, messages, template=TEMPLATES["plain"]):
    tokenizer = AutoTokenizer.from_pretrained(model_folder, chat_template=template)
    rows = Dataset.from_list([{"Messages": messages}])
    [row] = tokenize(rows, tokenizer, CausalDataArguments(train_file="rows"), "train")
    return tokenizer.decode([label for label in row["labels"] if label != UNLABELLED])


@pytest.mark.parametrize("template", TEMPLATES)
def test_only_the_assistant_is_labelled(model_folder, template):
    messages = [{"role": role, "content": content} for role, content in CHAT]
    assert chat_labels(model_folder, messages, TEMPLATES[template]) == "hi</s>Olé</s>"


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ("hello", "row 1: 'hello' is not a list"),
        ([{"speaker": "gpt", "value": "a"}], "neither text nor a turn"),
        ([{"role": "bot", "content": "a"}], "the role `bot`"),
        ([{"role": "user", "content": "a"}], "add turns with the role `assistant`"),
    ],
)
def test_bad_conversations_are_refused(model_folder, messages, message):
    with pytest.raises(SystemExit, match=message):
        chat_labels(model_folder, messages)


def test_a_chat_file_trains(run, model_folder, tmp_path):
    AutoTokenizer.from_pretrained(model_folder, chat_template=TEMPLATES["plain"]).save_pretrained(tmp_path / "chat")
    row = {"messages": [{"role": role, "content": content} for role, content in CHAT]}
    (tmp_path / "chat.json").write_text(json.dumps([row, row]))
    flags = ["--train_file", tmp_path / "chat.json", "--do_train", "--logging_steps", 1]
    with pytest.raises(SystemExit, match="no chat template"):
        run(*flags)
    losses = logged_losses(run(*flags, "--tokenizer_name", tmp_path / "chat"))
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("packing", [[], ["--dataset_concatenation"]], ids=["padded", "packed"])
def test_gemma_in_bf16_has_a_finite_falling_loss(run, model_folder, tmp_path, packing):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "num_hidden_layers": 1, "vocab_size": 257}
    torch.manual_seed(0)
    config = GemmaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1, initializer_range=0.1)
    GemmaForCausalLM(config).bfloat16().save_pretrained(tmp_path / "gemma")
    (tmp_path / "uneven.txt").write_text("ab\nabab abab abab abab\n")
    flags = ["--model_name_or_path", tmp_path / "gemma", "--tokenizer_name", model_folder, "--bf16", "True", *packing]
    flags += ["--logging_steps", 1, "--logging_nan_inf_filter", "False", "--max_seq_length", 32]
    losses = logged_losses(run("--train_file", tmp_path / "uneven.txt", "--do_train", *flags))
    assert all(map(math.isfinite, losses))
    assert losses[-1] < losses[0]


@pytest.mark.slow
def test_the_fp8_benchmark_reports_three_losses(model_folder):
    command = [sys.executable, ROOT / "benchmarks/fp8_accuracy.py", TRAIN, HELD_OUT, "--model", model_folder]
    command += ["--seed", "42", "--steps", "30", "--tolerance", "0.01"]  # the defaults are for a pretrained model
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=300, check=True).stdout
    *losses, difference = output.splitlines()
    untrained, without_fp8, with_fp8 = (float(line.split(": ")[1].split()[0]) for line in losses)
    assert max(with_fp8, without_fp8) < untrained
    assert float(difference.rstrip("%")) / 100 == pytest.approx(with_fp8 / without_fp8 - 1, abs=2e-4)


def test_a_misspelt_option_and_a_missing_folder_are_named(run, capsys):
    with pytest.raises(SystemExit):
        run("--train_file", TRAIN, "--do_train", "--lora_rnak", 4)
    message = capsys.readouterr().err
    assert "--lora_rnak 4 is not understood. Did you mean '--lora_rank'?" in message
    assert len(message.splitlines()) == 2
    with pytest.raises(SystemExit, match=r"\./models/smol is neither a folder"):
        run("--train_file", TRAIN, "--do_train", "--model_name_or_path", "./models/smol")


@pytest.mark.parametrize("script", sorted(path.name for path in (ROOT / "examples").glob("*.py")))
def test_every_script_has_help(script, monkeypatch, capsys):
    if script in ("run_sft_trl.py", "run_dpo.py", "run_grpo.py"):
        pytest.importorskip("trl")
    monkeypatch.setattr(sys, "argv", [script, "--help"])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(ROOT / "examples" / script, run_name="__main__")
    assert capsys.readouterr().out.startswith("usage:")


def test_help_leads_with_the_scripts_own_flags(capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        run_lora_clm.main(["--help"])
    text = capsys.readouterr().out
    order = ["Flags of this script:", "  --lora_rank", "Model and data flags:", "  --encoding", "Training flags:"]
    places = [text.index(part) for part in (*order, "  --learning_rate")]
    assert places == sorted(places)


@pytest.mark.slow
def test_a_data_fault_under_the_launcher_is_one_message(model_folder, tmp_path):
    (tmp_path / "bad.csv").write_text("text,label\na,1\nb, c,0\n")
    launcher = [sys.executable, ROOT / "examples/gaudi_spawn.py", "--world_size", "2"]
    flags = ["--model_name_or_path", model_folder, "--train_file", "bad.csv", "--do_train", "--use_cpu"]
    command = [*launcher, ROOT / "examples/run_lora_clm.py", *flags, "--output_dir", "out"]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(command, cwd=tmp_path, env=loopback, capture_output=True, text=True, timeout=240)
    output = done.stdout + done.stderr
    assert done.returncode == 1, output
    assert output.count("bad.csv: line 3: the row has 3 cells") == 1, output
    assert "Traceback" not in output
