"""Nested Python values with tensors in one safetensors file, so that reading them unpickles nothing."""

import json
from collections import deque
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from ..tensors import dtype_name

_SEQUENCES: dict[str, type[list[object] | tuple[object, ...] | deque[object]]] = {
    "list": list,
    "tuple": tuple,
    "deque": deque,
}


def save_tree(tree: object, path: Path) -> None:
    tensors: dict[str, torch.Tensor] = {}

    def encode(value: object) -> object:
        if isinstance(value, torch.Tensor):
            key = str(len(tensors))
            tensors[key] = value.detach().to("cpu", copy=True).contiguous()
            return {"tensor": key}
        if isinstance(value, dict):
            return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
        if isinstance(value, torch.dtype):
            return {"dtype": dtype_name(value)}
        for name, kind in _SEQUENCES.items():
            if isinstance(value, kind):
                return {name: [encode(item) for item in value]}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise TypeError(f"a {type(value).__name__} cannot be stored without pickling")

    structure = json.dumps(encode(tree))
    save_file(tensors, path, metadata={"tree": structure})


def load_tree(path: Path) -> Any:
    with safe_open(path, framework="pt") as file:

        def decode(value: object) -> object:
            if not isinstance(value, dict):
                return value
            ((kind, content),) = value.items()
            if kind == "tensor":
                return file.get_tensor(content).clone()
            if kind == "dict":
                return {decode(key): decode(item) for key, item in content}
            if kind == "dtype":
                return getattr(torch, content)
            return _SEQUENCES[kind](map(decode, content))

        return decode(json.loads(file.metadata()["tree"]))
