import json
import sys
from pathlib import Path

import pytest
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.ranks import on_ranks

trl = pytest.importorskip("trl")
pytestmark = pytest.mark.host

EXAMPLES = Path(__file__).parents[2] / "examples"
ROWS = [{"prompt": f"Count to {count}:", "completion": " 1 2 3 4 5 6 7 8"[: 2 * count]} for count in range(1, 9)]
SETTINGS = {"use_cpu": True, "bf16": False, "max_steps": 4, "learning_rate": 1e-2, "logging_steps": 1}


def losses(history):
    return [entry["loss"] for entry in history if "loss" in entry]


def run_example(model_folder, folder, *flags):
    sys.path.insert(0, str(EXAMPLES))  # a forked rank has not run conftest.py
    import run_sft_trl

    files = [
        "--model_name_or_path",
        model_folder,
        "--train_file",
        folder / "rows.jsonl",
        "--output_dir",
        folder / "out",
    ]
    settings = [f"--{name}={value}" for name, value in SETTINGS.items()]
    run_sft_trl.main([str(flag) for flag in (*files, *settings, "--do_train", *flags)])


def example_losses(folder):
    return losses(json.loads((folder / "out/trainer_state.json").read_text())["log_history"])


@pytest.fixture
def plain_losses(model_folder, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    trainer = trl.SFTTrainer(
        model=AutoModelForCausalLM.from_pretrained(model_folder),
        args=trl.SFTConfig(tmp_path / "plain", per_device_train_batch_size=4, save_strategy="no", **SETTINGS),
        train_dataset=Dataset.from_list(ROWS),
        processing_class=AutoTokenizer.from_pretrained(model_folder),
    )
    trainer.train()
    return losses(trainer.state.log_history)


def test_one_process_matches_plain_sft_trainer(model_folder, tmp_path, plain_losses):
    run_example(model_folder, tmp_path, "--per_device_train_batch_size", 4)
    assert example_losses(tmp_path) == pytest.approx(plain_losses, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_two_fsdp_ranks_match_plain_sft_trainer(model_folder, tmp_path, plain_losses, version):
    flags = ["--per_device_train_batch_size", 2, "--fsdp", "True", "--fsdp_config", json.dumps({"version": version})]
    on_ranks(2, run_example, model_folder, tmp_path, *flags)
    assert example_losses(tmp_path) == pytest.approx(plain_losses, rel=1e-4)


@pytest.mark.slow
def test_fp8_with_fsdp_stays_close(model_folder, tmp_path, plain_losses):
    flags = ["--per_device_train_batch_size", 2, "--fsdp", "True", "--fp8", "True"]
    on_ranks(2, run_example, model_folder, tmp_path, *flags)
    assert example_losses(tmp_path) != pytest.approx(plain_losses, rel=1e-4)
    assert example_losses(tmp_path) == pytest.approx(plain_losses, rel=0.05)
