"""`hpu_backend`: counts the graphs that it is given and runs them op by op."""

import time

from .mode import is_lazy

compilations = []  # one FX graph each; a test may clear it
durations = []  # in microseconds, for the `graph_compilation` metric


def hpu_backend(graph, example_inputs, **settings):
    from torch._dynamo import lookup_backend

    if is_lazy():
        raise RuntimeError("hpu_backend is available in eager mode only: set PT_HPU_LAZY_MODE=0")
    compilations.append(graph)
    start = time.perf_counter_ns()
    compiled = lookup_backend("aot_eager")(graph, example_inputs)
    durations.append((time.perf_counter_ns() - start) // 1000)
    return compiled
