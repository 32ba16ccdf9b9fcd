"""Counters of compilations by `hpu_backend` and of the CPU fallbacks that a test has declared."""

import collections
import contextlib

from hpusim.compiler import durations
from hpusim.events import cpu_fallbacks


class _GraphCompilation:
    def __init__(self):
        self._start, self._end = 0, None

    def reset(self):
        self._start = len(durations)

    def stop(self):
        self._end = len(durations)

    def stats(self):
        times = durations[self._start : self._end]
        return [("TotalNumber", len(times)), ("TotalTime", sum(times)), ("AvgTime", sum(times) / max(len(times), 1))]


class _CpuFallback:
    def __init__(self):
        self._start, self._end = collections.Counter(), cpu_fallbacks

    def reset(self):
        self._start = cpu_fallbacks.copy()

    def stop(self):
        self._end = cpu_fallbacks.copy()

    def stats(self):
        ops = self._end - self._start
        return [("TotalNumber", ops.total()), ("FallbackOps", dict(ops))]


_global = {"graph_compilation": _GraphCompilation(), "cpu_fallback": _CpuFallback()}


def metric_global(name):
    return _global.get(name)


@contextlib.contextmanager
def metric_localcontext(name):
    metric = type(_global[name])()
    metric.reset()
    try:
        yield metric
    finally:
        metric.stop()
