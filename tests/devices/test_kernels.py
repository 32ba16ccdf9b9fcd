"""Intel's fused kernels on the simulated HPU: where they are taken, and what happens when they are wrong."""

import copy
from importlib import import_module

import pytest
import torch
import transformers as hf
from torch import nn
from transformers.models.llama import modeling_llama

from optimum_gaudi.devices import hpu_attention, hpu_kernels
from optimum_gaudi.devices.hpu_rotary import fuse_rotary

from ..support.marks import slow
from ..support.models import collate
from ..support.observe import messages
from ..support.ranks import rank
from ..support.runs import Job, assert_same_files, assert_same_run, forget_earlier_runs, oracle, train
from ..sweep import tiny
from .events import calls, recorded, syncs

pytestmark = pytest.mark.simulator
ROTARY = "RotaryPosEmbeddingHelperV2"
FUSED_ADAMW = {"optim": "adamw_torch_fused", "adam_epsilon": 1e-10}  # so small that its place in the rule is no matter


def vendor(module):
    return import_module(f"habana_frameworks.torch.{module}")


def assert_like_stock(run, tmp_path, tolerance=1e-4):
    assert_same_run(train(run, save=tmp_path / "ours"), oracle(run, save=tmp_path / "stock"), 5e-5)
    assert_same_files(tmp_path / "ours", tmp_path / "stock", run.weights_file, tolerance)


@pytest.mark.parametrize(
    ("kind", "config", "fused"),
    [
        slow("qwen3", {}, True),
        slow("gemma", {}, True),
        slow("phi3", {}, True),
        ("neox", {}, False),  # it turns a quarter of each head
        slow("phi3", {"partial_rotary_factor": 0.5}, False),
    ],
)
def test_rotary_is_fused_where_it_turns_whole_heads(job, tmp_path, caplog, kind, config, fused):
    assert_like_stock(job(kind, config=config), tmp_path)
    assert ("2 x fused rotary" in caplog.text) == fused


def test_other_rotations_are_left_alone_and_transformers_is_not_changed():
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    before, fused = dict(vars(modeling_llama)), {}
    for name in ("llama", "mistral", "cohere", "glm", "helium"):  # the last three turn neighbouring values
        with torch.device("meta"):
            model = hf.AutoModel.from_config(hf.AutoConfig.for_model(name, **sizes))
        fused[name] = len(fuse_rotary(model, getattr(vendor("hpex.kernels"), ROTARY)))
    assert fused == {"llama": 1, "mistral": 1, "cohere": 0, "glm": 0, "helium": 0}
    assert vars(modeling_llama) == before


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_scripts_own_rotary_function_is_called(job, monkeypatch, when):
    def own(*tensors):
        seen.append(torch.is_grad_enabled())
        return stock(*tensors)

    seen, stock, trainer = [], modeling_llama.apply_rotary_pos_emb, job().trainer()
    if when == "after":
        trainer.evaluate()
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", own)
    trainer.train()
    assert seen.count(True) == 4 * 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float32)])
def test_autocast_neither_widens_hidden_states_nor_rounds_positions(job, dtype):
    trainer = job(bf16=True, max_steps=1).trainer(model=job().model(dtype=dtype))
    trainer.evaluate()
    model, positions = copy.deepcopy(trainer.model.model), torch.arange(4000, 4008, device="hpu")[None]
    with torch.autocast("hpu", dtype=torch.bfloat16):
        hidden = model.embed_tokens(positions % 100)
        cos, _ = model.rotary_emb(hidden, positions)
    assert hidden.dtype == dtype
    torch.testing.assert_close(cos[0, :, 0].float().cpu(), torch.arange(4000.0, 4008).cos(), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("name", "compiled"),
    [("llama4_text", False), slow("llama4_text", None), slow("qwen3_next", False), slow("mamba2", False)],
)
def test_routers_and_recurrences_survive_gaudis_autocast(tmp_path, caplog, name, compiled):
    tiny.save_tiny(name, tmp_path, {})
    run = Job("llama", str(tmp_path), args={"bf16": True, "max_steps": 2})
    assert train(run.but(torch_compile=compiled)).losses == pytest.approx(oracle(run).losses, abs=0.02)
    assert "uncompiled" not in caplog.text


