"""QLoRA: adapters on a base that bitsandbytes has packed in 4 bits."""

from dataclasses import replace

import pytest
import torch
import transformers as hf

from ..support.internals import prepare_model
from ..support.runs import assert_same_files, assert_same_run, oracle, train

pytestmark = [pytest.mark.slow, pytest.mark.host]
pytest.importorskip("bitsandbytes")
STORAGE = [torch.uint8, torch.float32, torch.bfloat16, torch.float16]
LORA = {"task_type": "CAUSAL_LM"}


def _compare(on_layout, name, run, tmp_path, tolerance=1e-5, **ours):
    expected = oracle(run, save=tmp_path / "stock")
    for result in on_layout(name, train, run.but(**ours), save=tmp_path / "ours", deadline=90):
        assert_same_run(result, expected, tolerance)
    assert_same_files(tmp_path / "ours", tmp_path / "stock", run.weights_file, max(1e-4, tolerance / 4))


@pytest.mark.parametrize("name", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.parametrize("storage", STORAGE, ids=str)
@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
def test_every_storage_dtype_trains_as_in_one_process(job, on_layout, tmp_path, name, storage, bf16):
    # With SGD the weights differ by no more than the gradients do. Adam would blow up bf16's rounding.
    run = job("qlora", LORA, {"storage": storage}, bf16=bf16, optim="sgd", learning_rate=0.1)
    _compare(on_layout, name, run, tmp_path, 5e-3 if bf16 else 1e-5)


@pytest.mark.parametrize(
    ("name", "ours"),
    [("fsdp1", {}), ("fsdp1", {"fsdp": "shard_grad_op"}), ("fsdp2", {}), ("zero3", {})],
)
def test_quantizing_while_loading_with_biases_nested_scales_and_checkpointing(job, on_layout, tmp_path, name, ours):
    config = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True, bnb_4bit_quant_type="nf4")
    run = job("neox", LORA, activation_checkpointing=True)
    _compare(on_layout, name, replace(run, loading={"quantization_config": config}), tmp_path, **ours)


def _evaluate_and_train(job, save, stock=False):
    trainer = job.trainer(stock)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    trainer.save_model(save)
    return before


@pytest.mark.parametrize("name", ["fsdp1", "fsdp2"])
def test_dora_reads_the_packed_weight_too(job, on_layout, tmp_path, name):
    run = job("qlora", LORA | {"use_dora": True})
    expected = _evaluate_and_train(run, tmp_path / "stock", stock=True)
    assert on_layout(name, _evaluate_and_train, run, tmp_path / "ours") == pytest.approx([expected] * 2)
    assert_same_files(tmp_path / "ours", tmp_path / "stock", run.weights_file)


def _bytes_before_and_after(job):
    trainer, name = job.trainer(), "base_model.model.model.layers.0.mlp.up_proj.base_layer.weight"
    before = trainer.model.get_parameter(name).data.flatten().view(torch.uint8).clone()
    seen = []
    layer = trainer.model.get_submodule(name.removesuffix(".weight"))
    layer.register_forward_hook(lambda *_: seen.append(layer.weight.data.flatten().view(torch.uint8).clone()))
    trainer.train()
    held = getattr(layer.weight, "to_local", lambda: layer.weight)().nbytes
    return before, seen, held


@pytest.mark.parametrize("name", ["fsdp1", "fsdp2"])
@pytest.mark.parametrize("storage", STORAGE, ids=str)
def test_packed_bytes_are_sharded_and_reach_their_layer_unchanged(job, on_layout, name, storage):
    results = on_layout(name, _bytes_before_and_after, job("qlora", LORA, {"storage": storage}, bf16=True, max_steps=1))
    for before, seen, _ in results:
        assert seen and all(torch.equal(before, gathered) for gathered in seen)
    assert sum(held for _, _, held in results) == len(before)


def _refusal(job):
    with pytest.raises(ValueError) as error:
        prepare_model(job.trainer())
    return str(error.value)


def test_what_cannot_be_sharded_is_refused(job, on_layout):
    eight_bits = replace(job(lora=LORA), loading={"quantization_config": hf.BitsAndBytesConfig(load_in_8bit=True)})
    assert all("Int8Params" in text and "DDP" in text for text in on_layout("fsdp2", _refusal, eight_bits))
    assert all("tensor_parallel_size=2" in text for text in on_layout("tp", _refusal, job("qlora", LORA)))
