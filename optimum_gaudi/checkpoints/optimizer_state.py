"""Optimizer state in a form that any layout can read: by parameter name, in the original shapes.

Each rank writes a run of rows of every tensor through `torch.distributed.checkpoint`, as safetensors.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from .. import ranks
from ..sharding.layout import Layout, ShardedLayout
from ..sharding.pieces import Piece, chunk_span, local
from ..structure import unique_tensors
from ..tensors import dtype_name
from .trees import load_tree, save_tree

SHARDS = "optimizer_shards"
SETTINGS = "optimizer_settings.safetensors"

# Per parameter name, the optimizer's entries; and the parameter groups, with names for parameters.
State = dict[str, dict[str, Any]]
Groups = list[dict[str, Any]]


@dataclass
class _Rows:
    """One rank's rows of a tensor."""

    piece: Piece
    values: torch.Tensor

    @property
    def chunk(self) -> ChunkStorageMetadata:
        offsets = torch.Size([self.piece.span.start] + [0] * (self.values.ndim - 1))
        return ChunkStorageMetadata(offsets, self.values.shape)


class _SavePlanner(dcp.DefaultSavePlanner):
    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for key, rows in self.state_dict.items():
            data = TensorWriteData(rows.chunk, TensorProperties(rows.values.dtype), rows.piece.shape)
            items.append(WriteItem(MetadataIndex(key, rows.chunk.offsets), WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> torch.Tensor:
        return self.state_dict[index.fqn].values


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, wanted: dict[str, _Rows]) -> None:
        super().__init__()
        self.wanted = wanted

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        return self.wanted[index.fqn].values


def _own_rows(shape: torch.Size) -> Piece:
    return Piece(shape, chunk_span(shape[0], ranks.world_size(), ranks.rank()))


def _stored_as_is(layout: Layout, name: str) -> bool:
    """Whether every rank already holds the rows that it writes, so that nothing has to travel."""
    return isinstance(layout, ShardedLayout) and layout.plain_rows and name in layout.pieces


def _named_groups(model: nn.Module, optimizer: Any) -> Iterator[dict[str, torch.Tensor]]:
    names = {id(tensor): name for name, tensor in unique_tensors(model).items()}
    for group in optimizer.param_groups:
        yield {names[id(parameter)]: parameter for parameter in group["params"]}


def save_optimizer(model: nn.Module, optimizer: Any, layout: Layout, folder: Path, leader: bool) -> None:
    layout.settle(model)
    named = list(_named_groups(model, optimizer))
    parameters = {name: parameter for group in named for name, parameter in group.items()}
    small: State = {}
    dtypes: dict[str, dict[str, str]] = {}
    for name, parameter in parameters.items():
        for key, value in optimizer.state.get(parameter, {}).items():
            if isinstance(value, torch.Tensor) and value.ndim and value.shape == parameter.shape:
                dtypes.setdefault(name, {})[key] = dtype_name(value.dtype)
            else:
                small.setdefault(name, {})[key] = value
    # FSDP1 keeps no state on a rank whose piece of a parameter is empty.
    dtypes = {name: keys for theirs in ranks.exchange(dtypes) for name, keys in theirs.items()}
    small = _merge(small)
    shards = {}
    for name, keys in dtypes.items():
        parameter = parameters[name]
        rows = _own_rows(layout.shape(name, parameter))
        for key, dtype in keys.items():
            value = optimizer.state.get(parameter, {}).get(key)
            value = torch.zeros_like(parameter, dtype=getattr(torch, dtype)) if value is None else value
            if _stored_as_is(layout, name):
                values = local(value).cpu()
            else:
                values = rows.cut(layout.read(name, value)).to("cpu", copy=True)
            if values.numel():
                shards[f"{name}/{key}"] = _Rows(rows, values)
    with ranks.together():
        _write_shards(shards, folder / SHARDS)
        if leader:
            groups = [
                {**group, "params": list(names)} for group, names in zip(optimizer.param_groups, named, strict=True)
            ]
            settings = {"groups": groups, "small": small, "sharded": dtypes}
            save_tree(settings, folder / SETTINGS)


def _merge(small: State) -> State:
    """Add the counters that only other ranks have."""
    counters = {
        name: {key: [float(value), torch.is_tensor(value)] for key, value in entries.items() if _is_counter(value)}
        for name, entries in small.items()
    }
    for theirs in ranks.exchange(counters):
        for name, entries in theirs.items():
            small.setdefault(name, {key: torch.tensor(v) if tensor else int(v) for key, (v, tensor) in entries.items()})
    return small


def _is_counter(value: Any) -> bool:
    return isinstance(value, int) or (torch.is_tensor(value) and value.ndim == 0)


def _write_shards(shards: dict[str, _Rows], folder: Path) -> None:
    # Each rank writes alone, so one that fails cannot leave the others waiting in a collective.
    own = folder / str(ranks.rank())
    own.mkdir(parents=True)
    if shards:
        writer, planner = (
            dcp.HuggingFaceStorageWriter(str(own), save_distributed=True),
            _SavePlanner(flatten_state_dict=False),
        )
        planner.set_up_planner(shards, is_coordinator=True)
        writer.set_up_storage_writer(True)
        (plan,) = writer.prepare_global_plan([writer.prepare_local_plan(planner.create_local_plan())])
        writer.write_data(plan, planner).wait()
        (written,) = own.iterdir()
        written.rename(folder / f"rank-{ranks.rank():05}.safetensors")
    own.rmdir()


def reads_optimizer(model: nn.Module, optimizer: Any, layout: Layout, folder: Path) -> bool:
    """Whether `load_optimizer` is needed: for shards on either side, and for AdamW, whose kernel is per device."""
    if layout.sharded or (folder / SETTINGS).exists() or (folder / "optimizer.bin").exists():
        return True
    own = set(model.parameters()).issuperset(p for group in optimizer.param_groups for p in group["params"])
    return (
        own
        and type(getattr(optimizer, "optimizer", optimizer)) is torch.optim.AdamW
        and (folder / "optimizer.pt").exists()
    )


def load_optimizer(
    model: nn.Module, optimizer: Any, layout: Layout, folder: Path, decayed: list[str]
) -> Callable[[Any], Any]:
    """Returns a function that fits a saved list with one value per group, as schedulers keep, to this run's groups."""
    layout.settle(model)
    named = list(_named_groups(model, optimizer))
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
        new_groups.append({**group, **saved, **kept, "params": [index[name] for name in names]})
    entries = {index[name]: state[name] for name in parameters if name in state}
    optimizer.load_state_dict({"state": entries, "param_groups": new_groups})
    return lambda saved: [saved[i] for i in origins] if isinstance(saved, list) and len(saved) == len(groups) else saved


def _stock_order(model: nn.Module, parameters: dict[str, torch.Tensor], decayed: list[str]) -> list[str]:
    """The parameters as stock's two groups hold them. A 2D mesh splits these groups further."""
    decaying = set(decayed)
    return sorted((name for name in unique_tensors(model) if name in parameters), key=lambda name: name not in decaying)


def _read_shards(parameters: dict[str, torch.Tensor], layout: Layout, folder: Path) -> tuple[State, Groups]:
    with ranks.together():
        settings = load_tree(folder / SETTINGS)
        wanted = {}
        for name, parameter in parameters.items():
            for key, dtype in settings["sharded"].get(name, {}).items():
                piece = _own_rows(layout.shape(name, parameter))
                shape = piece.cut(torch.empty(piece.shape, device="meta")).shape
                wanted[f"{name}/{key}"] = _Rows(piece, torch.empty(shape, dtype=getattr(torch, dtype)))
        _read_rows({key: rows for key, rows in wanted.items() if rows.values.numel()}, folder / SHARDS)
    state = settings["small"]
    for full_key in list(wanted):
        rows, (name, _, key) = wanted.pop(full_key), full_key.rpartition("/")
        target = torch.zeros_like(parameters[name], dtype=rows.values.dtype)
        if _stored_as_is(layout, name):
            local(target).copy_(rows.values)
        else:
            alone = ranks.world_size() == 1
            layout.write(
                name, target, rows.values if alone else rows.piece.gather(rows.values, layout.device.torch_device)
            )
        state.setdefault(name, {})[key] = target
    return state, settings["groups"]


def _read_rows(wanted: dict[str, _Rows], folder: Path) -> None:
    reader = dcp.HuggingFaceStorageReader(str(folder))
    metadata, items = reader.read_metadata(), []
    stored = metadata.state_dict_metadata
    for key, rows in wanted.items():
        span = rows.piece.span
        chunks = stored[key].chunks if key in stored else []
        found = sum(max(0, min(span.stop, c.offsets[0] + c.sizes[0]) - max(span.start, c.offsets[0])) for c in chunks)
        if found != span.stop - span.start:
            raise ValueError(
                f"{folder} lacks rows of '{key}' that rank {ranks.rank()} needs. If each node saved its own part, "
                "resume on the same nodes, or copy all the rank files into this folder."
            )
        items += create_read_items_for_chunk_list(key, stored[key], [rows.chunk])
    reader.set_up_storage_reader(metadata, True)
    reader.read_data(dcp.LoadPlan(items), _LoadPlanner(wanted)).wait()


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
    state: State = {}
    for position, entries in saved["state"].items():
        name = names[position]
        for key, value in entries.items() if name in parameters else ():
            if torch.is_tensor(value) and value.ndim and value.shape == layout.shape(name, parameters[name]):
                target = torch.zeros_like(parameters[name], dtype=value.dtype)
                layout.write(name, target, value)
                value = target
            state.setdefault(name, {})[key] = value
    return state, [{**group, "params": [names[key] for key in group["params"]]} for group in saved["param_groups"]]