@pytest.mark.slow
def test_rotary_gives_the_dtype_that_the_models_own_would(tmp_path, caplog):
    tiny.save_tiny("olmo2", tmp_path, {})  # it turns in fp32 and casts back
    run = Job("llama", str(tmp_path), loading={"dtype": torch.bfloat16, "attn_implementation": "eager"})
    assert train(run).losses == pytest.approx(oracle(run).losses, abs=5e-3)
    assert "fused rotary" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_norm_is_fused_under_autocast(job, caplog, dtype):
    run = job("qwen3", bf16=True)  # its queries and keys have norms, whose input is bf16 whatever the weights are
    assert train(run, model=run.model(dtype=dtype)).losses == pytest.approx(oracle(job("qwen3")).losses, abs=0.03)
    assert "9 x FusedRMSNorm" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma2", "cohere"])
def test_scaled_logits_keep_the_chunked_loss_under_autocast(job, caplog, name):
    train(job(name, bf16=True, chunked_loss=True, max_steps=1))
    assert "chunked_loss." in caplog.text


@pytest.mark.slow
def test_dropout_keeps_packing_although_each_shape_leaves_the_same_random_state(job, caplog):
    train(job("gpt2", config={"resid_pdrop": 0.1}, skip_padding=True, max_steps=1))
    assert "same loss: shape_buckets, skip_padding" in caplog.text


def test_no_gradient_is_summed_at_a_repeated_index(job):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Repeats(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, positional=(), keywords=None):
            if function.__name__.startswith("index_add"):
                _, _, indices, values = positional
                counts = torch.bincount(indices.cpu())[indices.cpu()]
                lost.append(bool(values.cpu()[counts > 1].any()))
            return function(*positional, **keywords or {})

    lost, rows = [], [{"input_ids": [5] * length, "labels": [5] * length} for length in (4, 30, 5, 9, 3, 7)]
    with Repeats():
        train(job(max_steps=1), train_dataset=rows)
    assert lost == [False]


@pytest.mark.parametrize("side", ["left", slow("right")])
def test_queries_are_tiled_below_the_kernels_limit_on_masks(job, monkeypatch, side):
    trainer = job(shape_buckets=[32], skip_padding=False).trainer(data_collator=lambda rows: collate(rows, side))
    trainer.save_model()  # the check at start-up has small masks of its own
    trainer.evaluate()
    for module in (hpu_attention, vendor("hpex.kernels")):
        monkeypatch.setattr(module, "MASK_PLANE_BYTES", 32 * 32 * 4 // 2)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    forget_earlier_runs()
    assert losses == pytest.approx(oracle(job(), data_collator=lambda rows: collate(rows, side)).losses, abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "lora", "config", "fused"),
    [
        ("mixtral", False, {}, True),
        slow("mixtral", {"target_modules": [], "target_parameters": ["experts.down_proj"]}, {}, True),
        slow("mixtral", False, {"hidden_act": "gelu"}, True),
        slow("mixtral", False, {"hidden_act": "gelu_pytorch_tanh"}, False),
        slow("gpt_oss", False, {}, False),
    ],
)
def test_experts_are_fused_where_the_kernel_computes_the_same(job, tmp_path, caplog, kind, lora, config, fused):
    assert_like_stock(job(kind, lora, config), tmp_path)
    assert ("2 x fused experts" in caplog.text, "waits for the routing" in caplog.text) == (fused, not fused)


def test_a_mixture_in_bf16_needs_no_sync(job):
    run = job("mixtral", {"target_modules": ["q_proj"]}, bf16=True)
    assert syncs(run) == []
    assert syncs(run.but(use_fused_kernels=False)) != []


@pytest.mark.slow
def test_a_mixture_in_fp8_reads_its_routing_once_per_layer(job):
    assert len(syncs(job("mixtral", fp8=True))) == 2 * 2


@pytest.mark.slow
def test_a_chosen_implementation_of_the_experts_stays(job):
    run = job("mixtral", max_steps=1)
    assert calls(recorded(run, model=run.model(experts_implementation="eager")), "mixture_of_experts") == []


