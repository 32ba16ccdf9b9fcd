"""fp8_frozen_weights=True. The oracle is stock Trainer in one process, on a base that this file rounds."""

import copy
import math
import os
import pickle
import re
from dataclasses import replace

import peft
import pytest
import torch
import transformers as hf
from peft import PeftModel
from safetensors.torch import load_file

from optimum_gaudi.devices import hpu_kernels

from ..devices.events import calls, recorded
from ..devices.test_compiling import ONE_SHAPE, new_graphs
from ..layouts import script as whole_script
from ..post_training import runs as trl_runs
from ..support.internals import prepare_model
from ..support.layouts import layout
from ..support.marks import sim, slow
from ..support.memory import anonymous_peak, needs_linux
from ..support.models import collate, examples
from ..support.observe import messages
from ..support.ranks import on_ranks
from ..support.runs import assert_same_files, assert_same_run, forget_earlier_runs, oracle, train
from ..trainer.compare import assert_same, one_process, outcome

FROZEN = {"fp8_frozen_weights": True}
CHECKPOINTED = {"activation_checkpointing": True, "gradient_accumulation_steps": 2}
ON_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
ON_ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
IN_BLOCKS = r"\.(layers|h|block|layer)\.\d+\.(?!.*(\.gate\.|router|relative_attention_bias|_bias$))"


def _rounded(matrix, limit):
    scale = 2.0 ** math.ceil(math.log2(matrix.abs().max().item() / limit))
    return (matrix / scale).to(torch.float8_e4m3fn).float() * scale


def on_rounded_base(job, folder, pattern=IN_BLOCKS, limit=240):
    """The same job without the option, on a copy of the model in which the matrices with such names are rounded."""
    model = replace(job, lora=False).model(stock=True)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and re.search(pattern, name):
            for matrix in weight.data.view(-1, *weight.shape[-2:]):
                matrix.copy_(_rounded(matrix, limit))
    model.save_pretrained(folder / "rounded")
    args = {name: value for name, value in job.args.items() if "fp8" not in name}
    return replace(job, folder=str(folder / "rounded"), args=args)


@pytest.mark.parametrize(
    ("name", "kind", "lora", "args"),
    [
        sim("fsdp2", "llama", True, CHECKPOINTED),
        slow("fsdp2", "llama", True, {"context_parallel_size": 2}),
        slow("fsdp2", "llama", True, {"async_save": True}),
        *(
            slow(name, kind, lora, args)
            for name in ("one", "ddp", "fsdp1", "fsdp2")
            for kind, lora, args in [
                ("untied", True, {}),
                ("gpt2", True, CHECKPOINTED),
                ("mixtral", ON_ATTENTION, {}),
                ("mixtral", ON_EXPERTS, CHECKPOINTED),
                ("gpt_oss", ON_ATTENTION, CHECKPOINTED),
                ("t5", {"task_type": "SEQ_2_SEQ_LM"}, {}),
            ]
        ),
    ],
    ids=str,
)
def test_a_whole_script_equals_stocks_and_resumes_exactly(job, on_layout, tmp_path, name, kind, lora, args):
    run, sizes = job(kind, lora, **FROZEN | args), whole_script.SHORT_BATCHES
    plain = replace(run, args=CHECKPOINTED if "activation_checkpointing" in args else {})
    stock = whole_script.run_script(on_rounded_base(plain, tmp_path), tmp_path / "stock", sizes, stock=True)
    forget_earlier_runs()
    ours = on_layout(name, whole_script.run_script, run, tmp_path / "ours", sizes)
    assert not [*whole_script.differences(ours, stock)]
    resumed = on_layout(name, whole_script.run_script, run, tmp_path / "again", sizes, resume=ours[0])
    assert not [*whole_script.differences_after_resuming(resumed[0], ours[0])]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.parametrize(
    ("kind", "lora"), [("llama", True), ("gpt2", True), ("mixtral", ON_ATTENTION), ("gpt_oss", ON_EXPERTS)], ids=str
)
def test_products_in_fp8_stay_near_and_resume_exactly(job, on_layout, tmp_path, name, kind, lora):
    run, sizes = job(kind, lora, fp8=True, **FROZEN | CHECKPOINTED), whole_script.SHORT_BATCHES
    expected, found = oracle(on_rounded_base(run, tmp_path)), on_layout(name, train, run)[0]
    assert found.losses != pytest.approx(expected.losses, abs=1e-5)
    torch.testing.assert_close(found.losses, expected.losses, rtol=0.02, atol=0)
    torch.testing.assert_close(found.norms, expected.norms, rtol=0.2, atol=0)
    ours = on_layout(name, whole_script.run_script, run, tmp_path / "ours", sizes)
    resumed = on_layout(name, whole_script.run_script, run, tmp_path / "again", sizes, resume=ours[0])
    assert not [*whole_script.differences_after_resuming(resumed[0], ours[0])]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bf16_computes_what_it_does_on_the_rounded_base(job, on_layout, tmp_path, name, dtype):
    run = replace(job("llama", True, bf16=True, **FROZEN), loading={"dtype": dtype})
    expected = on_layout(name, train, on_rounded_base(run, tmp_path))[0]
    assert_same_run(on_layout(name, train, run)[0], expected, 2e-3)


