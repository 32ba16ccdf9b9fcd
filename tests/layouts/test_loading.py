"""Rank 0's model is the truth, and no rank needs room for all of it."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers as hf

import optimum_gaudi

from ..support.internals import prepare_model, whole_tensor
from ..support.layouts import layout
from ..support.marks import slow
from ..support.memory import anonymous_peak, needs_linux
from ..support.models import add_lora
from ..support.observe import messages
from ..support.ranks import on_ranks, rank
from ..support.runs import assert_same_files, assert_same_run, oracle, train


def tensors_of(model):
    named = (*model.named_parameters(), *model.named_buffers())
    return {name.replace("_fsdp_wrapped_module.", ""): tensor for name, tensor in named}


def _state_after_loading(job, model_class=hf.AutoModelForCausalLM):
    """Loads before the arguments exist, with another seed on each rank and NaN in the placeholders."""
    torch.manual_seed(rank())
    model = optimum_gaudi.from_pretrained(model_class, job.folder, dtype=torch.float32)
    if model_class is hf.AutoModelForCausalLM:
        model.resize_token_embeddings(107)
    model = add_lora(model)
    for tensor in tensors_of(model).values() if rank() else ():
        tensor.data.fill_(float("nan"))
    before = {name: tensor.detach().clone() for name, tensor in tensors_of(model).items()}
    trainer = job.trainer(model=model)
    prepare_model(trainer)
    return before, {name: whole_tensor(trainer, name, tensor).cpu() for name, tensor in tensors_of(model).items()}


@pytest.mark.parametrize("name", ["ddp", "fsdp1", "fsdp2", slow("zero2"), "zero3", "tp"])
def test_whatever_the_script_did_on_rank_zero_reaches_every_rank(job, name):
    count, args = layout(name)
    (truth, first), (_, second) = on_ranks(count, _state_after_loading, job(**args))
    assert any("inv_freq" in key for key in truth)
    torch.testing.assert_close(first, truth, atol=0, rtol=0)
    torch.testing.assert_close(second, truth, atol=0, rtol=0)


def test_a_new_head_is_rank_zeros(job):
    (truth, _), (_, second) = on_ranks(2, _state_after_loading, job(fsdp=True), hf.AutoModelForSequenceClassification)
    torch.testing.assert_close(second, truth, atol=0, rtol=0)
    first_row, second_row = next(
        value for key, value in second.items() if key.endswith("weight") and "score" in key and "lora" not in key
    )
    assert not torch.equal(first_row, second_row)


def _train_from_bare_folder(job, bare, save):
    return train(replace(job, folder=bare) if rank() else job, save=save)


@pytest.mark.parametrize(("kind", "name"), [("mixtral", "fsdp2"), ("vit", "fsdp1"), slow("untied", "zero3")])
def test_bf16_files_in_parts_that_are_fused_or_renamed_on_load(job, on_layout, tmp_path, kind, name):
    run = job(kind, config={"dtype": torch.bfloat16, "max_shard_size": "10KB", "intermediate_size": 600})
    assert len(list(Path(run.folder).glob("*.safetensors"))) > 1
    shutil.copy(f"{run.folder}/config.json", tmp_path)
    expected = oracle(run, save=tmp_path / "stock")
    assert_same_run(on_layout(name, _train_from_bare_folder, run, tmp_path, tmp_path / "ours")[1], expected)
    assert_same_files(tmp_path / "ours", tmp_path / "stock")


def _train_plain(job):
    args = job.arguments()
    return train(job, args=args, model=job.model(stock=True))


def test_a_model_that_transformers_partitioned_for_zero3(job):
    assert_same_run(on_ranks(2, _train_plain, job(lora=True, **layout("zero3")[1]))[0], oracle(job(lora=True)))


def _error_on_each_rank(job, fault):
    try:
        args = job.arguments()
        model = job.model()
        if fault == "entry" and rank() == 0:
            model.register_buffer("extra", torch.ones(2))
        if fault == "frozen" and rank() == 1:
            model.model.norm.requires_grad_(False)
        train(job, args=args, model=model)
    except Exception as error:
        return str(error)


@pytest.mark.parametrize(("fault", "cause"), [("entry", "disagree on 'extra'"), slow("frozen", "'model.norm.weight'")])
def test_ranks_that_disagree_all_stop_with_the_key(job, fault, cause):
    assert all(cause in message for message in on_ranks(2, _error_on_each_rank, job(fsdp=True), fault, deadline=60))


def test_a_file_that_rank_zero_cannot_read_stops_all(job, tmp_path):
    shutil.copytree(job().folder, tmp_path, dirs_exist_ok=True)
    os.truncate(tmp_path / "model.safetensors", 5000)
    first, second = on_ranks(2, _error_on_each_rank, replace(job(fsdp=True), folder=tmp_path), None, deadline=60)
    assert first in second
    assert "Rank 0 failed" in second


def _warnings(job, **loading):
    with messages() as said:
        train(job, args=job.arguments(), model=job.model(**loading))
    return sum("optimum_gaudi.from_pretrained" in message for message in said)


@pytest.mark.parametrize(
    ("stock", "dtype", "expected"), [(True, torch.float32, 1), (True, torch.bfloat16, 0), (False, torch.float32, 0)]
)
def test_a_plain_call_that_converts_gets_one_warning(job, on_layout, stock, dtype, expected):
    run = job(config={"dtype": torch.bfloat16}, max_steps=1)
    assert on_layout("fsdp2", _warnings, run, stock=stock, dtype=dtype) == [expected, 0]


def _peak_while_loading(job, **loading):
    args = job.arguments()
    with anonymous_peak() as peak:
        prepare_model(job.trainer(args=args, model=job.model(**loading)))
    return peak.mib


@pytest.mark.host
@needs_linux
@pytest.mark.parametrize(
    ("name", "loading"),
    [
        ("fsdp2", {}),
        slow("fsdp2", {"stock": True, "dtype": torch.bfloat16}),
        slow("fsdp1", {}),
        slow("zero3", {}),
    ],
)
def test_peak_memory_is_the_shard_and_little_more(job, name, loading):
    count, args = layout(name)
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 26, "dtype": torch.bfloat16}
    run = job(config=sizes, bf16=bool(loading), **args)
    in_fp32 = 2 * os.path.getsize(f"{run.folder}/model.safetensors") / 2**20  # about 400
    for peak in on_ranks(count, _peak_while_loading, run, **loading):
        assert in_fp32 / 2 - 20 < peak < in_fp32 / 2 + 2 * 4 + 100


def _two_trainers(job):
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "true"
    first = job.trainer()
    first.evaluate()
    with pytest.raises(ValueError, match="sharded already"):
        job.trainer(model=first.model).evaluate()
    return os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"]


@pytest.mark.parametrize("name", ["fsdp1", "fsdp2"])
def test_a_model_is_sharded_once_and_an_exported_switch_stays(job, on_layout, name):
    assert on_layout(name, _two_trainers, job()) == ["true", "true"]


@pytest.mark.hpu
def test_a_model_can_be_loaded_straight_onto_the_card(job):
    """As a quantized one is. transformers' Hub kernels raise there."""
    run = job()
    loaded, expected = run.model(device_map="hpu"), run.model(stock=True)
    assert {weight.device.type for weight in loaded.parameters()} == {"hpu"}
    assert all(torch.equal(a.cpu(), b) for a, b in zip(loaded.parameters(), expected.parameters(), strict=True))