def _with_wrong_kernels(job, wrong_rank=0):
    def off(function, factor):
        return lambda *positional, **keywords: function(*positional, **keywords) * factor

    kernels, norms, experts = vendor("hpex.kernels"), vendor("hpex.normalization"), hpu_kernels.fused_experts_op()
    with pytest.MonkeyPatch.context() as patch, messages() as said:
        if rank() == wrong_rank:
            patch.setattr(kernels.FusedSDPA, "apply", off(kernels.FusedSDPA.apply, torch.nan))
            patch.setattr(getattr(kernels, ROTARY), "apply", lambda p, *_: p)
            patch.setattr(norms.FusedRMSNorm, "apply", off(norms.FusedRMSNorm.apply, 1.02))
            patch.setattr(norms.FusedClipNorm, "clip_norm", lambda *_: 1 / 0)
            patch.setattr(vendor("hpex.optimizers").FusedAdamW, "step", lambda *_: None)
            patch.setattr(torch.ops.hpu.mixture_of_experts, "fused_weights", lambda **named: experts(**named).detach())
        return train(job), said


@pytest.mark.parametrize(("name", "wrong_rank"), [("one", 0), slow("ddp", 1)])
def test_a_wrong_kernel_is_switched_off_with_one_line(job, on_layout, name, wrong_rank):
    run = job("mixtral", **FUSED_ADAMW)
    result, said = on_layout(name, _with_wrong_kernels, run, wrong_rank)[0]
    assert_same_run(result, oracle(run), 5e-5)
    assert sorted(line.split()[1] for line in said if "failed its check on this card" in line) == sorted(
        hpu_kernels.CHECKS
    )
    assert not any("Fused kernels in the first" in line for line in said)


@pytest.mark.slow
def test_the_summary_counts_only_what_ran(job, caplog):
    model = job().model()
    model.unused = modeling_llama.LlamaRMSNorm(8)
    train(job("llama", max_steps=1), model=model)
    train(job("t5", max_steps=1))  # its position biases keep attention off the kernel
    assert "step: 2 x FusedSDPA, 5 x FusedRMSNorm, 2 x fused rotary." in caplog.text
    assert "step: 12 x FusedRMSNorm." in caplog.text


def _fused_steps(job, **keywords):
    import hpusim

    with hpusim.record() as events:
        result = train(job, **keywords)
    return result, len(calls(events, "FusedAdamW.step")) - 3  # those of the check at start-up


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fsdp1", "zero1", "zero2", "zero3"])
def test_fused_adamw_steps_shards_as_stock_steps_whole_weights(job, on_layout, tmp_path, name):
    from ..support.layouts import zero

    run = job(**FUSED_ADAMW)
    expected, saving = oracle(run, save=tmp_path / "stock"), run.saving(tmp_path)
    if name == "zero3":  # it steps a group in parts
        saving = saving.but(**zero(3))
        saving.args["deepspeed"]["zero_optimization"]["sub_group_size"] = 2000
    for resume in (None, str(tmp_path / "checkpoint-2")):
        result, steps = on_layout(name, _fused_steps, saving, resume=resume, save=tmp_path / "ours")[0]
        assert steps >= 2 and result.losses == pytest.approx(expected.losses, abs=5e-5)
        assert_same_files(tmp_path / "ours", tmp_path / "stock", tolerance=3e-4)


def test_fused_adamw_counts_steps_for_each_parameter():
    from optimum_gaudi.devices.hpu_adamw import portable_adamw

    fused, ends, hooked = vendor("hpex.optimizers").FusedAdamW, [], []
    fused([nn.Parameter(torch.ones(1))])  # from now on torch runs hooks in this class's step too
    for kind in (portable_adamw(fused), torch.optim.AdamW):
        weights = [nn.Parameter(torch.ones(2, device="hpu")) for _ in range(2)]
        optimizer = kind([{"params": weights}, {"params": []}], lr=0.1, eps=1e-12, weight_decay=0.1)
        optimizer.register_step_post_hook(lambda stepped, *_: hooked.append(len(stepped.param_groups)))
        for step in range(4):
            optimizer.zero_grad()
            sum(weights[: 1 + step % 2]).square().sum().backward()
            optimizer.step()
        ends.append([weights, [int(optimizer.state[weight]["step"]) for weight in weights]])
    torch.testing.assert_close(*ends)
    assert hooked == [2] * 8


def _bucket_megabytes(job):
    trainer = job.trainer()
    trainer.train()
    return trainer.model_wrapped.bucket_bytes_cap >> 20


@pytest.mark.slow
def test_ddp_takes_large_buckets_unless_told_otherwise(job, on_layout):
    assert [on_layout("ddp", _bucket_megabytes, job(ddp_bucket_cap_mb=size))[0] for size in (None, 7)] == [230, 7]