def _with_dora(job, stock=False, rounded=None):
    """DoRA measures its magnitudes on the original weights, which only then are rounded."""
    args, model = job.arguments(stock), job.model(stock)
    if stock:
        weights = load_file(f"{rounded}/model.safetensors")
        for name, layer in model.get_base_model().named_modules():
            if hasattr(layer, "base_layer"):
                layer.base_layer.weight.data = weights[f"{name}.weight"]
    return outcome(job.trainer(stock, args=args, model=model))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddp", "fsdp1", "fsdp2"])
def test_an_adapter_may_read_its_bases_weight(job, on_layout, tmp_path, name):
    run = job("llama", {"use_dora": True})
    expected = one_process(_with_dora, run, rounded=on_rounded_base(run, tmp_path).folder)
    assert_same(on_layout(name, _with_dora, run.but(**FROZEN)), expected)


def _with_first_block_frozen(job, stock=False, resume=None):
    args, model = job.arguments(stock), job.model(stock)
    model.model.layers[0].requires_grad_(False)
    return outcome(job.trainer(stock, args=args, model=model), resume)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_partly_frozen_model_is_saved_with_plain_weights(job, on_layout, tmp_path, name, kind):
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
    run = job(kind, **FROZEN | (best if kind == "llama" else {}))  # stock cannot load its best Mixtral
    plain = on_rounded_base(run, tmp_path, r"layers\.0\.(?!.*\.gate\.)").saving(tmp_path / "stock")
    ours = on_layout(name, _with_first_block_frozen, run.saving(tmp_path / "ours"))
    assert_same(ours, one_process(_with_first_block_frozen, plain))
    middle = str(tmp_path / "ours" / "checkpoint-2")
    resumed = on_layout(name, _with_first_block_frozen, run.saving(tmp_path / "again"), resume=middle)
    torch.testing.assert_close(resumed[0][1], ours[0][1], rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "trainer"), [("ddp", "DPO"), ("fsdp2", "DPO"), ("fsdp2", "KTO"), ("ddp", "GRPO")])
def test_the_reference_is_the_rounded_base_without_its_adapter(job, on_layout, tmp_path, name, trainer):
    run = trl_runs.job_for(job, trainer, True, **FROZEN)
    expected = trl_runs.oracle(on_rounded_base(run, tmp_path), trainer)
    trl_runs.assert_same(on_layout(name, trl_runs.run, run, trainer), expected)


@pytest.mark.slow
def test_in_fp8_an_untrained_adapter_has_no_margin_over_its_reference(job, on_layout):
    log, _ = on_layout("fsdp2", trl_runs.run, trl_runs.job_for(job, "DPO", True, fp8=True, **FROZEN), "DPO")[0]
    assert log[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)


def _logits(model):
    batch = collate(examples("causal", 3))
    with torch.no_grad():
        logits = model.eval()(**{name: value.to(model.device) for name, value in batch.items()}).logits
    return logits.cpu()[batch["attention_mask"].bool()]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "lora"), [("llama", True), ("gpt2", True), ("mixtral", ON_EXPERTS)], ids=str)
