"""Nested Python values with tensors, as JSON or in one safetensors file, so that reading them unpickles nothing."""

import json
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from ..tensors import dtype_name

_SEQUENCES: dict[str, type[list[object] | tuple[object, ...] | deque[object]]] = {
    "list": list,
    "tuple": tuple,
    "deque": deque,
}


def encode(value: object, store: Callable[[torch.Tensor], str] | None = None) -> object:
    """What JSON can hold. `store` keeps a tensor elsewhere and returns its key; without it, the numbers are listed."""
    if isinstance(value, torch.Tensor):
        return {"tensor": store(value)} if store else {"numbers": [value.tolist(), dtype_name(value.dtype)]}
    if isinstance(value, np.ndarray):  # in NumPy's random state, which takes a list back
        return encode(value.tolist())
    if isinstance(value, dict):
        return {"dict": [[encode(key, store), encode(item, store)] for key, item in value.items()]}
    if isinstance(value, torch.dtype):
        return {"dtype": dtype_name(value)}
    for name, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return {name: [encode(item, store) for item in value]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(f"a {type(value).__name__} cannot be stored without pickling")


def decode(value: object, fetch: Callable[[str], torch.Tensor] | None = None) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor" and fetch:
        return fetch(content)
    if kind == "numbers":
        return torch.tensor(content[0], dtype=getattr(torch, content[1]))
    if kind == "dict":
        return {decode(key, fetch): decode(item, fetch) for key, item in content}
    if kind == "dtype":
        return getattr(torch, content)
    return _SEQUENCES[kind](decode(item, fetch) for item in content)


def save_tree(tree: object, path: Path) -> None:
    tensors: dict[str, torch.Tensor] = {}

    def store(tensor: torch.Tensor) -> str:
        key = str(len(tensors))
        tensors[key] = tensor.detach().to("cpu", copy=True).contiguous()
        return key

    structure = json.dumps(encode(tree, store))
    save_file(tensors, path, metadata={"tree": structure})


def load_tree(path: Path) -> Any:
    with safe_open(path, framework="pt") as file:
        return decode(json.loads(file.metadata()["tree"]), lambda key: file.get_tensor(key).clone())
