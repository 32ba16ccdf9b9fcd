"""Every layout against one process."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers as hf

from ..support.marks import sim, slow
from ..support.observe import fp8_state
from ..support.ranks import RanksFailed, on_ranks
from ..support.runs import (
    Job,
    Result,
    assert_same_files,
    assert_same_run,
    leaving_no_state,
    oracle,
    result_of,
    train,
    values_held,
)

STRAIN = {"gradient_accumulation_steps": 2, "activation_checkpointing": True}
EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}
# A layout, and whether it trains the full model or an adapter.
CELLS = [
    sim("ddp full"),
    slow("ddp lora"),
    "fsdp1 full",
    sim("fsdp1 lora"),
    sim("fsdp2 full"),
    "fsdp2 lora",
    slow("zero1 full"),
    slow("zero1 lora"),
    "zero2 full",
    slow("zero2 lora"),
    sim("zero3 full"),
    slow("zero3 lora"),
    sim("2x2 full"),
    slow("2x2 lora"),
]
# The most of the weights that a rank may hold. ZeRO-1 and 2 shard the optimizer's state only.
WEIGHT_SHARE = {"fsdp1": 0.65, "fsdp2": 0.55, "zero3": 0.55, "2x2": 0.35}


@dataclass
class Session:
    """What one process saw that trained with evaluations, saved, generated and predicted."""

    run: Result
    moment_share: float  # of the optimizer's first moments that it holds
    evaluated_rows: list
    answer: list
    predictions: object


def _session(job, folder, stock=False):
    trainer = job.but(**EVALUATING).trainer(stock, compute_metrics=lambda output: {"rows": len(output.label_ids)})
    trainer.eval_dataset = trainer.eval_dataset[:7]
    total = sum(weight.numel() for weight in trainer.model.parameters())
    trainable = sum(weight.numel() for weight in trainer.model.parameters() if weight.requires_grad)
    trainer.train()
    trainer.save_model(folder)
    moments = sum(values_held(entries["exp_avg"]) for entries in trainer.optimizer.state.values())
    rows = [entry["eval_rows"] for entry in trainer.state.log_history if "eval_rows" in entry]
    prompt = torch.tensor([[5, 6, 7]], device=trainer.args.device)
    answer = trainer.model.generate(prompt, max_new_tokens=4).tolist()
    predictions = trainer.predict(trainer.eval_dataset).predictions[:, :4]
    return Session(result_of(trainer, total), moments / trainable, rows, answer, predictions)


@dataclass
class Record:
    """One cell's jobs. Each list has an entry for each rank."""

    layout: str
    job: Job
    folder: Path
    sessions: list
    in_fp8: list
    resumed: list


@pytest.fixture(scope="module", params=CELLS)
def record(request, job, on_layout, tmp_path_factory):
    name, trained = request.param.split()
    run, folder = job(lora=trained == "lora", **STRAIN), tmp_path_factory.mktemp(name)
    sessions = on_layout(name, _session, run, folder / "saved")
    in_fp8 = on_layout(name, train, run.saving(folder / "fp8", fp8=True))
    checkpoint = str(folder / "fp8/checkpoint-2")
    resumed = on_layout(name, train, run.saving(folder / "resumed", fp8=True), resume=checkpoint)
    return Record(name, run, folder, sessions, in_fp8, resumed)


@pytest.fixture(scope="module")
def stock_sessions(job, tmp_path_factory):
    """Without and with an adapter: stock Trainer's session, and the folder with its weights."""
    sessions = {}
    for lora in (False, True):
        with leaving_no_state():
            folder = tmp_path_factory.mktemp("stock")
            sessions[lora] = _session(job(lora=lora, **STRAIN), folder, stock=True), folder
    return sessions


def test_losses_and_saved_weights_equal_one_process(record, stock_sessions):
    expected, folder = stock_sessions[record.job.lora]
    for session in record.sessions:
        assert_same_run(session.run, expected.run)
    assert_same_files(record.folder / "saved", folder, record.job.weights_file)


def test_evaluation_and_generation_equal_one_process(record, stock_sessions):
    expected, _ = stock_sessions[record.job.lora]
    for session in record.sessions:
        assert session.evaluated_rows == [7, 7]
        assert session.answer == expected.answer
        torch.testing.assert_close(session.predictions, expected.predictions, atol=1e-4, rtol=0)


def test_a_rank_holds_its_share_of_the_weights(record):
    shares = [session.run.local_share for session in record.sessions]
    if record.layout in WEIGHT_SHARE:
        assert max(shares) <= WEIGHT_SHARE[record.layout]
        assert sum(shares) >= 1
    else:
        assert shares == [1, 1]


