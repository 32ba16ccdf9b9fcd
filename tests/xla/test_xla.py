"""On four virtual XLA devices. The oracle runs in another process, since transformers takes XLA wherever it can."""

import runpy
import shutil

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models

from optimum_gaudi import GaudiTrainerMixin, get_fsdp_training_args

from ..support.ranks import on_ranks
from ..support.runs import assert_same_files, assert_same_run, result_of, train

pytestmark = pytest.mark.xla
UNEVEN = {"vocab_size": 131, "intermediate_size": 67}
MESHES = {"fsdp": {"fsdp": True}, "2x2": {"fsdp": True, "tensor_parallel_size": 2}}


def on_cpu(job, **keywords):
    return on_ranks(1, train, job, stock=True, **keywords)[0]


def shards(tensor):
    import torch_xla

    return [tuple(shard.shape) for shard, _ in torch_xla._XLAC._get_local_shards([tensor])[0]]


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["untied", "gemma"])
def test_losses_sharding_saving_and_resuming(job, tmp_path, kind, lora, mesh):
    run = job(kind, lora, config=UNEVEN, max_steps=3)
    expected = on_cpu(run, save=tmp_path / "stock")
    run = run.but(
        **MESHES[mesh], output_dir=str(tmp_path), save_strategy="steps", save_steps=2, optim="adamw_torch_fused"
    )
    trainer = run.trainer()
    trainer.train()
    trainer.save_model(tmp_path / "ours")
    unbroken, name = result_of(trainer, 1), f"{'adapter_' * lora}model.safetensors"
    assert_same_run(unbroken, expected, 1e-4)
    assert_same_files(tmp_path / "ours", tmp_path / "stock", name)

    resumed = run.trainer()
    resumed.train(str(tmp_path / "checkpoint-2"))
    resumed.save_model(tmp_path / "resumed")
    assert result_of(resumed, 1).losses == unbroken.losses
    assert_same_files(tmp_path / "resumed", tmp_path / "ours", name, tolerance=0)
    for each in (trainer, resumed):
        embedding = each.model.get_input_embeddings().weight
        assert shards(embedding) == [(33, 32) if mesh == "fsdp" else (66, 16)] * 4
        assert (each.model.get_output_embeddings().weight is embedding) == (kind == "gemma")
        query = each.model.get_decoder().layers[0].self_attn.q_proj.weight
        assert shards(query) == [(8, 32) if mesh == "fsdp" else (16, 16)] * 4
        if not lora:
            assert shards(each.optimizer.state[query]["exp_avg"]) == shards(query)
    if not lora:
        _, report = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "ours", output_loading_info=True)
        assert not any(report.values())


def test_uneven_batches_compile_few_graphs(job):
    from torch_xla.debug import metrics

    lengths = torch.randint(5, 65, (40,), generator=torch.Generator().manual_seed(0)).tolist()
    rows = [{"input_ids": [5] * length, "labels": [5] * length} for length in lengths]
    # A width that no other test has, so that XLA's cache holds nothing for it.
    run = job(config={"hidden_size": 40}, fsdp=True, max_steps=20, per_device_train_batch_size=2, logging_strategy="no")
    metrics.clear_all()
    trainer = run.trainer(train_dataset=rows)
    trainer.train()
    compilations = metrics.metric_data("CompileTime")[0]
    print(f"{compilations} compilations")
    assert compilations <= 8


class OwnLoss(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)


class MixedOwnLoss(GaudiTrainerMixin, OwnLoss):
    pass


@pytest.mark.parametrize("own_loss", [False, True])
def test_a_loss_that_reads_logits_is_packed_too(job, caplog, own_loss):
    run = job(max_steps=3, **{"per_device_train_batch_size": 8} if own_loss else {"label_smoothing_factor": 0.1})
    assert_same_run(train(run.but(fsdp=True), trainer_class=MixedOwnLoss if own_loss else None), on_cpu(run))
    assert "shape_buckets, skip_padding." in caplog.text and "leaves a batch" not in caplog.text


def test_bf16_with_checkpointing_from_optimum_tpus_settings(job):
    run = job("gemma", lora=True, config=UNEVEN, max_steps=3)
    model = run.model(dtype=None)
    settings = get_fsdp_training_args(model)["fsdp_config"] | {
        "xla": True,
        "xla_fsdp_v2": True,
        "xla_fsdp_grad_ckpt": True,
    }
    trainer = run.but(fsdp="full_shard", fsdp_config=settings, bf16=True).trainer(model=model)
    trainer.train()
    assert model.get_input_embeddings().weight.dtype == torch.bfloat16
    assert model.is_activation_checkpointing
    assert result_of(trainer, 1).losses == pytest.approx(on_cpu(run).losses, abs=0.03)


def _predict(job, stock):
    trainer = job.trainer(stock)
    trainer.train()
    output = trainer.predict(trainer.eval_dataset[:7])
    return output.predictions, output.metrics["test_loss"]


def test_a_classifier_trains_and_predicts_without_fsdp(job):
    run = job("bert", max_steps=2)
    torch.testing.assert_close(_predict(run, False), on_ranks(1, _predict, run, True)[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"fp8": True}, "no FP8 engine for XLA"),
        ({"use_cpu": True}, "USE_TORCH_XLA=0"),
        ({"fsdp": True, "tensor_parallel_size": 3}, "does not divide this job's 4 device"),
    ],
)
def test_what_cannot_work_is_refused(job, args, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        job(**args).arguments()


def test_a_ready_made_optimizer_is_refused(job):
    model = job().model()
    with pytest.raises(ValueError, match="optimizer_cls_and_kwargs"):
        job().trainer(model=model, optimizers=(torch.optim.SGD(model.parameters(), lr=1.0), None))


def test_the_example(job, tmp_path, pytestconfig):
    from peft import PeftModel

    shutil.copytree(job().folder, tmp_path / "model")
    characters = Tokenizer(models.BPE({chr(code): code - 30 for code in range(30, 127)}, [], unk_token=" "))
    hf.PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="~").save_pretrained(tmp_path / "model")
    example = runpy.run_path(pytestconfig.rootpath / "examples/run_xla.py")
    assert 3 < example["main"](str(tmp_path / "model"), 2, str(tmp_path / "out")) < 6
    adapted = PeftModel.from_pretrained(hf.AutoModelForCausalLM.from_pretrained(job().folder), tmp_path / "out")
    assert all(weight.any() for name, weight in adapted.named_parameters() if "lora_B" in name)
