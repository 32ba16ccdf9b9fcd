"""The LoRA example on a pretrained model, against what it gave before on the same device."""

import json
import math
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from . import baselines

ROOT = Path(__file__).parents[2]
DEADLINE = 1200

# One shape and no dropout: the warm-up step pays for compilation, and no loss depends on a device's generator.
COMMON = (
    "examples/run_lora_clm.py --model_name_or_path HuggingFaceTB/SmolLM2-135M "
    "--train_file examples/data/train.jsonl --validation_file examples/data/held_out.jsonl --do_train --do_eval "
    "--dataset_concatenation --max_seq_length 64 --max_eval_samples 2 --max_steps 4 --throughput_warmup_steps 1 "
    "--per_device_train_batch_size 1 --per_device_eval_batch_size 2 --learning_rate 1e-3 --lora_dropout 0 "
    "--logging_steps 1 --save_strategy no"
)
# FP8 rounding turns a last-bit difference between two machines into a whole step of the format.
RUNS = {
    "lora": (f"--world_size 1 {COMMON}", 0.01),
    "lora_fp8_fsdp": (f"--world_size 2 {COMMON} --fp8 True --fsdp True", 0.03),
}


def run_example(flags, folder):
    command = [sys.executable, "examples/gaudi_spawn.py", "--shutdown_timeout", "10", *flags.split()]
    environment = os.environ | {"HF_DATASETS_CACHE": str(folder / "cache")}
    with subprocess.Popen([*command, "--output_dir", folder], cwd=ROOT, env=environment) as launcher:
        try:
            assert launcher.wait(DEADLINE) == 0
        finally:
            launcher.terminate()  # not kill: the launcher ends its ranks
    state, train, held_out = (
        json.loads((folder / f"{name}.json").read_text()) for name in ("trainer_state", "train_results", "eval_results")
    )
    return {
        "flags": flags,
        "step_losses": [round(entry["loss"], 4) for entry in state["log_history"] if "loss" in entry],
        "eval_loss": round(held_out["eval_loss"], 4),
        "tokens_per_second": train["train_tokens_per_second"],
        "versions": {name: version(name) for name in ("torch", "transformers", "peft")},
    }


def card_name():
    """Asked in another process, since asking claims the card."""
    code = "import habana_frameworks.torch.hpu as hpu; print(hpu.get_device_name())"
    return subprocess.check_output([sys.executable, "-c", code], text=True, timeout=DEADLINE).splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_the_example_keeps_to_its_baseline(name, pytestconfig, tmp_path):
    (flags, loss_tolerance), device = RUNS[name], pytestconfig.getoption("--device")
    path = baselines.FOLDER / f"{device}.json"
    baseline = None if pytestconfig.getoption("--rebase") else baselines.load_or_skip(path, name, flags)
    result = run_example(flags, tmp_path) | {"card": card_name() if device == "hpu" else None}
    assert len(result["step_losses"]) == 4
    assert all(0 < loss < math.inf for loss in (*result["step_losses"], result["eval_loss"]))
    if baseline is None:
        baselines.record(path, name, result)
    else:
        baselines.compare(result, baseline, loss_tolerance)
