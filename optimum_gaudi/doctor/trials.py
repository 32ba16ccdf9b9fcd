"""The trials: each makes vendor calls on the HPU and compares the result with plain torch on the CPU.

A trial passes by returning, skips by raising `unittest.SkipTest`, and fails by raising anything else. The calls are
made here, not through the package's wrappers, whose fallbacks would hide a failure.
"""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from . import bridge
from .compare import BF16, HPU, Prepare, agree, agree_in_training, expect, small_model, train, train_like_the_cpu
from .engine_trials import ENGINE_TRIALS, engine_under_fsdp


def matmul() -> None:
    agree_in_training(torch.matmul, torch.matmul, [torch.randn(16, 32), torch.randn(32, 8)])


def autocast() -> None:
    left, right = torch.randn(16, 32), torch.randn(8, 32)
    with torch.autocast("hpu", dtype=torch.bfloat16):
        product = functional.linear(left.to(HPU), right.to(HPU))
    expect(product.dtype == torch.bfloat16, f"a linear layer gave {product.dtype}, not bfloat16")
    agree("output", product, left @ right.T, BF16)


def tied_weights() -> None:
    def tie(model: nn.Sequential) -> nn.Sequential:
        model[2].weight = model[0].weight
        return model

    # The bridge may drop a tie in the move, so the package ties again afterwards. That has to hold.
    train_like_the_cpu(tie, tie(small_model()))


def mark_step() -> None:
    launch, values = bridge.module("core").mark_step, torch.randn(16)
    doubled = values.to(HPU) * 2
    launch()
    doubled.add_(1)
    launch()
    bridge.hpu().synchronize()
    agree("result", doubled, values * 2 + 1)


def compiled() -> None:
    bridge.skip_unless_mode("eager")
    train_like_the_cpu(lambda model: cast(nn.Module, torch.compile(model, backend="hpu_backend", dynamic=False)))


def inference_graphs() -> None:
    bridge.skip_unless_mode("lazy")
    model = small_model()
    graphed = bridge.optional("hpu", "wrap_in_hpu_graph")(
        deepcopy(model).to(HPU), disable_tensor_cache=False, max_graphs=2
    )
    with torch.no_grad():
        for call, batch in enumerate(torch.randn(3, 8, 16), 1):  # later calls replay the first one's graph
            agree(f"output of call {call}", graphed(batch.to(HPU)), model(batch))


def training_graphs() -> None:
    bridge.skip_unless_mode("lazy")
    cacher = bridge.optional("hpu", "ModuleCacher")(max_graphs=2)

    def cache(model: nn.Module) -> nn.Module:
        cacher(
            model=model, inplace=True, allow_unused_input=True, have_grad_accumulation=False, disable_tensor_cache=False
        )
        return model

    train_like_the_cpu(cache)


def fused_sdpa(causal: bool = False, masked: bool = False, key_heads: int = 4, backward: bool = False) -> None:
    kernel = bridge.optional("hpex.kernels", "FusedSDPA")
    inputs = [torch.randn(2, heads, 16, 32) for heads in (4, key_heads, key_heads)]
    mask = torch.zeros(2, 1, 16, 16)
    mask[0, ..., 8:] = torch.finfo(torch.bfloat16).min

    def fused(*qkv: torch.Tensor, recompute: bool) -> torch.Tensor:
        bias = mask.to(HPU, torch.bfloat16) if masked else None
        return kernel.apply(*qkv, bias, 0.0, causal, 0.25, "None", recompute)

    plain = partial(
        functional.scaled_dot_product_attention,
        attn_mask=mask if masked else None,
        is_causal=causal,
        scale=0.25,
        enable_gqa=True,
    )
    for recompute in (False, True):
        with torch.set_grad_enabled(backward):
            agree_in_training(partial(fused, recompute=recompute), plain, inputs, torch.bfloat16)


def fused_sdpa_backward() -> None:
    fused_sdpa(causal=True, backward=True)
    fused_sdpa(masked=True, key_heads=2, backward=True)


def fused_rms_norm() -> None:
    kernel = bridge.optional("hpex.normalization", "FusedRMSNorm")
    agree_in_training(
        lambda values, weight: kernel.apply(values, weight, 1e-5),
        lambda values, weight: functional.rms_norm(values, (32,), weight, 1e-5),
        [torch.randn(2, 8, 32) * 3 + 1, torch.randn(32)],
    )


def fused_adamw() -> None:
    adamw(bridge.optional("hpex.optimizers", "FusedAdamW"))


def adamw(kind: Callable[..., torch.optim.Optimizer]) -> None:
    model, batches = small_model(), torch.randn(3, 8, 16)
    moved = deepcopy(model).to(HPU)
    for each, optimizer, data in ((moved, kind, batches.to(HPU)), (model, torch.optim.AdamW, batches)):
        # Intel and torch apply eps at different points, so it is kept far below the gradients.
        train(each, optimizer(each.parameters(), lr=0.05, betas=(0.8, 0.95), eps=1e-12, weight_decay=0.5), data)
    for (name, expected), actual in zip(model.named_parameters(), moved.parameters(), strict=True):
        agree(f"{name} after 3 steps", actual, expected)


