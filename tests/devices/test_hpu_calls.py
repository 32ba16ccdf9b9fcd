"""What reaches the vendor's software, seen from inside the simulated HPU."""

import gc
import io
import sys

import pytest
import torch
from torch import nn

from optimum_gaudi import GaudiTrainer
from optimum_gaudi.devices.hpu_norms import fuse_rms_norms
from optimum_gaudi.fp8 import transformer_engine

from ..support.models import collate
from ..support.observe import FirstArguments, token_shapes
from ..support.runs import assert_same_run, oracle, result_of, train
from .events import Steps, calls, recorded, syncs

pytestmark = pytest.mark.simulator
# The collator's shapes, and no probes.
AS_GIVEN = {"skip_padding": False, "chunked_loss": False, "shape_buckets": False}


@pytest.fixture
def lazy():
    import hpusim

    with hpusim.lazy_mode():
        yield


@pytest.mark.parametrize(
    ("kind", "lora", "args"),
    [
        ("llama", False, {"optim": "adamw_torch_fused", "gradient_accumulation_steps": 2}),
        ("llama", True, {"fp8": True, "activation_checkpointing": True}),
        ("llama", False, {"use_fused_kernels": False, "max_grad_norm": 0}),
        ("bert", False, {}),
        ("t5", False, {}),
    ],
)
def test_no_sync_in_a_step_that_does_not_log(job, kind, lora, args):
    assert syncs(job(kind, lora, **args)) == []


@pytest.mark.parametrize("name", ["ddp", "fsdp2"])
def test_no_sync_on_two_ranks(job, on_layout, name):
    assert on_layout(name, syncs, job()) == [[], []]


def test_a_logging_step_does_sync(job):
    assert any(event.kind == "sync" for event in recorded(job(), first=4))


def test_mark_step_order(job, lazy, monkeypatch):
    from habana_frameworks.torch import core

    trainer = job(
        max_steps=1, gradient_accumulation_steps=2, pipelining_fwd_bwd=True, use_lazy_mode=True, **AS_GIVEN
    ).trainer()
    trainer.train()
    order = []
    monkeypatch.setattr(core, "mark_step", lambda: order.append("|"))
    norm = trainer.model.model.norm
    norm.register_forward_hook(lambda *_: order.append("forward"))
    norm.weight.register_hook(lambda _: order.append("backward"))
    trainer.optimizer.optimizer.register_step_post_hook(lambda *_: order.append("optimizer"))
    trainer.train()
    assert " ".join(order) == "forward | backward | forward | backward | optimizer |"
    order.clear()
    trainer.evaluate()
    assert " ".join(order) == "forward | | forward | |"


def test_eager_mode_marks_no_steps(job, caplog):
    assert calls(recorded(job(pipelining_fwd_bwd=True)), "mark_step") == []
    assert "no effect in eager mode" in caplog.text


def same_width(rows):
    return {
        key: nn.functional.pad(value, (0, 24 - value.shape[1]), value=-100 * (key == "labels"))
        for key, value in collate(rows).items()
    }


def test_cpu_fallbacks_are_logged(job):
    import hpusim

    trainer = job().trainer()
    before = trainer.evaluate()["cpu_fallbacks"]
    hpusim.add_cpu_fallback("aten::nonzero")
    assert trainer.evaluate()["cpu_fallbacks"] == before + 1


def test_fused_kernels_are_used_where_they_are_right(job, on_layout):
    fused = {"FusedSDPA", "FusedRMSNorm", "FusedAdamW.step", "FusedClipNorm.clip_norm"}
    run = job(optim="adamw_torch_fused", max_steps=1)

    def used(events):
        return fused & {event.op for event in events}

    assert used(recorded(run)) == fused
    assert used(recorded(run.but(use_fused_kernels=False))) == set()
    assert used(recorded(run.but(attn_implementation="eager"))) == fused - {"FusedSDPA"}
    assert used(recorded(run, model=run.model(dtype=torch.bfloat16))) == {"FusedSDPA", "FusedRMSNorm"}
    assert used(on_layout("fsdp2", recorded, run)[0]) == {"FusedSDPA", "FusedRMSNorm"}


CAUSAL_AND_FAST = {"flash_attention_causal_mask": True, "flash_attention_fast_softmax": True}
NO_RECOMPUTE = {"flash_attention_recompute": False}


