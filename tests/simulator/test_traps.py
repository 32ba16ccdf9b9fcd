"""The simulated HPU is as strict as the documented one. Each test pins a trap that the product must avoid."""

import copy
import importlib
import os
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from tests.support.ranks import on_ranks

pytestmark = pytest.mark.simulator


@pytest.fixture
def sim():
    return importlib.import_module("hpusim")


@pytest.fixture
def te():
    return importlib.import_module("intel_transformer_engine")


def bridge(name):
    return importlib.import_module(f"habana_frameworks.torch.{name}")


def random(*shape, grad=False):
    return torch.randn(*shape, device="hpu", requires_grad=grad)


def ops(events, kind="vendor"):
    return [event.op for event in events if event.kind == kind]


def hybrid(te, force=None, **recipe):
    return te.fp8_autocast(True, force, te.recipe.DelayedScaling(fp8_format=te.recipe.Format.HYBRID, **recipe))


def test_host_and_card_tensors_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        random(2) + torch.ones(2)
    assert not hasattr(torch.hpu, "empty_cache")


def test_reading_a_value_is_a_sync_with_its_source_line(sim):
    with sim.record() as events:
        torch.ones(2).to("hpu").sum().item()
    assert [event.kind for event in events] == ["h2d", "sync"]
    assert "test_traps.py" in events[1].where


def test_the_profiler_accepts_the_card():
    activities = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[activities.CPU, activities.HPU]) as profile:
        random(2, 2) @ random(2, 2)
    assert "aten::mm" in {event.name for event in profile.events()}


def _use_hccl():
    _, rank, _ = bridge("distributed.hccl").initialize_distributed_hpu()
    dist.init_process_group("hccl")
    value = torch.full((4,), float(rank), device="hpu")
    for op in (dist.ReduceOp.AVG, dist._make_nccl_premul_sum(0.5)):
        for reduce in (
            lambda op: dist.all_reduce(value, op),
            lambda op: dist.reduce(value, 0, op),
            lambda op: dist.reduce_scatter_tensor(value[:1].clone(), value, op),
        ):
            with pytest.raises(RuntimeError, match="Unsupported ReduceOp"):
                reduce(op)
    with pytest.raises(RuntimeError, match="cpu"):
        dist.all_reduce(torch.ones(1))
    mesh = dist.init_device_mesh("hpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    dist.all_reduce(value, group=mesh.get_group("shard"))
    return value[0].item(), os.environ["HLS_MODULE_ID"]


def test_hccl_sums_in_subgroups_and_refuses_averages():
    assert on_ranks(4, _use_hccl, deadline=90) == [(1, "0"), (1, "1"), (5, "2"), (5, "3")]


def test_mpi_variables_choose_the_rank_and_the_card():
    os.environ.update(OMPI_COMM_WORLD_SIZE="2", OMPI_COMM_WORLD_RANK="1", OMPI_COMM_WORLD_LOCAL_RANK="1")
    os.environ["HABANA_VISIBLE_MODULES"] = "4,6"
    assert bridge("distributed.hccl").initialize_distributed_hpu() == (2, 1, 1)
    assert (os.environ["RANK"], os.environ["HLS_MODULE_ID"]) == ("1", "6")


def test_graphs_need_lazy_mode_and_compilation_needs_eager_mode(sim):
    with sim.lazy_mode(False):
        assert not hasattr(torch.hpu, "wrap_in_hpu_graph") and not hasattr(torch.hpu, "ModuleCacher")
    with sim.lazy_mode(), sim.record() as events:
        layer = torch.hpu.wrap_in_hpu_graph(torch.nn.Linear(2, 2, device="hpu"))
        for rows in (1, 1, 2):
            layer(random(rows, 2))
        with pytest.raises(Exception, match="eager mode only"):
            torch.compile(lambda x: x + 1, backend="hpu_backend")(random(1))
    assert ops(events) == ["hpu_graph.capture", "hpu_graph.replay", "hpu_graph.capture"]


def test_metrics_are_lists_of_pairs(sim):
    with torch.hpu.metrics.metric_localcontext("cpu_fallback") as metric:
        sim.add_cpu_fallback("erf")
    assert metric.stats() == [("TotalNumber", 1), ("FallbackOps", {"erf": 1})]


def test_fused_sdpa_is_positional_and_takes_mask_plus_causal_in_inference_only():
    sdpa = bridge("hpex.kernels").FusedSDPA.apply
    q, kv, mask = random(1, 4, 3, 8), random(1, 2, 3, 8), torch.zeros(1, 1, 1, 3, device="hpu")
    torch.testing.assert_close(sdpa(q, kv, kv, mask, 0.0, True), sdpa(q, kv, kv, None, 0.0, True))
    with pytest.raises(TypeError, match="positional-only"):
        sdpa(q, kv, kv, is_causal=True)
    with pytest.raises(AssertionError, match="inference only"):
        sdpa(q.requires_grad_(), kv, kv, mask, 0.0, True)
    with pytest.raises(AssertionError, match="needs is_causal"):
        sdpa(q, kv, kv, mask, 0.0, False, None, "fast", True)


def test_fused_adamw_and_clipping_match_torch_but_count_steps_in_the_group(sim):
    ours = torch.nn.Parameter(random(8))
    theirs = copy.deepcopy(ours)
    fused = bridge("hpex.optimizers").FusedAdamW([ours], eps=1e-12, weight_decay=0.1)
    plain = torch.optim.AdamW([theirs], eps=1e-12, weight_decay=0.1)
    clipper = bridge("hpex.normalization").FusedClipNorm([ours], 0.5)
    for _ in range(3):
        ours.grad = random(8)
        theirs.grad = ours.grad.clone()
        with sim.record() as events:
            norm = clipper.clip_norm([ours])
            fused.step()
        assert not ops(events, "sync")
        torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_([theirs], 0.5).reshape(1))
        plain.step()
    torch.testing.assert_close(ours, theirs)
    assert (fused.state[ours]["step"], fused.param_groups[0]["step"]) == (0, 3)


