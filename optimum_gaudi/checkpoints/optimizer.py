"""Optimizer state in a form that any layout can read: by parameter name, in the original shapes.

Each rank writes its even share of every tensor's rows into one safetensors file. The metadata gives each share's
offset, in the form that `torch.distributed.checkpoint` can read.
"""

import json
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn
from torch.optim import Optimizer

from .. import ranks
from ..layouts.base import Layout
from ..layouts.optimizers import layers_like
from ..layouts.pieces import Piece, chunk_span
from ..structure import unique_tensors
from ..tensors import dtype_name
from .background import Action, Snapshots
from .trees import decode, encode, load_tree, save_tree

SHARDS = "optimizer_shards"
SETTINGS = "optimizer_settings.safetensors"
_OFFSETS = "DCP_SHARDING_INFO"

# Per parameter name, the optimizer's entries; and the parameter groups, with names for parameters.
State = dict[str, dict[str, Any]]
Groups = list[dict[str, Any]]


def _own_rows(shape: torch.Size) -> Piece:
    return Piece(shape, chunk_span(shape[0], ranks.world_size(), ranks.rank()))


def _named_groups(model: nn.Module, optimizer: Optimizer) -> list[dict[str, torch.Tensor]]:
    names = {id(tensor): name for name, tensor in unique_tensors(model).items()}
    return [{names[id(parameter)]: parameter for parameter in group["params"]} for group in optimizer.param_groups]


def gather_optimizer(
    model: nn.Module, optimizer: Optimizer, layout: Layout, folder: Path, leader: bool, snapshots: Snapshots | None
) -> Action:
    """On all ranks. What is returned writes this rank's files; with `snapshots`, from a copy."""
    layout.reshard(model)
    named = _named_groups(model, optimizer)
    parameters = {name: parameter for group in named for name, parameter in group.items()}
    # FSDP1 does not step a parameter on a rank whose piece of it is empty, so that rank's entries mean nothing.
    parts = {name: _split(optimizer.state.get(p, {}), p) for name, p in parameters.items() if p.numel()}
    own = {name: {key: dtype_name(value.dtype) for key, value in large.items()} for name, (large, _) in parts.items()}
    everyones = ranks.all_gather_json("optimizer dtypes", own)
    dtypes = {name: keys for theirs in everyones for name, keys in theirs.items() if keys}
    small = {name: rest for name, (_, rest) in parts.items() if rest}
    missed = {name: rest for name, rest in small.items() if any(name not in theirs for theirs in everyones)}
    for theirs in ranks.all_gather_json("optimizer counters", encode(missed)):
        small = decode(theirs) | small
    shards, offsets, shared = {}, {}, _shared(optimizer.state_dict())
    for name, keys in dtypes.items():
        parameter = parameters[name]
        rows = _own_rows(layout.full_shape(name, parameter))
        for key, dtype in keys.items():
            value = parts[name][0].get(key) if name in parts else None
            value = torch.zeros_like(parameter, dtype=getattr(torch, dtype)) if value is None else value
            if (values := layout.gather_rows(name, value, rows)).numel():
                shards[f"{name}/{key}"] = snapshots.tensor(values) if snapshots else values.cpu().contiguous()
                offsets[f"{name}/{key}"] = {"saved_offsets": [rows.span.start] + [0] * (values.ndim - 1)}
    groups = [group | {"params": list(names)} for group, names in zip(optimizer.param_groups, named, strict=True)]
    settings = {"groups": groups, "small": small | shared, "sharded": dtypes} if leader else None
    return partial(_write, folder, shards, offsets, snapshots.tree(settings) if snapshots else settings)


def _write(folder: Path, shards: dict[str, torch.Tensor], offsets: object, settings: object) -> None:
    with ranks.together("writing the optimizer"):
        (folder / SHARDS).mkdir(exist_ok=True)
        if shards:
            metadata = {_OFFSETS: json.dumps(offsets), "DCP_VERSION": "1.0", "format": "pt"}
            save_file(shards, folder / SHARDS / f"rank-{ranks.rank():05}.safetensors", metadata)
        if settings:
            save_tree(settings, folder / SETTINGS)


