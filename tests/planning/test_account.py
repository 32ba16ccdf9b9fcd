"""What a run says of its time and its waste at the end."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from torch.utils.flop_counter import FlopCounterMode

from optimum_gaudi import GaudiTrainer
from optimum_gaudi.planning.flops import Flops, row_lengths
from optimum_gaudi.trainer import account

from ..support.models import collate, examples
from ..support.observe import messages
from .runs import long_rows

ACTIVITIES = ("data", "compiling", "steps", "evaluation", "saving")


def trained(job, **keywords):
    with messages() as said:
        metrics = job.trainer(**keywords).train().metrics
    return metrics, "".join(line for line in said if "Account of this run" in line)


@pytest.mark.host
@pytest.mark.parametrize(
    ("slowest", "flag"),
    [("data", "--dataloader_num_workers"), ("evaluation", "--eval_steps"), ("saving", "--async_save")],
)
def test_each_second_is_booked_once_and_the_largest_waste_is_named(job, tmp_path, monkeypatch, slowest, flag):
    clock, costs = SimpleNamespace(now=0), dict.fromkeys(ACTIVITIES, 1) | {slowest: 100}
    monkeypatch.setattr(account, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def taking(activity, result=None):
        clock.now += costs[activity]
        return result

    class Steps(hf.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            taking("steps")

    trainer = (
        job(eval_strategy="steps", eval_steps=2, dataloader_drop_last=True)
        .saving(tmp_path)
        .trainer(
            train_dataset=long_rows([8] * 24),
            data_collator=lambda rows: collate(rows) if "eval" in rows[0] else taking("data", collate(rows)),
            eval_dataset=[row | {"eval": 0} for row in long_rows([8] * 6)],
            compute_metrics=lambda _: taking("evaluation", {}),
            callbacks=[Steps()],
        )
    )
    trainer.args.remove_unused_columns, save = False, trainer.save_model
    trainer.save_model = lambda *positional, **keywords: taking("saving", save(*positional, **keywords))
    with messages() as said:
        metrics = trainer.train().metrics
    counts = {"data": 4, "compiling": 0, "steps": 4, "evaluation": 2, "saving": 2}
    assert {name: metrics[f"train_{name}_seconds"] for name in counts} == {n: c * costs[n] for n, c in counts.items()}
    assert sum(f"Try {flag}" in line or f"Try a larger {flag}" in line for line in said) == 1


@pytest.mark.host
def test_padding_is_what_was_computed_in_vain(job):
    rows, run = long_rows([10, 30] * 12), job(train_sampling_strategy="sequential", skip_padding=False)
    metrics, said = trained(run, train_dataset=rows)
    assert metrics["train_padding_share"] == pytest.approx(1 / 3, abs=1e-3)
    assert "The largest waste is padding" in said and "leaving out --skip_padding False" in said
    assert trained(run.but(skip_padding=None), train_dataset=rows)[0]["train_padding_share"] < 0.05
    assert "train_mfu" not in metrics  # a CPU has no published peak


@pytest.mark.host
@pytest.mark.parametrize(
    ("kind", "lora", "flag"), [("llama", {"dropout": 0.1}, "--skip_padding True"), ("bloom", False, "group_by_length")]
)
def test_insisting_is_advised_only_where_it_would_work(job, kind, lora, flag):
    rows = long_rows([4, 30] * 12)
    assert flag in trained(job(kind, lora, train_sampling_strategy="sequential", max_steps=2), train_dataset=rows)[1]


@pytest.mark.host
def test_recomputation_follows_the_blocks_that_are_recomputed(job):
    rows, run = long_rows([16] * 24), job(activation_checkpointing=True, max_steps=2)
    metrics, said = trained(run, train_dataset=rows)
    half = trained(run.but(activation_checkpointing_kwargs={"every_n_layers": 2}), train_dataset=rows)[0]
    block, head = 32 * (32 + 16 + 16 + 32 + 3 * 48), 32 * 101
    for found, blocks in ((metrics, 2), (half, 1)):
        expected = blocks * block / (blocks * block + 3 * (2 * block + head))
        assert found["train_recompute_share"] == pytest.approx(expected, abs=1e-3)
    assert "--memory_budget" in said
    assert trained(run.but(memory_budget=0.5), train_dataset=rows)[0]["train_recompute_share"] == 0


def unbalanced(job):
    return trained(job, train_dataset=long_rows(([60] * 3 + [20] * 3) * 4))


@pytest.mark.slow
def test_imbalance_and_the_rate_of_each_card(job, on_layout):
    results = on_layout(
        "fsdp2", unbalanced, job(train_sampling_strategy="sequential", balance_steps=False, shape_buckets=[0])
    )
    for metrics, _ in results:
        assert metrics["train_imbalance_share"] == pytest.approx(1 / 3, abs=1e-3)
        assert metrics["train_tokens_per_second_per_device"] == pytest.approx(
            metrics["train_tokens_per_second"] / 2, 1e-3
        )
    assert "--balance_steps False" in results[0][1] and not results[1][1]


@pytest.mark.host
@pytest.mark.parametrize(("kind", "lora"), [("untied", False), ("untied", True), ("gpt2", False), ("mixtral", False)])
def test_the_operations_are_those_that_torch_counts(job, kind, lora):
    """Its eager attention computes the whole square, of which a causal model needs half."""
    experts = {"experts_implementation": "eager"} if kind == "mixtral" else {}
    model = job(kind, lora).model(stock=True, attn_implementation="eager", **experts).train()
    model.enable_input_require_grads()
    tokens = torch.randint(3, 100, (2, 24))
    with FlopCounterMode(display=False) as counted:
        model(input_ids=tokens, labels=tokens).loss.backward()
    ours = Flops.of(model)._replace(causal=False).of_rows({24: 2})
    assert ours == pytest.approx(counted.get_total_flops(), rel=0.01)


@pytest.mark.host
def test_packed_examples_count_apart():
    packed = {"input_ids": torch.ones(2, 5), "position_ids": torch.tensor([[0, 1, 0, 1, 2], [0, 1, 2, 3, 4]])}
    assert row_lengths(packed) == [2, 3, 5]


@pytest.mark.simulator
@pytest.mark.parametrize(("fp8", "peak"), [(False, 432e12), (True, 865e12)])
def test_utilisation_is_against_the_cards_peak(job, fp8, peak):
    run = job(fp8=fp8, max_steps=2)
    metrics, _ = trained(run, train_dataset=long_rows([32] * 12))
    per_token = Flops.of(run.model(stock=True)).of_rows(Counter({32: 1})) / 32
    assert metrics["train_mfu"] == pytest.approx(metrics["train_tokens_per_second"] * per_token / peak, rel=1e-2)


@pytest.mark.slow
@pytest.mark.simulator
def test_compiling_is_taken_out_of_the_steps(job):
    torch.compiler.reset()
    metrics, _ = trained(job(torch_compile=None), train_dataset=long_rows([32] * 24))
    assert metrics["train_compiling_seconds"] > 0
    assert sum(metrics[f"train_{name}_seconds"] for name in ACTIVITIES) == pytest.approx(metrics["train_runtime"], 0.2)


@pytest.mark.host
def test_a_model_without_tokens_has_times_and_no_rates(job):
    metrics, said = trained(job("vit", max_steps=1), train_dataset=examples("image"))
    assert (
        metrics["train_steps_seconds"] > 0 and "train_tokens_per_second_per_device" not in metrics and "time:" in said
    )


class CopiesItsLogs(GaudiTrainer):
    def log(self, logs, *positional):
        super().log(dict(logs), *positional)


@pytest.mark.host
def test_the_account_is_returned_and_logged_once(job):
    class OnTrainingRows(hf.TrainerCallback):
        def on_step_end(self, *_, **__):
            trainer.evaluate(metric_key_prefix="train")

        on_train_end = on_step_end

    trainer = job(max_steps=1).trainer(trainer_class=CopiesItsLogs, callbacks=[OnTrainingRows()])
    ours = {"train_tokens_per_second", "train_padding_share"}
    assert ours <= trainer.train().metrics.keys()
    entries = [entry for entry in trainer.state.log_history if "train_runtime" in entry]
    assert [ours & entry.keys() for entry in entries] == [set(), ours, set()]
