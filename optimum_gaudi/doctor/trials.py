"""The trials: each makes vendor calls on the HPU and compares the result with plain torch on the CPU.

A trial passes by returning, skips by raising `unittest.SkipTest`, and fails by raising anything else. The calls are
made here, not through the package's wrappers, whose fallbacks would hide a failure.
"""

import json
import os
import tempfile
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import cast
from unittest import SkipTest

import torch
from torch import nn
from torch.nn import functional

from ..devices.hpu_checks import BF16, HPU, agree, agree_in_training, expect
from . import bridge
from .compare import small_model, train_like_the_cpu
from .engine_trials import ENGINE_TRIALS, compiled_engine
from .kernel_trials import KERNEL_TRIALS, compiled_kernels


def matmul() -> None:
    agree_in_training(torch.matmul, torch.matmul, [torch.randn(16, 32), torch.randn(32, 8)])


def autocast() -> None:
    left, right = torch.randn(16, 32), torch.randn(8, 32)
    with torch.autocast("hpu", dtype=torch.bfloat16):
        product = functional.linear(left.to(HPU), right.to(HPU))
    expect(product.dtype == torch.bfloat16, f"a linear layer gave {product.dtype}, not bfloat16")
    agree("output", product, left @ right.T, BF16)


def autocast_lists() -> None:
    """Where Gaudi's lists differ from CUDA's in ways that the package works around."""
    if any(name.startswith("PT_HPU_AUTOCAST_") for name in os.environ):
        raise SkipTest("PT_HPU_AUTOCAST_ variables replace the lists")
    wide, tokens = torch.randn(8, 16).to(HPU), torch.arange(4).to(HPU)
    with torch.autocast("hpu", dtype=torch.bfloat16):
        results = {"embedding": functional.embedding(tokens, wide.bfloat16()), "mul": wide * wide}
    for (op, result), assumed in zip(results.items(), (torch.float32, torch.bfloat16), strict=True):
        expect(result.dtype == assumed, f"{op} gave {result.dtype}, where the package assumes {assumed}")


def repeated_indices() -> None:
    """The backward pass of index_select is an index_add, and some releases lose sums at repeated indices."""
    index = torch.tensor([0, 3, 0, 0, 5, 3])

    def pick_and_add(values: torch.Tensor, base: torch.Tensor) -> torch.Tensor:
        rows = index.to(values.device)
        return base.index_add(0, rows, values.index_select(0, rows))

    for dtype in (torch.float32, torch.bfloat16):
        agree_in_training(pick_and_add, pick_and_add, list(torch.randn(2, 8, 16)), dtype)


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


def metrics() -> None:
    metric = bridge.optional("hpu.metrics", "metric_global")
    for name in ("graph_compilation", "cpu_fallback"):
        count = dict(metric(name).stats())["TotalNumber"]
        expect(int(count) >= 0, f"{name} counts {count}")
    microseconds = dict(metric("graph_compilation").stats())["TotalTime"]
    expect(microseconds >= 0, f"compiling has taken {microseconds} microseconds")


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


def rng_one_seed() -> None:
    """A random op moves the generator by the same step whatever its size, so its state tells nothing of shapes."""
    start, states = bridge.hpu().get_rng_state(), []
    for size in (8, 4096):
        bridge.hpu().set_rng_state(start)
        functional.dropout(torch.ones(size).to(HPU)).cpu()
        states.append(bridge.hpu().get_rng_state())
    expect(not torch.equal(states[0], start), "dropout did not move the generator, so the package cannot notice it")
    expect(torch.equal(*states), "the generator moved by an amount that depends on the size")


def profiler() -> None:
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CPU, kinds.HPU]) as profile:
        matmul()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        profile.export_chrome_trace(str(trace))
        names = {event.get("name") for event in json.loads(trace.read_text())["traceEvents"]}
    expect("aten::matmul" in names, "the trace lacks the matmul that ran")


TRIALS: dict[str, Callable[[], None]] = {
    "matmul": matmul,
    "bf16_autocast": autocast,
    "autocast_lists": autocast_lists,
    "repeated_indices": repeated_indices,
    "tied_weights": tied_weights,
    "mark_step": mark_step,
    "torch_compile": compiled,
    "hpu_graphs_inference": inference_graphs,
    "hpu_graphs_training": training_graphs,
    **KERNEL_TRIALS,
    "metrics": metrics,
    "memory": memory,
    "rng_state": rng_state,
    "rng_one_seed": rng_one_seed,
    "profiler": profiler,
    **ENGINE_TRIALS,
}
# Each stage has a process of its own.
STAGES = {"one_card": TRIALS, "in_graphs": {"te_compile": compiled_engine, "fused_compiled": compiled_kernels}}
