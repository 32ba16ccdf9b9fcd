"""`hpu_backend`: counts the graphs that it is given and runs them op by op."""

import time

from .mode import is_lazy
from .native import one_launch

compilations = []  # one FX graph each; a test may clear it
durations = []  # in microseconds, for the `graph_compilation` metric


def _as_complex(tensor):
    import torch

    return torch.view_as_complex(tensor.contiguous())


def _tolerate_strides(graph, example_inputs):
    """torch traces an HPU's elementwise results as contiguous, but the CPU kernels keep their inputs' strides."""
    import torch
    from torch._dynamo.backends.debugging import boxed_nop

    for node in graph.graph.nodes:
        if node.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
            node.target = torch.ops.aten.reshape.default
        elif node.target is torch.ops.aten.view_as_complex.default:
            node.target = _as_complex
    graph.recompile()
    run = boxed_nop(graph, example_inputs)

    def launch(inputs):
        with one_launch():
            return run(inputs)

    launch._boxed_call = True
    return launch


def hpu_backend(graph, example_inputs, **settings):
    """It keeps for the backward pass what eager mode would, as `hpu_partition` in the bridge's partition_fn.py does."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import default_partition

    if is_lazy():
        raise RuntimeError("hpu_backend is available in eager mode only: set PT_HPU_LAZY_MODE=0")
    compilations.append(graph)
    start = time.perf_counter_ns()
    compilers = {"fw_compiler": _tolerate_strides, "bw_compiler": _tolerate_strides}
    backend = aot_autograd(**compilers, partition_fn=default_partition, keep_inference_input_mutations=True)
    compiled = backend(graph, example_inputs)
    durations.append((time.perf_counter_ns() - start) // 1000)
    return compiled