def test_the_adapter_loads_in_stock_peft_and_merges_into_the_rounded_base(job, tmp_path, kind, lora):
    run = job(kind, lora, **FROZEN)
    trainer = run.trainer()
    trainer.train()
    trainer.save_model(tmp_path / "adapter")
    stock = PeftModel.from_pretrained(hf.AutoModelForCausalLM.from_pretrained(run.folder), tmp_path / "adapter")
    rounded = hf.AutoModelForCausalLM.from_pretrained(on_rounded_base(run, tmp_path).folder)
    rounded = PeftModel.from_pretrained(rounded, tmp_path / "adapter")
    assert 1e-4 < (_logits(stock) - _logits(rounded)).abs().mean() < 0.1
    for model in (trainer.model, copy.deepcopy(trainer.model), pickle.loads(pickle.dumps(trainer.model))):
        torch.testing.assert_close(_logits(model), _logits(rounded), atol=1e-5, rtol=0)
    merged, expected = trainer.model.merge_and_unload(), rounded.merge_and_unload()
    torch.testing.assert_close(_logits(merged), _logits(expected), atol=1e-5, rtol=0)
    merged.save_pretrained(tmp_path / "ours")
    expected.save_pretrained(tmp_path / "stock")
    torch.testing.assert_close(*(load_file(tmp_path / side / "model.safetensors") for side in ("ours", "stock")))


