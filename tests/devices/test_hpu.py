"""Behaviour on the HPU that a card can confirm too."""

import json

import pytest
import torch
import transformers as hf

from ..batching.updates import assert_same_update, left_padded
from ..support.marks import slow
from ..support.models import collate
from ..support.ranks import on_ranks
from ..support.runs import assert_same_run, oracle, result_of, train

pytestmark = pytest.mark.hpu
FUSED_ADAMW = {"optim": "adamw_torch_fused", "adam_epsilon": 1e-10}  # so small that its place in the rule is no matter


def test_a_pretrained_model_moves_with_its_ties(job):
    trainer = job().trainer(model=hf.AutoModelForCausalLM.from_pretrained(job().folder).to("hpu"))
    trainer.train()
    model = trainer.model
    assert model.device.type == "hpu"
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert {"graph_compilations", "cpu_fallbacks"} < set(trainer.state.log_history[0])
    assert model.cpu().generate(torch.tensor([[5, 6]]), max_new_tokens=2).shape == (1, 4)


@pytest.mark.parametrize(
    ("kind", "lora", "fused"),
    [
        ("llama", False, True),
        ("llama", False, False),
        slow("llama", True, True),
        slow("llama", True, False),
        ("gpt2", False, True),
        slow("gpt2", False, False),
        ("t5", False, True),
        slow("t5", False, False),
    ],
)
def test_losses_equal_the_cpus(job, kind, lora, fused):
    assert_same_run(
        train(job(kind, lora, use_fused_kernels=fused, **FUSED_ADAMW)), oracle(job(kind, lora, **FUSED_ADAMW)), 5e-5
    )


@pytest.mark.parametrize("side", ["left", "right"])
def test_flash_attention_options_keep_the_loss(job, side):
    options = {"flash_attention_causal_mask": True, "flash_attention_recompute": False}
    padded = {"data_collator": lambda rows: collate(rows, side)}
    assert_same_run(train(job(attn_implementation="gaudi_fused_sdpa", **options), **padded), oracle(job(), **padded))


@pytest.mark.parametrize("skip_padding", [None, False])
def test_left_padding_that_predicts_a_token_gets_stocks_update(job, skip_padding):
    run = job(config={"pad_token_id": None})
    ours, _ = assert_same_update(run, data_collator=left_padded, ours={"skip_padding": skip_padding})
    assert "leaves a batch" not in ours.said and {width for _, width in ours.shapes} <= {32, 64, 128}


def test_default_dtype_and_autocast_are_bf16(job):
    run = job(bf16=True, lora=True)
    trainer = run.trainer(args=run.arguments(), model=run.model(dtype=None))
    trainer.train()
    assert trainer.model.get_input_embeddings().weight.dtype == torch.bfloat16
    assert result_of(trainer, 1).losses == pytest.approx(oracle(job(lora=True)).losses, abs=0.03)


@pytest.mark.parametrize(("first", "second"), [slow("fused", "fused"), ("fused", "torch"), ("torch", "fused")])
def test_checkpoints_pass_between_fused_adamw_and_torchs(job, on_layout, tmp_path, first, second):
    run = job(lora=True, max_steps=6, **FUSED_ADAMW).saving(tmp_path)
    optimizers = {"fused": run, "torch": run.but(use_cpu=True)}
    unbroken = on_layout("one", train, optimizers[first])[0]
    state = torch.load(tmp_path / "checkpoint-2/optimizer.pt")["state"]
    assert {(entries["exp_avg"].device.type, int(entries["step"])) for entries in state.values()} == {("cpu", 2)}
    resumed = on_layout("one", train, optimizers[second], resume=str(tmp_path / "checkpoint-2"))[0]
    assert_same_run(resumed, unbroken, 0 if first == second else 1e-5)


def test_profiling_writes_traces(job, tmp_path):
    trainer = job(
        output_dir=str(tmp_path), profiling_warmup_steps=1, profiling_steps=1, profiling_steps_eval=5
    ).trainer()
    trainer.train()
    trainer.evaluate()
    for phase, steps in (("train", 1), ("eval", 0)):
        events = json.loads((tmp_path / f"profile/{phase}-rank0.json").read_text())["traceEvents"]
        assert sum(event["name"] == "Optimizer.step#AdamW.step" for event in events) == steps
        assert any(event["name"] == "aten::embedding" for event in events)


@pytest.mark.parametrize(("kind", "lora"), [("llama", False), slow("llama", True), slow("gpt2", False), ("gpt2", True)])
def test_the_engine_and_the_emulation_agree(job, on_layout, kind, lora, pytestconfig):
    # Both get the same shapes, since FP8 magnifies the last bit of a sum that is taken in another order.
    run = job(kind, lora, fp8=True, use_fused_kernels=False, shape_buckets=True)
    # A card rounds gradients stochastically.
    tolerance = 1e-4 if pytestconfig.getoption("--device") == "sim" else 2e-2
    on_hpu = train(run)
    assert on_hpu.losses == pytest.approx(on_layout("one", train, run.but(use_cpu=True))[0].losses, abs=tolerance)


@pytest.mark.parametrize("name", ["ddp", slow("fsdp2")])
def test_the_engine_on_two_ranks_with_checkpointing(job, on_layout, tmp_path, name):
    from safetensors.torch import load_file

    run = job(lora=True, fp8=True)
    plain = on_layout(name, train, run)[0]
    assert_same_run(on_layout(name, train, run.but(activation_checkpointing=True), save=tmp_path)[0], plain)
    assert plain.losses == pytest.approx(oracle(job(lora=True)).losses, rel=0.03)
    assert all("lora_" in key for key in load_file(tmp_path / "adapter_model.safetensors"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"), [("HuggingFaceTB/SmolLM2-135M", "llama"), ("distilbert/distilbert-base-uncased", "bert")]
)
def test_real_pretrained_models(job, tmp_path, name, kind):
    from dataclasses import replace

    settings = {"max_steps": 3, "learning_rate": 2e-5, "eval_strategy": "steps", "eval_steps": 3, **FUSED_ADAMW}
    run = replace(job(kind, kind == "llama", **settings), folder=name)
    run.loading = {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0} if kind == "bert" else {}
    expected = oracle(run)
    assert_same_run(train(run.but(use_fused_kernels=False)), expected, 1e-4)
    run = run.but(output_dir=str(tmp_path), save_strategy="steps", save_steps=2)
    assert_same_run(fused := train(run), expected, 1e-4)
    assert train(run, resume=str(tmp_path / "checkpoint-2")).losses == fused.losses
    for fsdp in (False, True):
        assert_same_run(on_ranks(2, train, run.but(fsdp=fsdp, save_strategy="no"), deadline=600)[0], expected, 1e-4)