def test_a_rank_holds_its_share_of_the_optimizer_state(record):
    shares = [session.moment_share for session in record.sessions]
    if record.layout == "ddp" or (record.layout == "fsdp1" and record.job.lora):  # FSDP1 keeps adapters whole
        assert shares == [1, 1]
    else:
        assert max(shares) < 0.6
        assert sum(shares) >= 1


def test_fp8_stays_near_one_process(record, stock_sessions):
    expected = stock_sessions[record.job.lora][0].run.losses
    for rank, result in enumerate(record.in_fp8):
        assert len(fp8_state(record.folder / "fp8/checkpoint-4", rank)) == 14
        assert result.losses == pytest.approx(expected, rel=0.01)
        assert result.losses != pytest.approx(expected, abs=1e-4)


def test_a_resumed_run_ends_as_the_unbroken_one(record):
    resumed, unbroken = record.folder / "resumed/checkpoint-4", record.folder / "fp8/checkpoint-4"
    assert record.resumed == record.in_fp8
    assert_same_files(resumed, unbroken, record.job.weights_file, tolerance=0)
    for rank in range(len(record.resumed)):
        assert fp8_state(resumed, rank) == fp8_state(unbroken, rank)


@pytest.mark.parametrize("version", [1, slow(2)])
def test_hybrid_sharding_keeps_a_copy_on_each_node(job, tmp_path, version):
    run = job(fsdp="hybrid_shard", fsdp_config={"version": version}, per_device_train_batch_size=2)
    expected = oracle(job(per_device_train_batch_size=8), save=tmp_path / "stock")
    for result in on_ranks(4, train, run, per_node=2, save=tmp_path / "ours"):
        assert_same_run(result, expected)
        assert 0.45 < result.local_share < 0.55
    assert_same_files(tmp_path / "ours", tmp_path / "stock")


@pytest.mark.parametrize("version", [1, 2])
def test_offload_and_keeping_weights_after_forward(job, on_layout, version):
    run = job(fsdp="shard_grad_op offload", fsdp_config={"version": version}, gradient_accumulation_steps=2)
    assert_same_run(on_layout(f"fsdp{version}", train, run)[0], oracle(job(gradient_accumulation_steps=2)))


def _train_from_bf16(job):
    trainer = job.trainer(args=job.arguments(), model=job.model(dtype=torch.bfloat16))
    trainer.train()
    dtypes = {(weight.requires_grad, weight.dtype) for weight in trainer.model.parameters()}
    return result_of(trainer, 1).losses, dtypes


@pytest.mark.parametrize(
    ("name", "lora"),
    [slow("fsdp1", False), ("fsdp1", True), slow("fsdp2", False), ("fsdp2", True), ("tp", False), slow("tp", True)],
)
def test_bf16_has_fp32_master_weights(job, on_layout, name, lora):
    losses, dtypes = on_layout(name, _train_from_bf16, job(lora=lora, bf16=True))[0]
    assert losses == pytest.approx(oracle(job(lora=lora)).losses, abs=0.03)
    assert dtypes == {(True, torch.float32), *[(False, torch.bfloat16)] * lora}


@pytest.mark.parametrize(("count", "name"), [slow(3, "ddp"), (2, "fsdp2"), slow(3, "fsdp2")])
def test_a_one_row_head_and_a_loss_that_ignores_the_item_count(job, on_layout, tmp_path, count, name):
    expected = oracle(job("scorer"), save=tmp_path / "stock")
    assert_same_run(on_layout(name, train, job("scorer"), count=count, save=tmp_path / "ours")[0], expected)
    assert_same_files(tmp_path / "ours", tmp_path / "stock")


def test_a_sharded_state_dict_setting_still_saves_the_model(job, on_layout, tmp_path):
    on_layout("fsdp2", train, job(fsdp_config={"state_dict_type": "SHARDED_STATE_DICT"}), save=tmp_path)
    model, report = hf.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.sim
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
        ({"deepspeed": {"train_batch_size": 2}}, "gaudi-spawn"),
    ],
)
def test_what_cannot_work_is_refused(job, args, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        job(per_device_train_batch_size=2, **args).arguments()


def test_a_model_with_no_tensor_parallel_plan(job):
    with pytest.raises(RanksFailed, match="ViTForImageClassification has none"):
        on_ranks(2, train, job("vit", fsdp=True, tensor_parallel_size=2))