def _shared(saved: dict[str, Any]) -> State:
    """The counters that belong to no parameter, under two names that no parameter can have."""

    def counters(entries: dict[str, object]) -> dict[str, object]:
        named = {key: value for key, value in entries.items() if isinstance(key, str)}
        return {key: v for key, v in named.items() if isinstance(v, int | float) or getattr(v, "ndim", None) == 0}

    return {".state": counters(saved.get("state", {})), ".beside": counters(saved)}


def _split(entries: dict[str, object], parameter: torch.Tensor) -> tuple[dict[str, torch.Tensor], dict[str, object]]:
    """The tensors that are laid out like the parameter, and the rest. Several under one key become `key[0]` and on."""
    large, rest = {}, {}
    for key, value in entries.items():
        layers = layers_like(value, parameter)
        if not layers:
            rest[key] = value
        elif layers[0] is value:
            large[key] = layers[0]
        else:
            large |= {f"{key}[{index}]": layer for index, layer in enumerate(layers)}
            rest[key] = type(value)([None] * len(layers)) if isinstance(value, list | tuple | deque) else None
    return large, rest


def _join(entries: dict[str, Any]) -> None:
    """The reverse of `_split`, on both of its results in one dict."""
    for key in [key for key in entries if f"{key}[0]" in entries]:
        count = sum(f"{key}[{index}]" in entries for index in range(len(entries)))
        layers = [entries.pop(f"{key}[{index}]") for index in range(count)]
        entries[key] = torch.stack(layers) if entries[key] is None else type(entries[key])(layers)


def load_optimizer(
    model: nn.Module, optimizer: Optimizer, layout: Layout, folder: Path, decayed: list[str]
) -> Callable[[object], object]:
    """Returns a function that fits a saved list with one value per group, as schedulers keep, to this run's groups."""
    layout.reshard(model)
    named = _named_groups(model, optimizer)
    parameters = {name: parameter for group in named for name, parameter in group.items()}
    if (folder / SETTINGS).exists():
        state, groups = _read_shards(parameters, layout, folder)
    else:
        state, groups = _read_stock(named, _stock_order(model, parameters, decayed), layout, folder)
    saved_group = {name: position for position, group in enumerate(groups) for name in group["params"]}
    if missing := [name for name in parameters if name not in saved_group]:
        raise ValueError(
            f"'{missing[0]}' is trained now, but the optimizer in {folder} has no entry for it. Train the same "
            "parameters, or start a new run from the checkpoint's weights."
        )
    index = {name: position for position, name in enumerate(parameters)}
    new_groups, origins = [], []
    for position, (group, names) in enumerate(zip(optimizer.param_groups, named, strict=True)):
        origins.append(saved_group[next(iter(names))] if names else min(position, len(groups) - 1))
        saved = groups[origins[-1]]
        # How the update is computed is this run's choice: the checkpoint may come from another device.
        kept = {key: group[key] for key in ("fused", "foreach", "capturable") if key in group}
        new_groups.append(group | saved | kept | {"params": [index[name] for name in names]})
    entries = {index[name]: state[name] for name in parameters if name in state}
    optimizer.load_state_dict(
        {"state": entries | state.get(".state", {}), "param_groups": new_groups} | state.get(".beside", {})
    )

    def regroup(saved: object) -> object:
        return [saved[origin] for origin in origins] if isinstance(saved, list) and len(saved) == len(groups) else saved

    return regroup


def _stock_order(model: nn.Module, parameters: dict[str, torch.Tensor], decayed: list[str]) -> list[str]:
    """The parameters as stock's two groups hold them. A 2D mesh splits these groups further."""
    decaying = set(decayed)
    return sorted((name for name in unique_tensors(model) if name in parameters), key=lambda name: name not in decaying)


