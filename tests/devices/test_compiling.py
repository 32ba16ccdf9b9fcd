"""Compiling by default, on the simulated HPU."""

import copy
from dataclasses import replace

import pytest
import torch
import transformers as hf
from torch import nn

from optimum_gaudi import GaudiTrainer, GaudiTrainingArguments

from ..support.marks import slow
from ..support.models import collate
from ..support.observe import messages, token_shapes
from ..support.ranks import rank
from ..support.runs import assert_same_files, assert_same_run, forget_earlier_runs, oracle, result_of, train
from .events import calls, recorded

pytestmark = pytest.mark.simulator
DEFAULT = {"torch_compile": None}  # the tests' jobs turn it off
ONE_SHAPE = DEFAULT | {"shape_buckets": [32], "skip_padding": False}


def new_graphs():
    import hpusim

    torch.compiler.reset()
    hpusim.compilations.clear()
    return hpusim.compilations


@pytest.fixture
def graphs():
    return new_graphs()


@pytest.mark.parametrize(("kind", "lora"), [slow("llama", False), ("llama", True), slow("mixtral", False)])
def test_one_graph_per_kind_of_block_and_shape(job, graphs, tmp_path, kind, lora):
    run = job(kind, lora, config={"num_hidden_layers": 3})
    with token_shapes((uncompiled := run.trainer()).model) as seen:
        uncompiled.train()
    assert graphs == []
    trainer = run.but(**DEFAULT).trainer()
    trainer.train()
    trainer.save_model(tmp_path / "ours")
    assert len(graphs) == len(set(seen)) == 2
    assert trainer.state.log_history[-1]["graph_compilations"] >= 1
    assert_same_run(result_of(trainer, 1), oracle(run, save=tmp_path / "stock"))
    assert_same_files(tmp_path / "ours", tmp_path / "stock", run.weights_file)
    trainer.model.generate(torch.tensor([[5, 6]], device="hpu"), max_new_tokens=3, use_cache=False)
    assert len(graphs) == 2


@pytest.mark.parametrize("kind", ["llama", slow("qwen2")])
def test_two_changed_names_give_fused_causal_compiled_steps(job, graphs, caplog, kind):
    run = job(kind, lora=True, bf16=True, fp8=True, per_device_train_batch_size=1, logging_strategy="no", **DEFAULT)
    events = recorded(run.but(max_steps=17), first=2, model=run.model(dtype=None))
    assert [call["is_causal"] for call in calls(events, "FusedSDPA")] == [True] * 16 * 2
    assert len(calls(events, "FusedRMSNorm")) == 16 * 5
    assert [call["dtype"] for call in calls(events, "RotaryPosEmbeddingHelperV2")] == ["torch.bfloat16"] * 16 * 2 * 2
    assert len(graphs) == 1 and str(graphs[0].graph).count("hpusim.te_forward") == 7
    assert len(calls(events, "te.Linear")) == 16 * 14
    assert 0 < sum(call["ops"] for call in calls(events, "te.bookkeeping")) <= 6 * 16 * 14
    assert [event for event in events if event.kind == "sync"] == []
    assert "first training step: 2 x FusedSDPA, 5 x FusedRMSNorm, 2 x fused rotary." in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"activation_checkpointing": True}, 1),
        ({"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}}, 2),
        ({"activation_checkpointing": True, "fp8": True}, 2),  # with and without gradients
        ({"gradient_accumulation_steps": 2, "fp8": True}, 2),  # with and without the weights' casts
        ({"eval_strategy": "steps", "eval_steps": 2, "activation_checkpointing": True}, 2),
        ({"use_regional_compilation": False, "chunked_loss": False}, 1),
    ],
)
def test_options_keep_the_graphs_whole(job, graphs, caplog, args, expected):
    run = job(**ONE_SHAPE | args)
    assert_same_run(train(run), train(run.but(torch_compile=False)), 1e-3 if "fp8" in args else 1e-5)
    assert len(graphs) == expected and "uncompiled" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "bert", "t5", "vit", "llava", "whisper", "gemma", "phi3", "bloom", "qwen3"])