MERGES = {
    "safe": (peft.LoraConfig(init_lora_weights=False, **ON_ATTENTION), True),
    "DoRA": (peft.LoraConfig(init_lora_weights=False, use_dora=True, **ON_ATTENTION), False),
    "IA3": (peft.IA3Config(init_ia3_weights=False), False),
    "OFT": (peft.OFTConfig(init_weights=False, oft_block_size=8, **ON_ATTENTION), False),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", MERGES)
def test_every_way_of_merging_keeps_the_adapter(job, case):
    (config, safe), run = MERGES[case], job(**FROZEN)
    prepare_model(trainer := run.trainer(model=peft.get_peft_model(run.model(), copy.deepcopy(config))))
    adapted = _logits(trainer.model)
    torch.testing.assert_close(_logits(trainer.model.merge_and_unload(safe_merge=safe)), adapted, atol=1e-4, rtol=0)


CHANGES = {
    "assignment": lambda layer: setattr(layer.weight, "data", layer.weight * 2),
    "in place": lambda layer: layer.weight.mul_(2),
    "through data": lambda layer: layer.weight.data.copy_(layer.weight.flip(0)),
    "some rows": lambda layer: layer.weight.data[:3].zero_(),
    "an index": lambda layer: layer.weight.__setitem__(1, 0.5),
    "a transpose": lambda layer: layer.weight.T.__iadd__(1),
    "a flat view": lambda layer: layer.weight.data.reshape(-1).mul_(2),
    "one of its chunks": lambda layer: layer.weight.chunk(2)[1].zero_(),
    "as an output": lambda layer: torch.neg(layer.weight, out=layer.weight.data),
    "initialising": lambda layer: torch.nn.init.constant_(layer.weight, 0.5),
    "unfreezing": lambda layer: layer.weight.requires_grad_(),
    "unfreezing by attribute": lambda layer: setattr(layer.weight, "requires_grad", True),
    "freezing again": lambda layer: layer.weight.requires_grad_(False),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_stored_weight_holds(job, tmp_path, change):
    run = job("llama", ON_ATTENTION, **FROZEN)
    stock = on_rounded_base(run, tmp_path).model(stock=True)
    prepare_model(trainer := run.trainer())
    ours, theirs = (model.get_base_model().model.layers[0].mlp.up_proj for model in (trainer.model, stock))
    for layer in (ours, theirs):
        CHANGES[change](layer)
    assert ours.weight.requires_grad == theirs.weight.requires_grad
    assert hasattr(ours, "weight_fp8") == (change == "freezing again")
    torch.testing.assert_close(_logits(trainer.model), _logits(stock), atol=1e-5, rtol=0)


def _unfreezing(job):
    (trainer := job.trainer()).evaluate()
    trainer.model.requires_grad_(True)
    with pytest.raises(ValueError, match="Name the layers to unfreeze in fp8_config's exclude_modules"):
        trainer.train()


@pytest.mark.slow
def test_unfreezing_sharded_bytes_is_refused(job, on_layout):
    on_layout("fsdp2", _unfreezing, job("llama", True, **FROZEN))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_load_state_dict_rounds_plain_weights(job, tmp_path, kind):
    run = job(kind, **FROZEN)
    args, model = run.arguments(), run.model()
    model.model.layers.requires_grad_(False)
    original = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(-5)
    prepare_model(run.trainer(args=args, model=model))
    model.load_state_dict(original)
    model.load_state_dict(model.state_dict())
    torch.testing.assert_close(_logits(model), _logits(on_rounded_base(run, tmp_path).model(True)), atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lora", "kept"),
    [
        (ON_ATTENTION | {"modules_to_save": ["down_proj"]}, "down_proj"),
        ({"target_modules": [], "target_parameters": ["q_proj.weight"]}, "q_proj"),
    ],
    ids=str,
)
def test_layers_whose_parameters_peft_handles_are_not_stored(job, tmp_path, lora, kept):
    run = job("llama", lora, **FROZEN)
    plain = on_rounded_base(run, tmp_path, rf"layers\.(?!.*{kept})")
    expected = oracle(plain, save=tmp_path / "stock")
    assert_same_run(train(run, save=tmp_path / "ours"), expected)
    args, model = run.arguments(), PeftModel.from_pretrained(replace(run, lora=False).model(), tmp_path / "ours")
    run.trainer(args=args, model=model).save_model(tmp_path / "frozen")
    assert_same_files(tmp_path / "frozen", tmp_path / "stock", run.weights_file)


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [(True, True), (True, False), (False, True)])
def test_resuming_on_another_base_gets_a_warning(job, tmp_path, before, after):
    train(job("llama", True, fp8_frozen_weights=before).saving(tmp_path))
    with messages() as said:
        train(job("llama", True, fp8_frozen_weights=after), resume=str(tmp_path / "checkpoint-2"))
    assert any("rounded otherwise" in line for line in said) == (before != after)


def _merging(job):
    trainer = job.trainer()
    trainer.train()
    with pytest.raises(RuntimeError, match="save_model"):
        trainer.model.merge_and_unload()


@pytest.mark.slow
def test_merging_into_shards_is_refused(job, on_layout):
    on_layout("fsdp2", _merging, job("llama", True, **FROZEN))


@pytest.mark.slow
def test_a_second_trainer_goes_on_with_the_stored_weights(job, tmp_path):
    def twice(run, stock):
        (first := run.trainer(stock)).train()
        return first.model, train(run, stock, model=first.model)

    run = job("llama", True, **FROZEN)
    _, expected = twice(on_rounded_base(run, tmp_path), True)
    forget_earlier_runs()
    model, found = twice(run, False)
    assert_same_run(found, expected)
    with pytest.raises(ValueError, match="Set it to True, or load the model afresh"):
        train(job("llama", True), model=model)


@pytest.mark.slow
def test_excluded_modules_keep_their_weights(job, tmp_path):
    run = job("llama", True, fp8_config={"exclude_modules": ["mlp"], "margin": 1}, **FROZEN)
    expected = oracle(on_rounded_base(run, tmp_path, "self_attn"))
    with messages() as said:
        assert_same_run(train(run), expected)
    assert any("have no effect" in line and "margin" in line for line in said)


def _saved_for_backward(job):
    trainer, saved = job.trainer(), []
    prepare_model(trainer)
    batch = trainer._prepare_inputs(collate(examples("causal", 3)))
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        trainer.model.train()(**batch)
    return {tensor.dtype for tensor in saved if sorted(tensor.shape[-2:]) == [32, 48]}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "lora"), [("llama", True), ("mixtral", ON_ATTENTION)], ids=str)
@pytest.mark.parametrize("compiled", [False, pytest.param(None, marks=pytest.mark.simulator)])
def test_no_widened_weight_waits_for_the_backward_pass(job, kind, lora, compiled):
    run = job(kind, lora, torch_compile=compiled, use_fused_kernels=False)
    assert torch.float32 in _saved_for_backward(run)
    assert torch.float32 not in _saved_for_backward(run.but(**FROZEN))


@pytest.mark.slow
@pytest.mark.simulator
@pytest.mark.parametrize("args", [{}, CHECKPOINTED, {"fp8": True}], ids=str)
def test_compiled_blocks_share_their_graph(job, args):
    run = job("llama", True, config={"num_hidden_layers": 3}, **FROZEN | ONE_SHAPE | args)
    expected, graphs = train(run.but(torch_compile=False)), new_graphs()
    assert_same_run(train(run), expected, 1e-2 if "fp8" in args else 1e-5)
    assert len(graphs) == 1