@pytest.mark.parametrize(
    ("side", "args", "expected"),
    [
        ("right", AS_GIVEN | NO_RECOMPUTE, (False, True, "None", False)),
        ("right", AS_GIVEN | CAUSAL_AND_FAST, (True, False, "fast", True)),
        ("left", AS_GIVEN | CAUSAL_AND_FAST, (False, True, "None", True)),
        # Short examples share rows, and only a mask keeps them apart.
        ("right", CAUSAL_AND_FAST, (False, True, "None", True)),
        ("right", CAUSAL_AND_FAST | NO_RECOMPUTE, (False, True, "fast", False)),
    ],
)
def test_attention_options_reach_the_kernel(job, side, args, expected):
    events = recorded(job(max_steps=1, **args), data_collator=lambda rows: collate(rows, side))
    options = ("is_causal", "has_mask", "softmax_mode", "recompute_mode")
    assert {tuple(call[option] for option in options) for call in calls(events, "FusedSDPA")} == {expected}


def long_rows(*lengths):
    return [{"input_ids": [5 + length % 90] * length, "labels": [5] * length} for length in lengths]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("lengths", [(300,), (256, 256), (300, 280, 290)])
def test_a_row_with_one_example_reaches_the_kernel_in_causal_mode(job, lengths, side):
    def padded(rows):
        batch = collate(rows, side)
        return batch | {"labels": batch["labels"].masked_fill(batch["attention_mask"].cumsum(1) < 2, -100)}

    events = recorded(job(max_steps=1), train_dataset=long_rows(*lengths), data_collator=padded)
    assert {(call["is_causal"], call["has_mask"]) for call in calls(events, "FusedSDPA")} == {(True, False)}


@pytest.mark.parametrize("args", [{}, AS_GIVEN])
def test_a_mask_is_converted_once_for_all_layers(job, args):
    masks = []

    def note(query, key, value, mask, *_):
        masks.append(mask)

    with FirstArguments(nn.functional.scaled_dot_product_attention, note):
        train(job(max_steps=1, bf16=True, **args))
    first, second = masks[-2:]  # those before are of the kernel's check at start-up
    assert first is second and first.dtype == torch.bfloat16


def test_long_rows_need_little_more_memory_than_without_shortcuts(job):
    def peak(data, **args):
        trainer = job(max_steps=1, per_device_train_batch_size=3, **args).trainer(train_dataset=data)
        gc.collect()
        before = torch.hpu.memory_allocated()
        torch.hpu.reset_peak_memory_stats()
        trainer.train()
        return torch.hpu.max_memory_allocated() - before

    for data in (long_rows(1050), long_rows(1030, 1060, 1040)):
        assert peak(data) < 1.3 * peak(data, **AS_GIVEN)


