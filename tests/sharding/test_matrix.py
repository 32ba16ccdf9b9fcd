"""Every layout against one process."""

import pytest
import torch
import transformers as hf

from ..support.layouts import layout
from ..support.ranks import RanksFailed, on_ranks
from ..support.runs import assert_same_files, assert_same_run, forget_earlier_runs, oracle, result_of, train

# The most of the weights that a rank may hold. ZeRO-1 and 2 shard the optimizer's state only.
SHARE = {"ddp": 1, "fsdp1": 0.65, "fsdp2": 0.55, "zero1": 1, "zero2": 1, "zero3": 0.55, "2x2": 0.35}
STRAIN = {"gradient_accumulation_steps": 2, "activation_checkpointing": True}


def _train_and_weigh(job, save):
    trainer = job.trainer()
    total = sum(weight.numel() for weight in trainer.model.parameters())
    trainable = sum(weight.numel() for weight in trainer.model.parameters() if weight.requires_grad)
    trainer.train()
    trainer.save_model(save)
    moments = [entries["exp_avg"] for entries in trainer.optimizer.state.values()]
    held = sum(getattr(moment, "_local_tensor", moment).numel() for moment in moments)
    return result_of(trainer, total), held / trainable


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("name", SHARE)
def test_layout_equals_one_process(job, tmp_path, name, lora):
    count, args = layout(name)
    expected = oracle(job(lora=lora, **STRAIN), save=tmp_path / "stock")
    for result, moments in on_ranks(count, _train_and_weigh, job(lora=lora, **STRAIN, **args), tmp_path / "ours"):
        assert_same_run(result, expected, 1e-4)
        assert result.local_share <= SHARE[name]
        assert moments < 0.6 or name == "ddp" or (name, lora) == ("fsdp1", True)
    assert_same_files(tmp_path / "ours", tmp_path / "stock", f"{'adapter_' * lora}model.safetensors")


def _train_in_fp8(job):
    trainer = job.trainer()
    trainer.train()
    return result_of(trainer, 1).losses, len(trainer._prepared.fp8.state())


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("name", SHARE)
def test_layout_trains_in_fp8(job, name, lora):
    count, args = layout(name)
    expected = oracle(job(lora=lora, **STRAIN)).losses
    for losses, layers in on_ranks(count, _train_in_fp8, job(lora=lora, fp8=True, **STRAIN, **args)):
        assert layers == 14
        assert losses == pytest.approx(expected, rel=0.01)
        assert losses != pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("version", [1, 2])
def test_hybrid_sharding_keeps_a_copy_on_each_node(job, tmp_path, version):
    run = job(fsdp="hybrid_shard", fsdp_config={"version": version}, per_device_train_batch_size=2)
    expected = oracle(job(per_device_train_batch_size=8), save=tmp_path / "stock")
    for result in on_ranks(4, train, run, per_node=2, save=tmp_path / "ours"):
        assert_same_run(result, expected)
        assert 0.45 < result.local_share < 0.55
    assert_same_files(tmp_path / "ours", tmp_path / "stock")


@pytest.mark.parametrize("version", [1, 2])
def test_offload_and_keeping_weights_after_forward(job, version):
    run = job(fsdp="shard_grad_op offload", fsdp_config={"version": version}, gradient_accumulation_steps=2)
    assert_same_run(on_ranks(2, train, run)[0], oracle(job(gradient_accumulation_steps=2)))


def _train_from_bf16(job):
    trainer = job.trainer(args=job.arguments(), model=job.model(dtype=torch.bfloat16))
    trainer.train()
    dtypes = {(weight.requires_grad, weight.dtype) for weight in trainer.model.parameters()}
    return result_of(trainer, 1).losses, dtypes


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("name", ["fsdp1", "fsdp2", "tp"])
def test_bf16_has_fp32_master_weights(job, name, lora):
    count, args = layout(name)
    losses, dtypes = on_ranks(count, _train_from_bf16, job(lora=lora, bf16=True, **args))[0]
    assert losses == pytest.approx(oracle(job(lora=lora)).losses, abs=0.03)
    assert dtypes == {(True, torch.float32), *[(False, torch.bfloat16)] * lora}


def _evaluate_train_generate(job, stock=False):
    trainer = job.trainer(stock, compute_metrics=lambda output: {"rows": len(output.label_ids)})
    trainer.eval_dataset = trainer.eval_dataset[:7]
    trainer.train()
    rows = [entry["eval_rows"] for entry in trainer.state.log_history if "eval_rows" in entry]
    prompt = torch.tensor([[5, 6, 7]], device=trainer.args.device)
    answer = trainer.model.generate(prompt, max_new_tokens=4).tolist()
    predictions = trainer.predict(trainer.eval_dataset).predictions[:, :4]
    forget_earlier_runs()
    return result_of(trainer, 1), rows, answer, predictions


@pytest.mark.parametrize("name", ["fsdp1", "zero3", "2x2"])
def test_evaluation_and_generation(job, name):
    count, args = layout(name)
    run = job(eval_strategy="steps", eval_steps=2)
    expected = _evaluate_train_generate(run, stock=True)
    for result, rows, answer, predictions in on_ranks(count, _evaluate_train_generate, run.but(**args)):
        assert_same_run(result, expected[0])
        assert (rows, answer) == ([7, 7], expected[2])
        torch.testing.assert_close(predictions, expected[3], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("count", "fsdp"), [(3, False), (2, True), (3, True)])
def test_a_one_row_head_and_a_loss_that_ignores_the_item_count(job, tmp_path, count, fsdp):
    expected = oracle(job("scorer"), save=tmp_path / "stock")
    assert_same_run(on_ranks(count, train, job("scorer", fsdp=fsdp), save=tmp_path / "ours")[0], expected)
    assert_same_files(tmp_path / "ours", tmp_path / "stock")


def test_a_sharded_state_dict_setting_still_saves_the_model(job, tmp_path):
    on_ranks(2, train, job(fsdp=True, fsdp_config={"state_dict_type": "SHARDED_STATE_DICT"}), save=tmp_path)
    model, report = hf.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_optimum_habanas_spellings_select_version_1_on_an_hpu(job):
    expected = 1 if hf.utils.is_torch_hpu_available() else None
    old_file = {"fsdp_sharding_strategy": 1, "fsdp_offload_params": False, "fsdp_use_orig_params": True}
    assert job(fsdp="auto_wrap").arguments().fsdp_config.get("version") == expected
    config = job(fsdp=True, fsdp_config=old_file).arguments().fsdp_config
    assert (config.get("version"), config["reshard_after_forward"]) == (expected, "full_shard")
    assert "version" not in job(fsdp=True).arguments().fsdp_config


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"tensor_parallel_size": 2}, "on top of FSDP version 2"),
        ({"tensor_parallel_size": 2, "fsdp": True}, "does not divide this job's 1 device"),
        ({"context_parallel_size": 2, "fsdp": True}, "CUDA only"),
        ({"deepspeed": {"train_batch_size": 2}}, "gaudi-spawn"),
    ],
)
def test_what_cannot_work_is_refused(job, args, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        job(per_device_train_batch_size=2, **args).arguments()


def test_a_model_with_no_tensor_parallel_plan(job):
    with pytest.raises(RanksFailed, match="ViTForImageClassification has none"):
        on_ranks(2, train, job("vit", fsdp=True, tensor_parallel_size=2))
