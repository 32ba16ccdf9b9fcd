import shutil
import time
from dataclasses import replace
from threading import Thread

import pytest
import torch
import transformers as hf

from optimum_gaudi import GaudiTrainer, get_fsdp_training_args
from optimum_gaudi.layouts.wrapping import find_units
from optimum_gaudi.settings.fsdp import FsdpOptions

from ..support.internals import remind_waiting_ranks_after
from ..support.marks import slow
from ..support.observe import messages
from ..support.ranks import RanksFailed, on_ranks, rank
from ..support.runs import assert_same_files, assert_same_run, oracle, result_of, train


@pytest.mark.parametrize("name", ["ddp", "fsdp2"])
@pytest.mark.parametrize(
    ("kind", "lora"),
    [slow("llama", False), ("llama", True), slow("bert", False), ("t5", False), slow("vit", False), ("module", False)],
)
def test_two_ranks_equal_one_process(job, on_layout, tmp_path, kind, lora, name):
    run = job(kind, lora)
    expected = oracle(run, save=tmp_path / "stock")
    for result in on_layout(name, train, run, save=tmp_path / "ours"):
        assert_same_run(result, expected)
        assert result.local_share == 1 if name == "ddp" else result.local_share < 0.65
    assert_same_files(tmp_path / "ours", tmp_path / "stock", run.weights_file)


def _train_from_own_folder(job, bare_folder):
    return train(replace(job, folder=bare_folder) if rank() else job)


@pytest.mark.parametrize("lora", [slow(False), True])
def test_rank_one_needs_only_the_config(job, on_layout, tmp_path, lora):
    shutil.copy(f"{job().folder}/config.json", tmp_path)
    for result in on_layout("fsdp2", _train_from_own_folder, job(lora=lora), str(tmp_path)):
        assert_same_run(result, oracle(job(lora=lora)))


def _evaluate_train_predict(job, stock=False):
    trainer = job.trainer(stock)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    return before, result_of(trainer, 1), trainer.predict(trainer.eval_dataset[:7]).predictions


GENERATING = {"predict_with_generate": True, "generation_max_length": 5}


@pytest.mark.parametrize(
    ("name", "kind", "args"),
    [slow("ddp", "bert", {}), ("fsdp2", "bert", {}), ("ddp", "t5", GENERATING), ("fsdp2", "t5", GENERATING)],
)
def test_evaluation_before_and_after_training(job, on_layout, name, kind, args):
    loss, run, predictions = _evaluate_train_predict(job(kind, **args), stock=True)
    for ours in on_layout(name, _evaluate_train_predict, job(kind, **args)):
        assert ours[0] == pytest.approx(loss, abs=1e-5)
        assert_same_run(ours[1], run)
        torch.testing.assert_close(ours[2], predictions, atol=1e-4, rtol=0)


def _train_with_plain_classes(job):
    args = hf.TrainingArguments(
        job.args["output_dir"], fsdp=True, max_steps=4, per_device_train_batch_size=3, logging_steps=1
    )
    return train(job, args=args, model=job.model(stock=True), trainer_class=GaudiTrainer)


def test_plain_arguments_and_a_plain_model_shard_too(job, on_layout, tmp_path):
    expected = oracle(job(learning_rate=5e-5, adam_epsilon=1e-8, weight_decay=0.0))
    for result in on_layout("fsdp2", _train_with_plain_classes, job(output_dir=str(tmp_path))):
        assert_same_run(result, expected)
        assert result.local_share < 0.55


def _run_placeholders(job):
    job.arguments()
    job.model()(torch.ones(1, 2, dtype=torch.long))


def test_placeholders_refuse_to_run(job):
    with pytest.raises(RanksFailed, match=r"rank 1 this LlamaForCausalLM holds placeholders"):
        on_ranks(2, _run_placeholders, job(fsdp=True))


@pytest.mark.parametrize(
    ("kind", "blocks"), [("llama", "LlamaDecoderLayer"), ("gpt2", "GPT2Block"), ("t5", "T5Block"), ("vit", "ViTLayer")]
)
def test_blocks_are_found_under_adapters(job, kind, blocks):
    arguments = get_fsdp_training_args(job(kind, lora=True).model())
    assert arguments["fsdp_config"]["transformer_layer_cls_to_wrap"] == [blocks]
    assert job(kind, **arguments).arguments().fsdp is True


def test_wrap_policies(job):
    model = job().model()

    def wrapped(**config):
        return [type(unit).__name__ for unit in find_units(model, FsdpOptions.from_config(config))]

    assert wrapped(transformer_layer_cls_to_wrap="LlamaMLP") == ["LlamaMLP"] * 2
    assert wrapped(min_num_params=4000)[:2] == ["LlamaMLP"] * 2
    assert wrapped(transformer_layer_cls_to_wrap="Embedding") == []  # tied to the head
    assert wrapped(auto_wrap_policy="NO_WRAP") == []
    with pytest.raises(ValueError, match=r"has no BertLayer.*LlamaDecoderLayer"):
        wrapped(transformer_layer_cls_to_wrap="BertLayer")


def _unfreeze_after_evaluating(job, stock=False):
    trainer = job.trainer(stock)
    trainer.model.model.layers[0].requires_grad_(False)
    trainer.evaluate()
    trainer.model.model.layers[0].requires_grad_(True)
    trainer.train()
    return result_of(trainer, 1)


def test_layers_that_are_unfrozen_later_are_clipped_too(job, on_layout):
    assert_same_run(on_layout("fsdp2", _unfreeze_after_evaluating, job())[0], _unfreeze_after_evaluating(job(), True))


def _wait_until(condition):
    while not condition():
        time.sleep(0.05)


def _misuse(job, folder):
    with pytest.raises(ValueError, match="Adafactor does not go with fsdp"):
        train(replace(job, lora=False).but(optim="adafactor"))
    trainer = job.trainer()
    trainer.evaluate()
    for attempt in (lambda: trainer.model.save_pretrained(folder), trainer.model.merge_and_unload):
        with pytest.raises(RuntimeError, match=r"trainer\.save_model"):
            attempt()
    reminded = folder / "reminded"
    remind_waiting_ranks_after(0.1)
    with messages() as said:
        if rank() == 0:
            Thread(target=lambda: (_wait_until(lambda: said), reminded.touch()), daemon=True).start()
        else:
            _wait_until(reminded.exists)
        trainer.save_model(folder)
    trainer.model.base_model.extra = torch.nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r"extra\.weight' was added"):
        trainer.train()
    return said


@pytest.mark.parametrize("version", [1, 2])
def test_what_a_sharded_model_cannot_do_is_said(job, tmp_path, version):
    said = on_ranks(2, _misuse, job(lora=True, fsdp=True, fsdp_config={"version": version}), tmp_path)[0]
    assert "waiting in save_model, which must be called on every rank" in said[0]


@pytest.mark.slow
def test_any_optimizer_can_train_the_adapters_that_fsdp1_keeps_whole(job, on_layout, tmp_path):
    run = job(lora=True, optim="adafactor")
    oracle(run, save=tmp_path / "stock")
    on_layout("fsdp1", train, run.saving(tmp_path / "run"))
    on_layout("fsdp1", train, run, resume=str(tmp_path / "run/checkpoint-2"), save=tmp_path / "ours")
    assert_same_files(tmp_path / "ours", tmp_path / "stock", run.weights_file)