@pytest.mark.slow
@pytest.mark.simulator
@pytest.mark.parametrize("name", ["ddp", "fsdp2"])
@pytest.mark.parametrize(("kind", "lora"), [("llama", True), ("mixtral", ON_ATTENTION)], ids=str)
def test_compiled_on_ranks(job, on_layout, tmp_path, name, kind, lora):
    run = job(kind, lora, **FROZEN | CHECKPOINTED)
    assert_same_run(on_layout(name, train, run.but(**ONE_SHAPE))[0], oracle(on_rounded_base(run, tmp_path)))


def _largest_code(job):
    prepare_model(trainer := job.trainer())
    stored = [weight for name, weight in trainer.model.named_parameters() if name.endswith("_fp8")]
    return max(weight.cpu().view(torch.float8_e4m3fn).float().abs().max() for weight in stored)


@pytest.mark.slow
@pytest.mark.parametrize(("card", "low", "high"), [("gaudi2", 120, 240), ("gaudi3", 240, 448)])
def test_the_bytes_stay_within_the_cards_limit(job, monkeypatch, card, low, high):
    monkeypatch.setenv("HPUSIM_DEVICE_NAME", card.upper())
    assert low < _largest_code(job("llama", True, fp8_config={"emulate": card}, **FROZEN)) <= high


@pytest.mark.slow
@pytest.mark.simulator
def test_the_vendors_product_runs_only_with_fp8(job):
    run = job("llama", True, max_steps=1, **FROZEN)
    assert not calls(recorded(run), "fp8_gemm_v2")
    # Seven layers in each of two blocks, both ways. No gradient is needed for the first block's three inputs.
    assert len(calls(recorded(run.but(fp8=True)), "fp8_gemm_v2")) == 2 * 7 * 2 - 3


@pytest.mark.slow
@pytest.mark.simulator
def test_a_wrong_vendor_product_gives_way_to_widening(job, tmp_path, monkeypatch):
    run = job("llama", True, fp8=True, **FROZEN)
    expected, right = oracle(on_rounded_base(run, tmp_path)), hpu_kernels.fp8_gemm
    monkeypatch.setattr(hpu_kernels, "fp8_gemm", lambda *operands: right(*operands) * 1.2)
    with messages() as said:
        assert_same_run(train(run), expected)
    assert any("fp8_gemm_v2 failed its check" in line and "are widened" in line for line in said)


LARGE = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 26, "dtype": torch.bfloat16}


def _peak_while_loading(job):
    """In MiB of the process's own memory, which on the simulator includes the card's."""
    args = job.arguments()
    with anonymous_peak() as peak:
        prepare_model(job.trainer(args=args))
    return peak.mib


@pytest.mark.slow
@needs_linux
@pytest.mark.parametrize(("name", "share"), [("one", 1), ("ddp", 1), ("fsdp1", 0.5), ("fsdp2", 0.5)])
def test_no_rank_or_card_ever_holds_the_wide_model(job, name, share):
    """The file is in bf16, and the model is loaded in fp32, where it would take four times the bytes."""
    count, args = layout(name)
    run = job("llama", ON_ATTENTION, LARGE, **FROZEN | args)
    in_fp8 = os.path.getsize(f"{run.folder}/model.safetensors") / 2**21  # about 100
    for peak in on_ranks(count, _peak_while_loading, run):
        assert in_fp8 * share - 10 < peak < in_fp8 * share + 70


def test_with_nothing_frozen_it_is_an_error(job):
    with pytest.raises(ValueError, match="found no frozen matrix in the blocks of this LlamaForCausalLM"):
        train(job(**FROZEN))


@pytest.mark.parametrize(
    "args",
    [layout("tp")[1], {"deepspeed": {"zero_optimization": {"stage": 2}}}, {"fsdp": True, "bf16_full_eval": True}],
    ids=str,
)
def test_layouts_that_cannot_carry_bytes_are_refused(job, args):
    with pytest.raises(
        ValueError, match=r"fp8_frozen_weights=True does not go with (deepspeed|tensor_parallel|fsdp and)"
    ):
        job(per_device_train_batch_size=2, **FROZEN | args).arguments()
