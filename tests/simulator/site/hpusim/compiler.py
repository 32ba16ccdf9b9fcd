"""`hpu_backend`: counts the graphs that it is given and runs them op by op."""

from .mode import is_lazy

compilations = []  # one FX graph each


def hpu_backend(graph, example_inputs, **settings):
    from torch._dynamo import lookup_backend

    if is_lazy():
        raise RuntimeError("hpu_backend is available in eager mode only: set PT_HPU_LAZY_MODE=0")
    compilations.append(graph)
    return lookup_backend("aot_eager")(graph, example_inputs)
