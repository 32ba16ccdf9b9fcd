"""The ways to spread a job over ranks: the number of ranks, and the arguments."""

from importlib.util import find_spec

import pytest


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
