"""What a user can see of a run: its messages, the batches that reach the model, and its files."""

import json
import logging
from contextlib import contextmanager

import torch
from safetensors import safe_open


@contextmanager
def messages():
    """A list that gains what the package says within the block. Unlike `caplog`, it works on ranks too."""
    logger, handler, said = logging.getLogger("optimum_gaudi"), logging.Handler(), []
    handler.emit = lambda record: said.append(record.getMessage())
    level = logger.level
    logger.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield said
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def training_shapes(model):
    """A list that gains the shape of each token batch that the model trains on. Probes need no gradients."""
    shapes = []

    def note(module, positional, inputs):
        if torch.is_grad_enabled():
            shapes.append(tuple(inputs["input_ids"].shape))

    model.register_forward_pre_hook(note, with_kwargs=True)
    return shapes


def fp8_state(checkpoint, rank=0):
    """The scales and history of each measured layer in a checkpoint, as plain values that `==` compares exactly."""
    with safe_open(f"{checkpoint}/fp8_state_{rank}.safetensors", framework="pt") as file:

        def decode(node):
            ((kind, content),) = node.items()
            if kind == "tensor":
                return file.get_tensor(content).tolist()
            return dict(content) if kind == "dict" else content

        return json.loads(file.metadata()["tree"], object_hook=decode)["layers"]
