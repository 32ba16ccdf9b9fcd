"""What every test rank would otherwise import for itself."""

import gc
from importlib import import_module
from importlib.util import find_spec

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from .models import KINDS

for module in ("tests.support.runs", "peft", "torch._dynamo", "torch._inductor.compile_fx", "deepspeed", "datasets"):
    if find_spec(module):
        import_module(module)
for model_type in {entry[1] for entry in KINDS.values()} - {None}:
    import_module(f"transformers.models.{model_type}.modeling_{model_type}")
get_checkpoint_conversion_mapping("llama")  # the first call compiles a thousand patterns
gc.freeze()  # each trainer collects garbage, which would copy all these objects into the forked rank