def fused_clip_norm() -> None:
    fused = bridge.optional("hpex.normalization", "FusedClipNorm")
    for limit in (1.0, 1000.0):  # one that clips and one that must not
        plain = list(small_model().parameters())
        moved = [nn.Parameter(weight.detach().to(HPU)) for weight in plain]
        for expected, actual in zip(plain, moved, strict=True):
            expected.grad = torch.randn_like(expected)
            actual.grad = expected.grad.to(HPU)
        agree("norm", fused(moved, limit).clip_norm(moved).reshape(()), nn.utils.clip_grad_norm_(plain, limit))
        for expected, actual in zip(plain, moved, strict=True):
            agree(f"gradient clipped to {limit:g}", actual.grad, expected.grad)


def metrics() -> None:
    metric = bridge.optional("hpu.metrics", "metric_global")
    for name in ("graph_compilation", "cpu_fallback"):
        count = dict(metric(name).stats())["TotalNumber"]
        expect(int(count) >= 0, f"{name} counts {count}")


def memory() -> None:
    block = torch.ones(2**20).to(HPU)
    agree("sum", block.sum(), torch.tensor(2.0**20))  # lazy mode allocates when a value is needed
    stats = bridge.hpu().memory_stats()
    sizes = [block.nbytes, stats["InUse"], stats["MaxInUse"], stats["Limit"]]
    expect(sizes == sorted(sizes), f"a live tensor, the bytes in use, the peak and the limit should rise: {sizes}")


def rng_state() -> None:
    def draw() -> torch.Tensor:
        return torch.rand(64, device=HPU).cpu()

    state = bridge.hpu().get_rng_state()
    first = draw()
    expect(not torch.equal(draw(), first), "two draws gave the same numbers")
    bridge.hpu().set_rng_state(state)
    expect(torch.equal(draw(), first), "a restored state gave other numbers, so a resumed run would differ")


def profiler() -> None:
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CPU, kinds.HPU]) as profile:
        matmul()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        profile.export_chrome_trace(str(trace))
        names = {event.get("name") for event in json.loads(trace.read_text())["traceEvents"]}
    expect("aten::matmul" in names, "the trace lacks the matmul that ran")


@contextmanager
def _group_of_one() -> Iterator[None]:
    bridge.module("distributed.hccl")  # Importing it registers the backend.
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)  # this store opens no port
    try:
        yield
    finally:
        dist.destroy_process_group()


def collectives() -> None:
    values = torch.randn(16)
    calls: dict[str, Callable[[torch.Tensor], object]] = {
        "all_reduce with SUM": partial(dist.all_reduce, op=dist.ReduceOp.SUM),
        "all_reduce with MAX": partial(dist.all_reduce, op=dist.ReduceOp.MAX),
        "broadcast": partial(dist.broadcast, src=0),
    }
    with _group_of_one():
        for name, call in calls.items():
            call(moved := values.to(HPU))
            agree(name, moved, values)


def _fsdp2(model: nn.Sequential) -> nn.Module:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("hpu", (1,))
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


def _fsdp1(model: nn.Module) -> nn.Module:
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel(model, device_id=torch.device("hpu", 0), use_orig_params=True)


def sharded(trial: Callable[[Prepare], None], wrap: Prepare) -> None:
    bridge.skip_unless_mode("eager")
    with _group_of_one():
        trial(wrap)


TRIALS: dict[str, Callable[[], None]] = {
    "matmul": matmul,
    "bf16_autocast": autocast,
    "tied_weights": tied_weights,
    "mark_step": mark_step,
    "torch_compile": compiled,
    "hpu_graphs_inference": inference_graphs,
    "hpu_graphs_training": training_graphs,
    "fused_sdpa_causal": partial(fused_sdpa, causal=True),
    "fused_sdpa_masked": partial(fused_sdpa, masked=True),
    "fused_sdpa_gqa": partial(fused_sdpa, key_heads=2),
    "fused_sdpa_backward": fused_sdpa_backward,
    "fused_rms_norm": fused_rms_norm,
    "fused_adamw": fused_adamw,
    "foreach_adamw": partial(adamw, partial(torch.optim.AdamW, foreach=True)),
    "fused_clip_norm": fused_clip_norm,
    "metrics": metrics,
    "memory": memory,
    "rng_state": rng_state,
    "profiler": profiler,
    "hccl": collectives,
    "fsdp2": partial(sharded, train_like_the_cpu, _fsdp2),
    "fsdp1": partial(sharded, train_like_the_cpu, _fsdp1),
    **ENGINE_TRIALS,
    "te_fsdp2": partial(sharded, engine_under_fsdp, _fsdp2),
    "te_fsdp1": partial(sharded, engine_under_fsdp, _fsdp1),
}
