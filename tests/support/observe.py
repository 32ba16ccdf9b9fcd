"""What a user can see of a run: its messages, the batches that reach the model, and its files."""

import json
import logging
from contextlib import contextmanager

import torch
from safetensors import safe_open
from torch.overrides import TorchFunctionMode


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


class FirstArguments(TorchFunctionMode):
    """Notes the shape that a torch function gets. A hook would turn the shortcuts off.

    With `training`, only passes with gradients count, which leaves out the probes.
    """

    def __init__(self, function, accepts=lambda *_: True, training=True):
        super().__init__()
        self.function, self.accepts, self.training, self.shapes = function, accepts, training, []

    def __enter__(self):
        super().__enter__()
        return self.shapes

    def __torch_function__(self, function, types, positional=(), keywords=None):
        if function is self.function and torch.is_grad_enabled() == self.training and self.accepts(*positional):
            self.shapes.append(tuple(positional[0].shape))
        return function(*positional, **keywords or {})


def token_shapes(model):
    """A list that gains the shape of the tokens that are embedded in each training pass within the block."""
    embedding = model.get_input_embeddings()
    return FirstArguments(torch.nn.functional.embedding, lambda _, weight, *__: weight is embedding.weight)


def fp8_state(checkpoint, rank=0):
    """The scales and history of each measured layer in a checkpoint, as plain values that `==` compares exactly."""
    with safe_open(f"{checkpoint}/fp8_state_{rank}.safetensors", framework="pt") as file:

        def decode(node):
            ((kind, content),) = node.items()
            if kind == "tensor":
                return file.get_tensor(content).tolist()
            return dict(content) if kind == "dict" else content

        return json.loads(file.metadata()["tree"], object_hook=decode)["layers"]
