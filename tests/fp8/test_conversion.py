import pytest
import torch
import transformers as hf
from torch import nn

from optimum_gaudi.fp8.selection import select_layers

from ..support.marks import sim
from ..support.models import DECODER, examples
from ..support.observe import fp8_state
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


def test_fused_experts_count_towards_the_share(job):
    attention, experts, router, head = 2 * (32 * 32 + 32 * 16), 3 * 3 * 32 * 48, 3 * 32, 101 * 32
    share = 2 * (attention + experts) / (2 * (attention + experts + router) + head)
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


@pytest.mark.parametrize(
    ("kind", "lora", "layers"), [("llama", False, 14), ("llama", True, 14), ("gpt2", False, 8), ("module", False, 2)]
)
def test_training_keeps_the_model_and_stays_near_full_precision(job, tmp_path, kind, lora, layers):
    expected = oracle(job(kind, lora))
    trainer = job(kind, lora, fp8=True).saving(tmp_path, save_steps=4).trainer()

    def anatomy():
        weights = trainer.model.named_parameters(remove_duplicate=False)
        return [(name, id(w), w.requires_grad) for name, w in weights], list(trainer.model.state_dict())

    before = anatomy()
    trainer.train()
    losses = result_of(trainer, 1).losses
    assert anatomy() == before
    assert len(fp8_state(tmp_path / "checkpoint-4")) == layers
    assert losses[0] == pytest.approx(expected.losses[0], abs=1e-5)  # the measuring step
    assert losses[1] != pytest.approx(expected.losses[1], abs=1e-6)
    assert losses == pytest.approx(expected.losses, rel=0.03, abs=0.005)


@pytest.mark.sim
def test_evaluation_is_not_in_fp8_and_leaves_the_scales(job, tmp_path):
    run, checkpoint = job(fp8=True), tmp_path / "evaluated/checkpoint-4"
    train(run.saving(tmp_path / "plain"))
    trainer = run.saving(checkpoint.parent, eval_strategy="steps", eval_steps=2).trainer()
    trainer.train()
    loss = trainer.evaluate()["eval_loss"]
    assert fp8_state(checkpoint) == fp8_state(tmp_path / "plain/checkpoint-4") != {}
    plain = job().trainer(model=hf.AutoModelForCausalLM.from_pretrained(checkpoint))
    assert loss == pytest.approx(plain.evaluate()["eval_loss"], abs=1e-6)


@pytest.mark.parametrize("reentrant", [sim(False), True])
def test_checkpointing_changes_neither_gradients_nor_scales(job, tmp_path, reentrant):
    run = job(fp8=True, gradient_accumulation_steps=2)
    plain = run.saving(tmp_path / "plain").trainer()
    plain.train()
    settings = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": reentrant}}
    checkpointed = run.saving(tmp_path / "checkpointed", **settings).trainer()
    checkpointed.train()
    assert result_of(checkpointed, 1) == result_of(plain, 1)
    torch.testing.assert_close(checkpointed.model.state_dict(), plain.model.state_dict(), atol=0, rtol=0)
    assert fp8_state(tmp_path / "checkpointed/checkpoint-4") == fp8_state(tmp_path / "plain/checkpoint-4") != {}


def test_a_batch_with_no_labels_measures_nothing(job, tmp_path):
    """So the second micro-batch is the one that measures, and the whole first step is in full precision."""
    rows = examples("causal")
    for row in rows[:6]:
        row["labels"] = [-100] * len(row["labels"])
    run = job(max_steps=1, gradient_accumulation_steps=2, train_sampling_strategy="sequential")
    expected = oracle(run, train_dataset=rows)
    ours = train(run.saving(tmp_path, fp8=True), train_dataset=rows)
    assert ours.losses == pytest.approx(expected.losses, abs=1e-5)
    assert ours.norms == pytest.approx(expected.norms, rel=1e-5)
    assert len(fp8_state(tmp_path / "checkpoint-1")) == 14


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
