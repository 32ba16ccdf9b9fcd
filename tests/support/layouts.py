"""The ways to spread a job over ranks: the number of ranks, and the arguments."""

from dataclasses import replace
from importlib.util import find_spec

import pytest

from .ranks import Ranks, on_ranks
from .runs import leaving_no_state


def zero(stage, **settings):
    batch = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    sharding = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10_000}
    sharding |= {"allgather_bucket_size": 10_000}
    return {"deepspeed": batch | {"gradient_clipping": "auto", "zero_optimization": sharding} | settings}


LAYOUTS = {
    "one": (1, {}),
    "ddp": (2, {}),
    "fsdp1": (2, {"fsdp": True, "fsdp_config": {"version": 1}}),
    "fsdp2": (2, {"fsdp": True}),
    "zero1": (2, zero(1)),
    "zero2": (2, zero(2)),
    "zero3": (2, zero(3)),
    "tp": (2, {"fsdp": True, "tensor_parallel_size": 2}),
    "2x2": (4, {"fsdp": True, "tensor_parallel_size": 2}),
}


def layout(name):
    if name.startswith("zero") and find_spec("deepspeed") is None:
        pytest.skip("deepspeed is not installed")
    return LAYOUTS[name]


def _leaving_no_state(function, *args, **kwargs):
    with leaving_no_state():
        return function(*args, **kwargs)


class Launches:
    """Keeps the ranks of each layout for the next job, since a process's first job costs twice as much as a later one.

    Without `keep`, every job gets new ranks.
    """

    def __init__(self, keep):
        self.keep, self.running = keep, {}

    def run(self, name, function, job, *args, count=None, **kwargs):
        """`function(job, ...)` on each rank of a layout. The job's own arguments win over the layout's."""
        usual_count, settings = layout(name)
        count, job = count or usual_count, replace(job, args=settings | job.args)
        if not self.keep:
            return on_ranks(count, function, job, *args, **kwargs)
        # A process connects once, for one kind of device, and DeepSpeed changes it for good.
        key = count, job.args.get("use_cpu", False), (name if "deepspeed" in settings else None)
        if key not in self.running or not self.running[key].processes:
            self.running[key] = Ranks(count, own_machine=True)
        for own_key, ranks in self.running.items():
            ranks.set_awake(own_key == key)
        return self.running[key].run(_leaving_no_state, function, job, *args, **kwargs)

    def close(self):
        for ranks in self.running.values():
            ranks.close()