def test_an_own_loss_adds_no_sync_after_its_first_batch(job):
    class OwnLoss(GaudiTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    run, steps = job(logging_strategy="no", max_steps=5, shape_buckets=[32]), Steps(2)
    trainer = run.trainer(trainer_class=OwnLoss, callbacks=[steps])
    with steps.stack, token_shapes(trainer.model) as shapes:
        trainer.train()
    assert len([event for event in steps.events if event.kind == "sync"]) == 1  # the watch is read at the end
    assert all(rows < 6 for rows, _ in shapes[1:])


def test_only_true_rms_norms_are_fused():
    from transformers.models.bamba.modeling_bamba import BambaRMSNormGated
    from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm
    from transformers.models.t5.modeling_t5 import T5LayerNorm

    right = [LlamaRMSNorm(8), T5LayerNorm(8), nn.RMSNorm(8, eps=1e-5)]
    wrong = [GemmaRMSNorm(8), BambaRMSNormGated(8, 8), nn.LayerNorm(8, bias=False), nn.PReLU(8), nn.RMSNorm(8)]
    assert [len(fuse_rms_norms(module, object())) for module in right + wrong] == [1] * 3 + [0] * 5


def test_missing_kernels_fall_back_with_one_line_each(job, monkeypatch, caplog):
    for module in ("hpex.kernels", "hpex.normalization", "hpex.optimizers", "hpu.metrics"):
        monkeypatch.setitem(sys.modules, f"habana_frameworks.torch.{module}", None)
    assert_same_run(train(job(optim="adamw_torch_fused", flash_attention_causal_mask=True)), oracle(job()))
    for missing in ("FusedSDPA", "FusedRMSNorm", "FusedAdamW", "FusedClipNorm", "metrics"):
        assert caplog.text.count(f"has no {missing}") == 1
    assert "no effect: flash_attention_causal_mask" in caplog.text


def test_hpu_graphs(job, lazy):
    import hpusim

    run = job(eval_strategy="steps", eval_steps=2)
    trainer = run.but(use_hpu_graphs_for_inference=True).trainer(data_collator=same_width)
    with hpusim.record() as events:
        trainer.train()
    assert (len(calls(events, "hpu_graph.capture")), len(calls(events, "hpu_graph.replay"))) == (1, 3)
    assert_same_run(result_of(trainer, 1), oracle(run))
    trainer = job(use_hpu_graphs_for_training=True, shape_buckets=[32]).trainer()
    with hpusim.record() as events, token_shapes(trainer.model) as shapes:
        trainer.train()
    captured = len(calls(events, "hpu_graph.capture"))  # of steps only, not of the probes
    assert (captured, len(calls(events, "hpu_graph.replay"))) == (len(set(shapes)), 4 - captured)
    assert captured < 4
    assert_same_run(result_of(trainer, 1), oracle(run))


def test_hpu_graphs_say_when_they_cannot_be_used(job, lazy, caplog):
    class Variadic(nn.Linear):
        def forward(self, *inputs): ...

    trainer = job("t5", use_hpu_graphs_for_inference=True, predict_with_generate=True).trainer()
    assert trainer.evaluate()["eval_loss"] == trainer.evaluate()["eval_loss"]
    assert caplog.text.count("each generated token") == 1
    job(max_hpu_graphs=3).arguments()
    assert "while HPU graphs are off" in caplog.text
    with pytest.raises(ValueError, match=r"takes \*args"):
        job(use_hpu_graphs_for_training=True).trainer(model=Variadic(2, 2)).train()
    with pytest.raises(ValueError, match="does not go with fp8"):
        job(use_hpu_graphs_for_training=True, fp8=True).arguments()


@pytest.mark.parametrize("option", ["use_lazy_mode", "use_hpu_graphs_for_inference"])
def test_lazy_options_in_an_eager_process(job, option):
    with pytest.raises(ValueError, match=rf"{option}.*in eager mode.*PT_HPU_LAZY_MODE=1"):
        job(**{option: True}).arguments()


@pytest.mark.parametrize("args", [{"use_lazy_mode": False}, {"torch_compile": True}, {"fsdp": True}])
def test_eager_options_in_a_lazy_process(job, lazy, args):
    with pytest.raises(ValueError, match=r"in lazy mode.*PT_HPU_LAZY_MODE=0"):
        job(**args).arguments()


def test_backward_and_recompute_run_in_fp8(job):
    events = recorded(job(fp8=True, minimize_memory=True, activation_checkpointing=True, max_steps=2), first=2)
    assert len(calls(events, "te.Linear")) == 2 * len(calls(events, "te.Linear.backward")) == 2 * 14
    assert all(call["minimize_memory"] for call in calls(events, "te.Linear"))


def test_fp8_attention(job, tmp_path, monkeypatch):
    run = job(fp8=True, flash_attention_fp8=True).saving(tmp_path)
    with pytest.raises(ValueError, match="needs a Gaudi3"):
        train(run)
    monkeypatch.setenv("HPUSIM_DEVICE_NAME", "GAUDI3")
    events = recorded(run, first=4)
    assert (len(calls(events, "te.FusedAttention")), len(calls(events, "FusedSDPA"))) == (2, 0)
    losses = train(run).losses
    assert losses == pytest.approx(oracle(job()).losses, rel=0.03)
    assert train(run, resume=str(tmp_path / "checkpoint-2")).losses == losses


def test_the_older_import_path_and_no_engine_at_all(job, monkeypatch):
    import habana_frameworks.torch.hpex.experimental.transformer_engine  # noqa: F401

    monkeypatch.setitem(sys.modules, "intel_transformer_engine", None)
    assert calls(recorded(job(fp8=True, max_steps=2)), "te.Linear")
    monkeypatch.setitem(sys.modules, "habana_frameworks.torch.hpex.experimental.transformer_engine", None)
    with pytest.raises(ImportError, match=r"needs Intel's Transformer Engine.*fp8=False"):
        train(job(fp8=True))


@pytest.mark.parametrize("form", ["stream", "none"])
def test_other_forms_of_extra_state_are_stored_without_a_pickle(tmp_path, form):
    from optimum_gaudi.checkpoints.trees import load_tree, save_tree

    class Layer:
        def get_extra_state(self):
            torch.save({"scale": torch.tensor([4.0])}, stream := io.BytesIO())
            return stream if form == "stream" else None

        def set_extra_state(self, state):
            self.restored = state and torch.load(state)["scale"].item()

    save_tree(transformer_engine.read_state(layer := Layer()), tmp_path / "state")
    transformer_engine.write_state(layer, load_tree(tmp_path / "state"))
    assert layer.restored == (4.0 if form == "stream" else None)