def test_engine_linear_is_no_torch_linear_and_pickles_its_state(te):
    layer = te.Linear(4, 4, skip_weight_param_allocation=True)
    assert not isinstance(layer, torch.nn.Linear) and not hasattr(layer, "weight")
    assert pickle.loads(layer.state_dict()["_extra_state"].numpy().tobytes()) is None
    assert bridge("hpex.experimental.transformer_engine").Linear is te.Linear


@pytest.mark.parametrize(("force", "unscaled_calls"), [(None, 3), (True, 1)])
def test_scales_are_one_until_measured(te, force, unscaled_calls):
    layer, tiny = te.Linear(4, 4, bias=False), torch.full((1, 4), 1e-5, device="hpu")
    with hybrid(te, force, interval=4):
        underflowed = [not layer(tiny).any() for _ in range(5)]
    assert underflowed == [call < unscaled_calls for call in range(5)]


def test_saved_state_has_the_scales_and_the_call_counter(te):
    layer, restored, x = te.Linear(4, 4), te.Linear(4, 4), random(2, 4) * 1e-5
    with hybrid(te):
        layer(x)
        restored.load_state_dict(layer.state_dict())
        assert torch.equal(layer(x), restored(x))
    assert (layer.fp8_state.calls, restored.fp8_state.calls) == (2, 2)


def test_first_generation_gaudi_has_no_fp8(te):
    os.environ["HPUSIM_DEVICE_NAME"] = "GAUDI"
    with pytest.raises(AssertionError, match="not supported"), hybrid(te):
        pass


@pytest.mark.parametrize("reentrant", [True, False])
def test_only_reentrant_checkpointing_gives_the_right_gradient(te, reentrant):
    plain, x = te.Linear(8, 8), (random(4, 8) * 1e-6).requires_grad_()
    checkpointed = copy.deepcopy(plain)
    with hybrid(te):
        plain(x).sum().backward()
        function = te.distributed.activation_checkpointing()(checkpointed.forward)
        checkpoint(function, x, use_reentrant=reentrant).sum().backward()
    assert torch.equal(plain.weight.grad, checkpointed.weight.grad) == reentrant


def test_recompute_outside_the_autocast_is_not_fp8(te, sim):
    function = te.distributed.activation_checkpointing()(te.Linear(4, 4).forward)
    with sim.record() as events:
        with hybrid(te):
            output = checkpoint(function, random(2, 4, grad=True), use_reentrant=True)
        output.sum().backward()
    assert ops(events).count("te.Linear") == 1


def test_stand_ins_compile_once_without_syncs_and_are_recorded_on_every_run(te, sim):
    os.environ["PT_TE_CUSTOM_OP"] = "1"
    sdpa, rms_norm = bridge("hpex.kernels").FusedSDPA, bridge("hpex.normalization").FusedRMSNorm

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.attention = te.Linear(8, 8), te.FusedAttention(0.5, 0.0, True)

        def forward(self, x):
            x = self.linear(rms_norm.apply(x, self.linear.weight[0], 1e-6))
            return self.attention(x, x, sdpa.apply(x, x, x, None, 0.0, True, 0.5))

    compiled, x, before = Block(), random(1, 2, 3, 8, grad=True), len(sim.compilations)
    eager, sibling = copy.deepcopy(compiled), copy.deepcopy(compiled)
    for block in (compiled, sibling):
        block.compile(backend="hpu_backend", fullgraph=True, dynamic=False)
    layers = ("Fused", "te.Linear", "te.FusedAttention")
    for _ in range(3):
        seen = []
        for block in (eager, compiled, sibling):
            with sim.lazy_mode(False), sim.record() as events, hybrid(te):
                block(x).square().sum().backward()
            assert not ops(events, "sync")
            seen.append([(event.op, event.details) for event in events if event.op.startswith(layers)])
        assert seen[0] == seen[1] == seen[2] and len(seen[0]) == 6
    torch.testing.assert_close(compiled.linear.weight.grad, eager.linear.weight.grad)
    assert len(sim.compilations) == before + 1


