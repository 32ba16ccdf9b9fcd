import copy

import pytest
import torch
import transformers as hf
from torch import nn

from optimum_gaudi.fp8.selection import select_layers

from ..support.models import DECODER
from ..support.runs import oracle, result_of, train


def roles(selection):
    return {name.removesuffix(".base_layer").rpartition(".")[2] for name in selection.layers}


ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
MLP = {"gate_proj", "up_proj", "down_proj"}


@pytest.mark.parametrize(
    ("kind", "lora", "expected", "count"),
    [
        ("llama", False, ATTENTION | MLP, 14),
        ("llama", True, ATTENTION | MLP, 14),
        ("scorer", False, ATTENTION | MLP, 14),
        ("gpt2", True, {"c_attn", "c_proj", "c_fc"}, 8),
        ("bert", False, {"query", "key", "value", "dense"}, 12),
        ("mixtral", False, ATTENTION, 8),
        ("module", False, {"0", "2"}, 2),
    ],
)
def test_what_is_converted(job, kind, lora, expected, count):
    selection = select_layers(job(kind, lora).model())
    assert (roles(selection), len(selection.layers)) == (expected, count)


def test_fused_experts_count_as_left_out(job):
    attention, experts, router, head = 2 * (32 * 32 + 32 * 16), 3 * 3 * 32 * 48, 3 * 32, 101 * 32
    share = 2 * attention / (2 * (attention + experts + router) + head)
    assert select_layers(job("mixtral").model()).share == pytest.approx(share)


def test_linear_routers_and_gates_are_left_out():
    sizes = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    model = hf.Qwen2MoeForCausalLM(hf.Qwen2MoeConfig(**DECODER, **sizes, shared_expert_intermediate_size=8))
    model.model.layers[0].mlp.gate = nn.Linear(32, 3)
    assert roles(select_layers(model)) == ATTENTION | MLP


def test_a_subclass_is_converted_only_if_it_is_a_plain_product():
    class Plain(nn.Linear):
        def forward(self, inputs):
            return inputs @ self.weight.T + self.bias

    class Clipped(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs).clamp(-5, 5)

    assert list(select_layers(nn.Sequential(Plain(4, 4), Clipped(4, 4), nn.Linear(4, 2))).layers) == ["0"]


def test_exclusions(job):
    model = job(lora=True).model()
    assert roles(select_layers(model, ("mlp", "[qk]_proj"))) == {"v_proj", "o_proj"}
    with pytest.raises(ValueError, match="'qproj' matches no linear layer"):
        select_layers(model, ("qproj",))
    with pytest.raises(ValueError, match="nothing to convert"):
        select_layers(model, ("layers",))


@pytest.mark.parametrize(("kind", "lora"), [("llama", False), ("llama", True), ("gpt2", False), ("module", False)])
def test_training_keeps_the_model_and_stays_near_full_precision(job, kind, lora):
    expected = oracle(job(kind, lora))
    trainer = job(kind, lora, fp8=True).trainer()

    def anatomy():
        weights = trainer.model.named_parameters(remove_duplicate=False)
        return [(name, id(w), w.requires_grad) for name, w in weights], list(trainer.model.state_dict())

    before = anatomy()
    trainer.train()
    losses = result_of(trainer, 1).losses
    assert anatomy() == before
    assert all(layer.measured for layer in trainer._prepared.fp8.layers.values())
    assert losses[0] == pytest.approx(expected.losses[0], abs=1e-5)  # the measuring step
    assert losses[1] != pytest.approx(expected.losses[1], abs=1e-6)
    assert losses == pytest.approx(expected.losses, rel=0.03, abs=0.005)


def test_evaluation_is_not_in_fp8_and_leaves_the_scales(job, tmp_path):
    trainer = job(fp8=True).trainer()
    trainer.train()
    trainer.save_model(tmp_path)
    scales = copy.deepcopy(trainer._prepared.fp8.state())
    loss = trainer.evaluate()["eval_loss"]
    assert repr(trainer._prepared.fp8.state()) == repr(scales)
    plain = job().trainer(model=hf.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert loss == pytest.approx(plain.evaluate()["eval_loss"], abs=1e-6)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_neither_gradients_nor_scales(job, reentrant):
    run = job(fp8=True, gradient_accumulation_steps=2)
    plain = run.trainer()
    plain.train()
    settings = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": reentrant}}
    checkpointed = run.but(**settings).trainer()
    checkpointed.train()
    assert result_of(checkpointed, 1) == result_of(plain, 1)
    torch.testing.assert_close(checkpointed.model.state_dict(), plain.model.state_dict(), atol=0, rtol=0)
    assert repr(checkpointed._prepared.fp8.state()) == repr(plain._prepared.fp8.state())


def test_a_batch_with_no_labels_measures_nothing(job):
    trainer = job(fp8=True, max_steps=1, gradient_accumulation_steps=2, train_sampling_strategy="sequential").trainer()
    for row in trainer.train_dataset[:6]:
        row["labels"] = [-100] * len(row["labels"])
    measured = []
    trainer.model.model.register_forward_hook(lambda *_: measured.append(bool(trainer._prepared.fp8.state())))
    trainer.train()
    assert measured[-2:] == [False, False]
    assert len(trainer._prepared.fp8.state()) == 14


def test_bf16_autocast(job):
    assert train(job(fp8=True, bf16=True)).losses == pytest.approx(oracle(job()).losses, rel=0.03)


def test_an_adapter_trained_in_fp8_loads_and_merges_in_stock_peft(job, tmp_path):
    from peft import PeftModel

    trainer = job(lora=True, fp8=True).trainer()
    trainer.train()
    trainer.save_model(tmp_path)
    base, tokens = hf.AutoModelForCausalLM.from_pretrained(job().folder), torch.tensor([[5, 6, 7]])
    untrained = base(tokens).logits
    stock = PeftModel.from_pretrained(base, tmp_path).merge_and_unload()(tokens).logits
    torch.testing.assert_close(trainer.model.cpu().merge_and_unload()(tokens).logits, stock)
    assert not torch.allclose(stock, untrained, atol=1e-3)
