"""What every test rank would otherwise import for itself."""

import gc
from contextlib import suppress
from importlib import import_module

MODULES = ("tests.support.layouts", "peft", "torch._dynamo", "torch._inductor.compile_fx", "deepspeed", "datasets")
# What the libraries import during a first run. Not every version has each of them.
LATE_MODULES = (
    "peft.utils.transformers_weight_conversion",
    "torch.profiler._cupti_monitor",
    "torch.utils.cpp_extension",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.zero.stage3",
)


def preload():
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    from optimum_gaudi.devices.hpu_process import contain_deepspeed

    from .models import KINDS

    contain_deepspeed(deterministic=False)  # a real rank would not have imported it before its arguments
    for module in (*MODULES, *LATE_MODULES):
        with suppress(ImportError):
            import_module(module)
    for model_type in {entry[1] for entry in KINDS.values()} - {None}:
        import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    get_checkpoint_conversion_mapping("llama")  # the first call compiles a thousand patterns


gc.disable()  # imports make millions of objects and little garbage
preload()
gc.freeze()  # each trainer collects garbage, which would copy all these objects into the forked rank
gc.enable()