def test_autocast_lowers_products_and_means_and_widens_embeddings():
    wide, narrow = random(4, 4), random(4, 4).bfloat16()
    with torch.autocast("hpu", dtype=torch.bfloat16):
        lowered = [wide * wide, wide.mean(), wide.softmax(0), torch.nn.functional.layer_norm(wide, (4,), wide[0])]
        widened = [torch.nn.functional.embedding(torch.arange(2, device="hpu"), narrow), narrow / 2, narrow.pow(2)]
    assert {value.dtype for value in lowered} == {torch.bfloat16}
    assert {value.dtype for value in widened} == {torch.float32}


def test_a_random_op_takes_one_seed_whatever_its_size():
    def state_after(draw):
        torch.manual_seed(0)
        draw()
        return torch.hpu.get_rng_state().tolist()

    ones = torch.ones(1, 1, 50, 8, device="hpu")
    once = state_after(lambda: random(3))
    assert once == state_after(lambda: random(700)) == state_after(lambda: torch.dropout(ones, 0.5, True))
    unmoved = state_after(lambda: torch.nn.functional.scaled_dot_product_attention(ones, ones, ones))
    assert once != unmoved == state_after(list)


def test_a_mask_plane_of_two_gibibytes_is_refused():
    q, mask = (torch.zeros((), device="hpu", dtype=torch.bfloat16).expand(1, 1, 2**15, size) for size in (8, 2**15))
    with pytest.raises(AssertionError, match="would give NaN"):
        bridge("hpex.kernels").FusedSDPA.apply(q, q, q, mask)


def test_each_op_is_a_launch_and_a_compiled_graph_is_one(sim):
    def launches(function):
        function(x := random(4))
        before = sim.launches()
        function(x)
        return sim.launches() - before

    def three_ops(x):
        return (x.view(2, 2) + 1).sin().sum()

    assert (launches(three_ops), launches(torch.compile(three_ops, backend="hpu_backend"))) == (3, 1)


@pytest.mark.parametrize(("interval", "history", "per_call"), [(1, 16, 51), (16, 1, 41 / 16)])
def test_the_engines_bookkeeping_is_counted(te, sim, interval, history, per_call):
    layer = te.Linear(4, 4)
    for _ in range(2):
        with hybrid(te, interval=interval, amax_history_len=history), sim.record() as events:
            for _ in range(16):
                layer(random(2, 4)).sum().backward()
    assert sum(event.details["ops"] for event in events if event.op == "te.bookkeeping") == 16 * per_call


def test_a_kept_weight_is_wrong_once_its_scale_has_changed(te):
    layer, x = te.Linear(8, 8, bias=False), random(4, 8)
    with hybrid(te, True):
        first, stale, fresh = (layer(x, is_first_microbatch=cast) for cast in (True, False, True))
    assert (fresh - first).norm() < 0.2 * first.norm() and stale.norm() < 0.01 * first.norm()


def test_restoring_a_state_inside_the_autocast_ends_forced_measurements(te, sim, monkeypatch):
    monkeypatch.setattr(te.fp8.settings, "depth", 0)
    layer = te.Linear(4, 4)
    with hybrid(te):
        layer(random(2, 4))
        layer.set_extra_state(layer.get_extra_state())
    with hybrid(te, True, interval=16), sim.record() as events:
        layer(random(2, 4))
    assert [event.details["measured"] for event in events if event.op == "te.Linear"] == [False]


def test_the_engine_breaks_a_graph_unless_it_is_a_custom_op(te):
    os.environ.pop("PT_TE_CUSTOM_OP", None)
    with hybrid(te), pytest.raises(Exception, match="graph_break"):
        torch.compile(te.Linear(4, 4), backend="hpu_backend", fullgraph=True)(random(2, 4))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recompute_draws_the_first_passes_numbers(reentrant):
    ones = torch.ones(64, device="hpu", requires_grad=True)
    dropped = checkpoint(lambda values: torch.dropout(values, 0.5, True), ones, use_reentrant=reentrant)
    dropped.sum().backward()
    assert torch.equal(ones.grad.cpu(), dropped.cpu())