def test_other_models_compile_to_stocks_weights(job, graphs, caplog, tmp_path, kind):
    assert_same_run(
        train(job(kind, **DEFAULT), save=tmp_path / "ours"), oracle(job(kind), save=tmp_path / "stock"), 5e-5
    )
    assert_same_files(tmp_path / "ours", tmp_path / "stock", tolerance=3e-4)
    assert graphs and "goes on uncompiled" not in caplog.text
    assert ("cache stay uncompiled" in caplog.text) == (kind in ("t5", "llava"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["t5", "llava"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_either_cure_for_a_decoders_cache_works(job, caplog, kind, checkpointing):
    run = job(kind, max_steps=1, activation_checkpointing=checkpointing, **DEFAULT)
    model = run.model()
    model.get_decoder().config.use_cache = checkpointing
    train(run, model=model)
    assert "uncompiled" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "args"), [("mixtral", {}), ("llama", {"flash_attention_fp8": True})])
def test_fp8_experts_and_attention_run_between_graphs(job, graphs, caplog, monkeypatch, kind, args):
    monkeypatch.setenv("HPUSIM_DEVICE_NAME", "GAUDI3")
    run = job(kind, config={"num_hidden_layers": 4}, fp8=True, activation_checkpointing=True, **ONE_SHAPE | args)
    assert_same_run(train(run), train(run.but(torch_compile=False)), 5e-3)
    assert 0 < len(graphs) <= 12 and "uncompiled" not in caplog.text


@pytest.mark.slow
def test_router_logits_reach_the_auxiliary_loss(job, graphs):
    run = job("mixtral", config={"output_router_logits": True, "router_aux_loss_coef": 1.0})
    assert_same_run(train(run.but(**DEFAULT)), oracle(run))
    assert graphs


def _compiled_on_rank(job, save):
    graphs = new_graphs()
    with messages() as said:
        return train(job, save=save), len(graphs), "".join(said)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", ["ddp", "fsdp1", "fsdp2", "zero2", "zero3", "tp"])
def test_layouts_compile_to_stocks_weights(job, on_layout, tmp_path, name, lora):
    run = job(lora=lora, activation_checkpointing=lora)
    result, graphs, said = on_layout(name, _compiled_on_rank, run.but(**ONE_SHAPE), tmp_path / "ours")[0]
    assert result.losses == pytest.approx(oracle(run, save=tmp_path / "stock").losses, abs=1e-5)
    assert_same_files(tmp_path / "ours", tmp_path / "stock", run.weights_file)
    assert "uncompiled" not in said
    assert ("off, as ZeRO-3" in said and graphs == 0) if name == "zero3" else 0 < graphs <= 2


@pytest.mark.parametrize(
    ("words", "expected"), [([], None), (["--torch_compile"], True), (["--torch_compile", "False"], False)]
)
def test_the_command_line_can_insist_or_refuse(job, caplog, tmp_path, words, expected):
    (args,) = hf.HfArgumentParser(GaudiTrainingArguments).parse_args_into_dataclasses(
        ["--output_dir", str(tmp_path), "--cache_size_limit", "9", *words]
    )
    job().trainer(args=args).save_model()
    assert args.torch_compile is expected
    assert ("no effect without torch_compile" in caplog.text) == (expected is False)


def test_compiling_can_wait_for_the_second_step(job, graphs):
    train(job(compile_from_sec_iteration=True, allow_unspec_int_on_nn_module=True, max_steps=1, **DEFAULT))
    assert graphs == []


def _failing(job, stage, failing_rank=0):
    """Trains with a compiler that fails on one rank. Also gives the blocks that were compiled in the last step."""
    from hpusim import compiler

    def compile_graph(graph, inputs):
        backward = any("tangent" in node.name for node in graph.graph.nodes)
        if rank() != failing_rank or stage == ("forward" if backward else "backward"):
            return working(graph, inputs)
        if stage == "launch":
            return lambda *_: 1 / 0
        raise RuntimeError("no such kernel\nand a long story")

    class Last(hf.TrainerCallback):
        def on_step_begin(self, *_, **__):
            torch.compiler.reset()
            graphs.clear()

    working, graphs = compiler._tolerate_strides, new_graphs()
    with pytest.MonkeyPatch.context() as patch, messages() as said:
        patch.setattr(compiler, "_tolerate_strides", compile_graph)
        result = train(job, callbacks=[Last()])
    return result, [line for line in said if "uncompiled" in line], len(graphs)


@pytest.mark.parametrize(
    ("stage", "checkpointing"),
    [slow("forward", False), ("backward", False), slow("launch", False), slow("forward", True)],
)
def test_a_failure_leaves_one_line_and_stocks_result(job, stage, checkpointing):
    if stage == "backward" and torch.__version__ < (2, 10):
        pytest.skip("this torch compiles a backward graph only when it is needed")
    result, said, graphs = _failing(job(activation_checkpointing=checkpointing, **DEFAULT), stage)
    assert_same_run(result, oracle(job()))
    cause = "ZeroDivisionError: division by zero" if stage == "launch" else "RuntimeError: no such kernel"
    assert (said, graphs) == ([f"[optimum_gaudi] The run goes on uncompiled: compiling failed ({cause})."], 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddp", "fsdp2"])
def test_a_failure_on_one_rank_ends_compiling_on_all(job, on_layout, name):
    (result, said, graphs), other = on_layout(name, _failing, job(**DEFAULT), "forward", 1)
    assert_same_run(result, oracle(job()))
    assert len(said) == 1 and "on rank 1" in said[0] and (graphs, *other[1:]) == (0, [], 0)


@pytest.mark.slow
def test_compiling_that_never_settles_ends(job, graphs, caplog):
    widths = iter(range(20, 40))
    growing = {"data_collator": lambda rows: collate(rows, width=next(widths))}
    result = train(job(shape_buckets=False, skip_padding=False, cache_size_limit=2, **DEFAULT), **growing)
    assert_same_run(result, oracle(job()))
    assert len(graphs) == 2 and caplog.text.count("goes on uncompiled: a block was compiled 2 times") == 1


@pytest.mark.slow
def test_the_models_own_error_is_not_blamed_on_the_compiler(job, caplog):
    model = job().model()
    model.model.layers[1].mlp.up_proj = nn.Linear(32, 7)
    with pytest.raises(RuntimeError, match="must match the size"):
        train(job(**DEFAULT), model=model)
    assert "uncompiled" not in caplog.text


@pytest.mark.parametrize("asked", [None, slow(True)])
def test_a_hook_in_one_block_sees_what_it_would_under_stock(job, graphs, caplog, asked):
    def seen(stock):
        kept, model = [], job().model(stock)

        def keep(module, inputs, output):
            output.retain_grad()
            kept.append(output)

        class Late(hf.TrainerCallback):  # so that there is a graph already
            def on_step_end(self, args, state, control, **_):
                copy.deepcopy(model)
                if state.global_step == 1:
                    model.model.layers[1].mlp.register_forward_hook(keep)

        run = (
            job(max_steps=3)
            if stock
            else job(max_steps=3, torch_compile=asked, shape_buckets=False, skip_padding=False)
        )
        train(run, stock, model=model, callbacks=[Late()], data_collator=lambda rows: collate(rows, width=20))
        return [(output.detach().cpu(), output.grad.cpu()) for output in kept]

    expected = seen(stock=True)
    forget_earlier_runs()
    torch.testing.assert_close(seen(stock=False), expected, atol=1e-4, rtol=0)
    assert len(expected) == 2 and len(graphs) == 1
    assert caplog.text.count("own code stay uncompiled: model.layers.1.mlp has a hook") == 1


def _distilling(model, inputs):
    features = []
    with model.model.layers[1].mlp.register_forward_hook(lambda *call: features.append(call[2])):
        return model(**inputs).loss + sum(feature.square().mean() for feature in features)


def _retaining(model, inputs):
    loss = model(**inputs).loss
    (gradient,) = torch.autograd.grad(loss, model.model.layers[0].mlp.up_proj.weight, retain_graph=True)
    return loss / (1 + gradient.norm())


def _penalising(model, inputs):
    loss = model(**inputs).loss
    (gradient,) = torch.autograd.grad(loss, model.model.layers[0].mlp.up_proj.weight, create_graph=True)
    return loss + gradient.square().sum()


def _with_loss(base, loss):
    class Own(base):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return loss(model, inputs)

    return Own


@pytest.mark.parametrize(("loss", "compiled"), [slow(_distilling, 1), slow(_retaining, 1), (_penalising, 0)])
def test_an_own_loss_gets_stocks_update(job, graphs, caplog, tmp_path, loss, compiled):
    run = replace(job(), loading={"attn_implementation": "eager"})  # SDPA has no second derivative
    padded = {"data_collator": lambda rows: collate(rows, width=32)}
    expected = oracle(run, save=tmp_path / "stock", trainer_class=_with_loss(hf.Trainer, loss), **padded)
    ours = train(run.but(**ONE_SHAPE), save=tmp_path / "ours", trainer_class=_with_loss(GaudiTrainer, loss), **padded)
    assert_same_run(ours, expected, 5e-5)
    assert_same_files(tmp_path / "ours", tmp_path / "stock")
    assert len(graphs) == compiled and ("gradients of gradients" in caplog.text) == (not compiled)


@pytest.mark.slow
def test_a_second_derivative_that_starts_late_names_the_cure(job):
    losses = iter([_retaining, _penalising])
    own = _with_loss(GaudiTrainer, lambda *call: next(losses)(*call))
    with pytest.raises(RuntimeError, match=r"(?s)double backward.*torch_compile=False"):
        train(job(attn_implementation="eager", **ONE_SHAPE), trainer_class=own)


@pytest.mark.slow
def test_the_scripts_own_checkpoints_recompute_compiled_blocks(job, graphs, caplog):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

    model = job().model()
    apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__.endswith("DecoderLayer"))
    assert_same_run(train(job(**ONE_SHAPE), model=model), oracle(job()))
    assert len(graphs) == 1 and "uncompiled" not in caplog.text
