"""run_clm.py, run_mlm.py and run_glue.py, and the metrics that they load."""

import json
import math
from unittest.mock import Mock

import evaluate
import pytest
import run_clm
import run_glue
import run_mlm
import torch
from common import metrics
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ..settings.stand_ins import save_model
from ..support.runs import forget_earlier_runs

pytestmark = pytest.mark.host
ACCURACY = """
import datasets
import evaluate

class Accuracy(evaluate.Metric):
    def _info(self):
        features = datasets.Features(predictions=datasets.Value("int64"), references=datasets.Value("int64"))
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references):
        return {"accuracy": sum(a == b for a, b in zip(predictions, references)) / len(references)}
"""
TWO_CLASSES = "text,label\n" + "aaaa,low\nzzzz,high\n" * 8


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_model("bert", tmp_path_factory.mktemp("bert"))


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("METRICS_DIR", str(tmp_path))


@pytest.fixture
def run(tmp_path):
    def run(script, model, flags, files=None, out="out"):
        for name, content in (files or {}).items():
            (tmp_path / name).write_text(content)
        forget_earlier_runs()
        base = f"--output_dir {out} --use_cpu --max_steps 10 --learning_rate 1e-2 --logging_nan_inf_filter False"
        script.main([*(["--model_name_or_path", str(model)] if model else []), *base.split(), *flags.split()])
        results = tmp_path / out / "all_results.json"
        return json.loads(results.read_text()) if results.exists() else None

    return run


def test_causal_training_lowers_perplexity_and_loses_no_text(run, model_folder, caplog):
    files, flags = {"a.txt": "one two three\n" * 9}, "--validation_file a.txt --do_eval --block_size 16"
    before = run(run_clm, model_folder, flags, files, out="before")
    after = run(run_clm, model_folder, f"{flags} --train_file a.txt --do_train")
    assert after["perplexity"] < before["perplexity"] / 2
    assert after["train_samples"] == math.ceil(len(files["a.txt"]) / 16)
    assert "9 rows give 8 blocks" in caplog.text

    tokens = torch.tensor(AutoTokenizer.from_pretrained("out").encode(files["a.txt"])).split(16)
    model = AutoModelForCausalLM.from_pretrained("out")
    total = sum(model(block[None], labels=block[None]).loss.item() * (len(block) - 1) for block in tokens)
    assert after["eval_loss"] == pytest.approx(total / sum(len(block) - 1 for block in tokens), rel=1e-4)


def test_a_new_model_on_a_stream(run, model_folder, tmp_path):
    (tmp_path / "set").mkdir()
    flags = f"--model_type gpt2 --tokenizer_name {model_folder} --dataset_name set --streaming --do_train --max_steps 2"
    sizes = "--config_overrides n_embd=8,n_head=1,n_layer=1,n_positions=16,vocab_size=100"
    assert 0 < run(run_clm, None, f"{flags} {sizes}", {"set/train.txt": "one two\n\n" * 20})["train_loss"] < math.inf
    config = AutoConfig.from_pretrained("out")
    assert (config.n_embd, config.vocab_size) == (8, len(AutoTokenizer.from_pretrained("out")))


def test_masked_training_counts_rows_and_never_has_an_empty_batch(run, encoder, caplog):
    rows = "".join(json.dumps({"id": 1, "Text": text}) + "\n" for text in ["ab", " ", "a" * 30, "ba"])
    flags = "--train_file a.jsonl --validation_file a.jsonl --do_train --do_eval --line_by_line --max_seq_length 8"
    flags += " --per_device_train_batch_size 1 --per_device_eval_batch_size 1"
    results = run(run_mlm, encoder, flags, {"a.jsonl": rows})
    assert results["eval_loss"] < results["train_loss"] < math.inf
    assert "train: 1 of 4 rows dropped" in caplog.text
    assert "train: 3 rows; 1 cut to 8 tokens" in caplog.text


def test_a_classifier_learns_named_classes_and_keeps_their_order(run, encoder, tmp_path):
    files = {"a.csv": TWO_CLASSES, "b.csv": "Text,Label\naaaa,low\n", "accuracy.py": ACCURACY}
    flags = "--train_file a.csv --validation_file a.csv --do_train --do_eval --max_steps 20"
    assert run(run_glue, encoder, flags, files)["eval_accuracy"] == 1
    assert run(run_glue, "out", "--validation_file b.csv --do_eval", out="again")["eval_accuracy"] == 1
    run(run_glue, "out", "--test_file c.csv --do_predict", {"c.csv": "text\nzzzz\naaaa\n"}, out="predicted")
    assert (tmp_path / "predicted/predictions.txt").read_text() == "high\nlow\n"


def test_a_decoder_scores_pairs_without_its_metric(run, model_folder, caplog):
    files = {"a.csv": "id,left,right,label\n1,a,b,0.5\n2,abc,d,2\n3,a,b,\n"}
    results = run(run_glue, model_folder, "--train_file a.csv --validation_file a.csv --do_train --do_eval", files)
    assert results["eval_loss"] < results["train_loss"]
    assert len(load_file("out/model.safetensors")["score.weight"]) == 1
    assert caplog.text.count("The metric mse cannot be loaded") == 1
    assert "train: 1 of 3 rows dropped" in caplog.text


@pytest.mark.parametrize(
    ("script", "flags", "content", "message"),
    [
        (run_clm, "", "a,b\nx,y\n", "Pass --text_column_name"),
        (run_clm, "--block_size 1", TWO_CLASSES, "--block_size 1 leaves no room"),
        (run_clm, "--config_overrides width=3", TWO_CLASSES, "width=3 cannot be applied"),
        (run_clm, "--do_predict", TWO_CLASSES, "no --do_predict"),
        (run_mlm, "", TWO_CLASSES, "has no mask token"),
        (run_glue, "--task_name mrcp", TWO_CLASSES, "mrcp is not a GLUE task"),
        (run_glue, "", "text,kind\nx,y\n", "no column `label`"),
        (run_glue, "", "a,b,c,label\nx,y,z,1\n", "--text_column_names"),
        (run_glue, "", "text,label\nx,yes\ny,yes\n", "Every row has the label 'yes'"),
        (run_glue, "", "text,label\nx,0.5\ny,yes\n", "'yes' is not a number"),
        (run_glue, "--do_eval --validation_file b.csv", "text,label\nx,low\ny,mid\n", r"\['high'\] are not among"),
    ],
)
def test_problems_stop_the_run_before_the_model_loads(run, model_folder, tmp_path, script, flags, content, message):
    for part in (AutoConfig, AutoTokenizer):
        part.from_pretrained(model_folder).save_pretrained(tmp_path / "no_weights")
    with pytest.raises(SystemExit, match=message):
        run(script, "no_weights", f"--train_file a.csv --do_train {flags}", {"a.csv": content, "b.csv": TWO_CLASSES})


def test_a_hub_that_cannot_be_reached_does_not_stop_the_run(monkeypatch, caplog):
    monkeypatch.delenv("METRICS_DIR")
    monkeypatch.setattr(evaluate, "load", Mock(side_effect=ConnectionError("no route")))
    assert metrics.load_metric("accuracy") is None
    assert "The metric accuracy cannot be loaded (no route)" in caplog.text


def test_a_mistyped_metrics_folder_is_an_error(monkeypatch):
    monkeypatch.setenv("METRICS_DIR", "absent")
    with pytest.raises(SystemExit, match="METRICS_DIR is absent"):
        metrics.load_metric("accuracy")
