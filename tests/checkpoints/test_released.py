"""What a release stored opens whole in every later one. released/README.md describes the files."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from optimum_gaudi import GaudiConfig, GaudiTrainer, GaudiTrainingArguments, from_pretrained

from ..support.observe import messages
from ..support.ranks import on_ranks
from ..support.runs import forget_earlier_runs

pytestmark = pytest.mark.host
RELEASED = Path(__file__).parent / "released"
HAS_DEEPSPEED = find_spec("deepspeed") is not None
needs_deepspeed = pytest.mark.skipif(not HAS_DEEPSPEED, reason="deepspeed is not installed")
each_layout = pytest.mark.parametrize("name", ["ddp", "fsdp1", "fsdp2", pytest.param("zero2", marks=needs_deepspeed)])
# Other CPUs move the results by under 1e-6, or by 3e-5 if an FP8 value rounds the other way.
# Lost optimizer state or FP8 scales move them by 3e-3 or more.
CLOSE = {"atol": 1e-4, "rtol": 0}


def record_of(name):
    return json.loads((RELEASED / name / "run.json").read_text())


def losses_of(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def _resume(name, output_dir, rows=None, **settings):
    record = record_of(name)
    args = GaudiTrainingArguments(str(output_dir), save_strategy="no", **record["args"] | settings)
    model = from_pretrained(AutoModelForCausalLM, RELEASED / "base")
    if "lora" in record:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(**record["lora"]))
    for weight in model.parameters():
        if weight.requires_grad:
            torch.nn.init.zeros_(weight)  # or a run that ignored the checkpoint would reach the same end
    data = [{"input_ids": row, "labels": row} for row in rows or json.loads((RELEASED / "tokens.json").read_text())]
    trainer = GaudiTrainer(model, args, train_dataset=data, gaudi_config=record.get("gaudi_config"))
    trainer.train(resume_from_checkpoint=str(RELEASED / name / "checkpoint-3"))
    trainer.save_model()
    losses = losses_of(trainer)
    forget_earlier_runs()
    return losses


def _resume_all(folder):
    names = ["ddp", "fsdp1", "fsdp2", "zero2"] if HAS_DEEPSPEED else ["ddp", "fsdp1", "fsdp2"]
    return {name: _resume(name, folder / name) for name in names}


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """One launch for all layouts: the folder of the final weights, and each rank's losses."""
    folder = tmp_path_factory.mktemp("resumed")
    return folder, on_ranks(2, _resume_all, folder)


@each_layout
def test_a_checkpoint_resumes_to_the_end_of_the_unbroken_run(resumed, name):
    folder, losses_by_rank = resumed
    for losses in losses_by_rank:
        torch.testing.assert_close(losses[name], record_of(name)["losses"], **CLOSE)
    (weights,) = (folder / name).glob("*.safetensors")
    torch.testing.assert_close(load_file(weights), load_file(RELEASED / name / "final_weights.safetensors"), **CLOSE)


def _resume_on_uneven_rows(folder):
    rows = json.loads((RELEASED / "tokens.json").read_text())
    rows, said = [row * (6 if at % 4 < 2 else 1) for at, row in enumerate(rows)], {}
    for name in ("fsdp1", "fsdp2"):
        for balance in (None, False):
            with messages() as said[name, balance]:
                _resume(name, folder / f"{name}-{balance}", rows, balance_steps=balance)
    return "".join(said["fsdp1", None]), "".join(said["fsdp2", None])


def test_a_run_goes_on_balanced_unless_that_would_change_how_fp8_rounds(tmp_path):
    plain, fp8 = on_ranks(2, _resume_on_uneven_rows, tmp_path)[0]
    assert "balance_steps deals" in plain and "balance_steps is off: FP8 would round otherwise" in fp8
    for name, tolerance in (("fsdp1", 1e-4), ("fsdp2", 0)):
        sides = (load_file(*(tmp_path / f"{name}-{balance}").glob("*.safetensors")) for balance in (None, False))
        torch.testing.assert_close(*sides, atol=tolerance, rtol=0)


@each_layout
def test_pickled_arguments_open_with_their_values(name):
    args = torch.load(RELEASED / name / "checkpoint-3/training_args.bin", weights_only=False)
    stored = record_of(name)["stored_args"]
    assert type(args) is GaudiTrainingArguments
    assert {key: getattr(args, key) for key in stored} == stored
    assert stored.keys() <= json.loads(args.to_json_string()).keys()


@pytest.mark.parametrize("name", ["ddp", "fsdp1"])
def test_a_gaudi_config_opens_with_all_its_keys(name):
    config = GaudiConfig.from_pretrained(RELEASED / name / "checkpoint-3")
    stored = record_of(name)["gaudi_config"]
    assert {key: value for key, value in config.to_dict().items() if key in stored} == stored


def test_a_model_pickled_after_fp8_training_runs_and_trains_on(tmp_path):
    model = torch.load(RELEASED / "whole_model/model.pt", weights_only=False)
    args = torch.load(RELEASED / "whole_model/training_args.bin", weights_only=False)
    expected = load_file(RELEASED / "whole_model/expected.safetensors")
    torch.testing.assert_close(model(expected["inputs"]), expected["outputs"], **CLOSE)

    def squared_error(outputs, labels, num_items_in_batch=None):
        return torch.nn.functional.mse_loss(outputs, labels)

    args.output_dir = str(tmp_path)
    data = [{"input": row, "labels": label} for row, label in zip(expected["inputs"], expected["labels"], strict=True)]
    trainer = GaudiTrainer(model, args, train_dataset=data, compute_loss_func=squared_error)
    trainer.train()
    torch.testing.assert_close(losses_of(trainer), expected["losses"].tolist(), **CLOSE)
