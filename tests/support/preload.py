"""What every test rank would otherwise import for itself."""

import peft  # noqa: F401
import torch._dynamo  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401

import tests.support.runs  # noqa: F401
