"""The experts of a mixture in FP8."""

import copy

import pytest
import torch
import transformers as hf

from optimum_gaudi.checkpoints.trees import load_tree, save_tree
from optimum_gaudi.experts import find_experts
from optimum_gaudi.fp8.emulation import Emulation
from optimum_gaudi.fp8.layers import Fp8Layers
from optimum_gaudi.fp8.recipe import Recipe
from optimum_gaudi.fp8.selection import select_layers

from ..checkpoints.support import assert_same_weights, trained
from ..support.marks import sim, slow
from ..support.observe import FirstArguments, fp8_state
from ..support.runs import assert_same_files, assert_same_run, oracle, train

ON_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
BESIDE_EXPERTS = {"target_modules": ["q_proj", "v_proj"]}


@pytest.mark.host
def test_nine_tenths_of_a_real_mixture_are_converted():
    sizes = {"num_hidden_layers": 48, "num_experts": 128, "moe_intermediate_size": 768, "head_dim": 128}  # Qwen3-30B
    with torch.device("meta"):
        model = hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**sizes))
    assert select_layers(model).share > 0.98
    assert select_layers(model, ("experts",)).share < 0.08


@pytest.mark.host
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("routing", ["random", "all to one", "twice the same"])
def test_no_token_is_dropped_and_rows_come_in_powers_of_two(job, kind, routing):
    torch.manual_seed(0)
    model = job(kind).model()
    fp8 = Fp8Layers(model, Emulation(Recipe(), torch.device("cpu")), keeps_casts=False)
    experts = next(iter(find_experts(model).values()))
    for weight in experts.parameters():
        torch.nn.init.normal_(weight, std=0.1)  # biases start at zero
    chosen = torch.rand(100, 3).argsort()[:, :2]
    chosen = {"random": chosen, "all to one": chosen[:, :1] * 0, "twice the same": chosen[:, [0, 0]]}[routing]
    hidden, weights = torch.randn(100, 32, requires_grad=True), torch.rand(chosen.shape, requires_grad=True)

    def results():
        output = experts(hidden, chosen, weights)
        return output, *torch.autograd.grad(output.sin().sum(), [hidden, weights, *experts.parameters()])

    expected = results()
    with fp8.micro_batch(None), FirstArguments(torch.nn.functional.linear) as shapes:
        torch.testing.assert_close(results(), expected, atol=1e-4, rtol=1e-4)  # it measures, in full precision
    assert shapes and {rows for rows, _ in shapes} <= {32, 64, 100}
    with fp8.micro_batch(None):
        errors = [(ours - exact).norm() / exact.norm() for ours, exact in zip(results(), expected, strict=True)]
    assert errors[0] > 0.01 and max(errors) < 0.2


@pytest.mark.parametrize(
    ("kind", "lora"),
    [sim("mixtral", False), slow("mixtral", BESIDE_EXPERTS), ("mixtral", ON_EXPERTS), slow("gpt_oss", False)],
)
def test_training_stays_near_stock_and_resumes_exactly(job, tmp_path, caplog, kind, lora):
    run = job(kind, lora, gradient_accumulation_steps=2)
    expected = oracle(run, save=tmp_path / "stock")
    run = run.saving(tmp_path, fp8=True, fp8_config={"interval": 3})
    result = train(run, save=tmp_path / "ours")
    assert result.losses == pytest.approx(expected.losses, rel=0.01) and result.losses != expected.losses
    assert result.norms == pytest.approx(expected.norms, rel=0.1)
    assert_same_files(tmp_path / "ours", tmp_path / "stock", run.weights_file, tolerance=0.01)
    assert len([name for name in fp8_state(tmp_path / "checkpoint-4") if "experts" in name]) == 2 * 2 * 3
    assert "2 sets of experts converted" in caplog.text and "waits for its routing" in caplog.text
    assert train(run, resume=str(tmp_path / "checkpoint-2"), save=tmp_path / "resumed").losses == result.losses
    assert_same_files(tmp_path / "resumed", tmp_path / "ours", run.weights_file, tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, BESIDE_EXPERTS])
@pytest.mark.parametrize("name", ["fsdp1", "fsdp2", "zero3"])
def test_sharded_experts_get_the_update_of_whole_ones(job, on_layout, tmp_path, name, lora):
    run = job("mixtral", lora, fp8=True, activation_checkpointing=True, max_steps=3)
    whole = on_layout("ddp", train, run, save=tmp_path / "whole")[0]
    sharded = on_layout(name, train, run, save=tmp_path / "sharded")[0]
    assert sharded.losses == pytest.approx(whole.losses, abs=2e-3) and sharded.local_share < 0.7
    assert whole.losses[1] != pytest.approx(oracle(job("mixtral", lora, max_steps=3)).losses[1], abs=1e-6)
    assert_same_files(tmp_path / "sharded", tmp_path / "whole", run.weights_file, tolerance=2e-3)


@pytest.mark.parametrize("implementation", ["eager", slow("batched_mm")])
def test_outside_a_step_the_model_is_as_it_was(job, tmp_path, implementation):
    trainer = job("mixtral", fp8=True).trainer(model=job("mixtral").model(experts_implementation=implementation))
    trainer.train()
    trainer.save_model(tmp_path)
    stock, tokens = hf.AutoModelForCausalLM.from_pretrained(tmp_path), torch.tensor([[5, 6, 7]])
    torch.save(trainer.model.cpu(), tmp_path / "whole.pt")
    for model in (copy.deepcopy(trainer.model), torch.load(tmp_path / "whole.pt", weights_only=False)):
        torch.testing.assert_close(model(tokens).logits, stock(tokens).logits)
    assert "gaudi" not in (tmp_path / "config.json").read_text()


@pytest.mark.slow
def test_a_checkpoint_from_before_fp8_experts_goes_on_without_them(job, tmp_path, caplog):
    without = job("mixtral", fp8=True, fp8_config={"exclude_modules": "experts"}).saving(tmp_path)
    unbroken, checkpoint = trained(without), tmp_path / "checkpoint-2"
    older = load_tree(checkpoint / "fp8_state_0.safetensors")
    del older["experts"]
    save_tree(older, checkpoint / "fp8_state_0.safetensors")
    (checkpoint / "gaudi_checkpoint.json").unlink()
    assert_same_weights(trained(without.but(fp8_config=None), str(checkpoint)), unbroken)
    assert "The experts stay out of FP8" in caplog.text


@pytest.mark.slow
@pytest.mark.simulator
def test_the_engine_and_the_emulation_agree_on_experts(job, on_layout):
    run = job("mixtral", fp8=True, fp8_config={"interval": 3}, use_fused_kernels=False, shape_buckets=True, max_steps=6)
    assert_same_run(train(run), on_layout("one", train, run.but(use_cpu=True))[0], 1e-3)