def _read_shards(parameters: dict[str, torch.Tensor], layout: Layout, folder: Path) -> tuple[State, Groups]:
    with ranks.together("reading the optimizer"):
        settings = load_tree(folder / SETTINGS)
        rows, wanted = {}, {}
        for name in filter(settings["sharded"].__contains__, parameters):
            own = _own_rows(layout.full_shape(name, parameters[name]))
            shape = (own.span.stop - own.span.start, *own.shape[1:])
            for key, dtype in settings["sharded"][name].items():
                rows[f"{name}/{key}"], wanted[f"{name}/{key}"] = own, torch.empty(shape, dtype=getattr(torch, dtype))
        _read_rows(rows, wanted, folder / SHARDS)
    state = settings["small"]
    for full_key, own in rows.items():
        values, (name, _, key) = wanted.pop(full_key), full_key.rpartition("/")
        state.setdefault(name, {})[key] = target = torch.zeros_like(parameters[name], dtype=values.dtype)
        layout.load_rows(name, target, own, values)
    for entries in state.values():
        _join(entries)
    return state, settings["groups"]


def _read_rows(rows: dict[str, Piece], wanted: dict[str, torch.Tensor], folder: Path) -> None:
    """Fill `wanted` from whichever files hold those rows. Another number of ranks may have written them."""
    lacking = {key: len(values) for key, values in wanted.items() if values.numel()}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, framework="pt") as file:
            offsets = json.loads(file.metadata()[_OFFSETS])
            for key in offsets.keys() & lacking.keys():
                stored, first, span = file.get_slice(key), offsets[key]["saved_offsets"][0], rows[key].span
                start, stop = max(span.start, first), min(span.stop, first + stored.get_shape()[0])
                if start < stop:
                    wanted[key][start - span.start : stop - span.start] = stored[start - first : stop - first]
                    lacking[key] -= stop - start
    if incomplete := [key for key, number in lacking.items() if number]:
        raise ValueError(
            f"{folder} lacks rows of '{incomplete[0]}' that rank {ranks.rank()} needs. If each node saved its own "
            "part, resume on the same nodes, or copy all the rank files into this folder."
        )


def _read_stock(
    named: list[dict[str, torch.Tensor]], stock_order: list[str], layout: Layout, folder: Path
) -> tuple[State, Groups]:
    """Stock Trainer's file: keyed by position, or by name if it came from FSDP."""
    path = next(path for path in (folder / "optimizer.pt", folder / "optimizer.bin") if path.exists())
    saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    parameters = {name: parameter for group in named for name, parameter in group.items()}
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    by_name = all(isinstance(key, str) for key in keys)
    if not by_name and len(keys) != len(parameters):
        raise ValueError(
            f"{path} has {len(keys)} parameters, and this run trains {len(parameters)}. Train the same parameters, "
            "or start a new run from the checkpoint's weights."
        )
    in_order = list(parameters) if len(named) == len(saved["param_groups"]) else stock_order
    names = dict(zip(keys, keys if by_name else in_order, strict=True))
    held = {names[key]: entries for key, entries in saved["state"].items() if names.get(key) in parameters}
    state = {
        name: {key: _cut(value, name, parameters[name], layout) for key, value in entries.items()}
        for name, entries in held.items()
    }
    groups = [{**group, "params": [names[key] for key in group["params"]]} for group in saved["param_groups"]]
    return state | _shared(saved), groups


def _cut(value: object, name: str, parameter: torch.Tensor, layout: Layout) -> object:
    """This rank's piece of a parameter's whole state."""
    if isinstance(value, dict):
        return {key: _cut(item, name, parameter, layout) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return type(value)(_cut(item, name, parameter, layout) for item in value)
    layers = layers_like(value, torch.empty(layout.full_shape(name, parameter), device="meta"))
    pieces = [torch.zeros_like(parameter, dtype=layer.dtype) for layer in layers]
    for piece, layer in zip(pieces, layers, strict=True):
        layout.load_full(name, piece, layer)
    return value if not layers else pieces[0] if layers[0] is value else torch.stack(pieces)
