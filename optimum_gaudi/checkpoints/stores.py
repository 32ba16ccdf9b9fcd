"""The three ways in which a checkpoint holds weights and optimizer state. A layout names the one that it needs.

Where a method takes `stock`, that is stock Trainer's own way. A store calls it if it is right for that store.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .. import ranks
from ..layouts.base import Layout
from ..messages import warn_rank_zero
from ..overrides import override
from ..structure import has_adapters
from .background import Action, Snapshots
from .manifest import read_manifest
from .optimizer import SETTINGS, gather_optimizer, load_optimizer
from .staging import Staging
from .weights import load_extra_weights, load_weights, save_extra_weights, weight_files

OPTIMIZER, SCHEDULER = "optimizer.pt", "scheduler.pt"
Span = AbstractContextManager[None]
Names = Callable[[], list[str]]


@dataclass(frozen=True)
class Trained:
    """What a checkpoint holds the state of."""

    model: nn.Module
    wrapped: nn.Module  # by DDP or DeepSpeed
    optimizer: Optimizer
    scheduler: LRScheduler


class Store(ABC):
    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def save_model(self, gather_and_save: Action, stock: Action) -> None:
        gather_and_save()

    @abstractmethod
    def save_optimizer(
        self, trained: Trained, folder: Path, leader: bool, later: Snapshots | None, stock: Action
    ) -> None:
        """With the scheduler. `leader` is true on the ranks that write the files of which there is one.

        With `later`, the large files are left to its writes.
        """

    def writing_ahead(self, optimizer: Optimizer, staging: Staging, emptied: Span) -> Span:
        """Spans a save that blocks, on a leader. A store may write the optimizer while stock writes the model.

        Within `emptied`, stock writes an empty one.
        """
        return nullcontext()

    def check(self, folder: Path) -> None:
        """Refuse a checkpoint that this store cannot resume."""
        if _has_deepspeed_state(folder):
            raise _other_kind_of_run(folder, "with")
        if not (folder / SCHEDULER).exists():
            warn_rank_zero(f"{folder} holds the model only, so the optimizer and the schedule start afresh.")

    def load_model(self, model: nn.Module, folder: Path, stock: Action) -> None:
        stock()
        load_extra_weights(model, self.layout, folder)

    def load_optimizer(self, trained: Trained, folder: Path, decayed: Names, stock: Action) -> None:
        """With the scheduler. `decayed` names the parameters that have weight decay."""
        if not (folder / SCHEDULER).exists():
            stock()
            return
        regroup = load_optimizer(trained.model, trained.optimizer, self.layout, folder, decayed())
        schedule = torch.load(folder / SCHEDULER, weights_only=True)
        trained.scheduler.load_state_dict({key: regroup(value) for key, value in schedule.items()})


class WholeStore(Store):
    """Stock's own files."""

    def save_model(self, gather_and_save: Action, stock: Action) -> None:
        stock()

    def save_optimizer(
        self, trained: Trained, folder: Path, leader: bool, later: Snapshots | None, stock: Action
    ) -> None:
        save_extra_weights(trained.model, self.layout, folder, leader)
        on_device = trained.optimizer.state_dict  # the file must open on a machine with no card
        with override(trained.optimizer, "state_dict", lambda: {} if later else send_to_device(on_device(), "cpu")):
            stock()
        if later and leader:
            later.writes.append(partial(torch.save, later.tree(on_device()), folder / OPTIMIZER))

    @contextmanager
    def writing_ahead(self, optimizer: Optimizer, staging: Staging, emptied: Span) -> Iterator[None]:
        write = partial(torch.save, send_to_device(optimizer.state_dict(), "cpu"))  # it never seeks
        with staging.writing_meanwhile(OPTIMIZER, write), emptied:
            yield

    def load_model(self, model: nn.Module, folder: Path, stock: Action) -> None:
        # Stock's loading, as of transformers 5.27, skips the weights that `save_pretrained` renames.
        if ranks.broadcast_json("looking for weights", not has_adapters(model) and bool(weight_files(folder))):
            load_weights(model, self.layout, folder)
        else:
            super().load_model(model, folder, stock)

    def load_optimizer(self, trained: Trained, folder: Path, decayed: Names, stock: Action) -> None:
        from_fsdp = (folder / SETTINGS).exists() or (folder / "optimizer.bin").exists()
        # AdamW's file also names its kernel, and stock would take over the choice of another device.
        held = (parameter for group in trained.optimizer.param_groups for parameter in group["params"])
        adamw = type(getattr(trained.optimizer, "optimizer", trained.optimizer)) is AdamW
        if from_fsdp or (adamw and (folder / OPTIMIZER).exists() and set(held) <= set(trained.model.parameters())):
            super().load_optimizer(trained, folder, decayed, stock)
        else:
            stock()


class ShardStore(Store):
    """Whole weights, and optimizer state in rows that any number of ranks can read."""

    def save_optimizer(
        self, trained: Trained, folder: Path, leader: bool, later: Snapshots | None, stock: Action
    ) -> None:
        save_extra_weights(trained.model, self.layout, folder, leader)
        write = gather_optimizer(trained.model, trained.optimizer, self.layout, folder, leader, later)
        later.writes.append(write) if later else write()
        if leader:
            torch.save(trained.scheduler.state_dict(), folder / SCHEDULER)

    def load_model(self, model: nn.Module, folder: Path, stock: Action) -> None:
        load_weights(model, self.layout, folder)


class DeepSpeedStore(Store):
    """Whole weights, and the state that DeepSpeed writes and reads itself."""

    def save_optimizer(
        self, trained: Trained, folder: Path, leader: bool, later: Snapshots | None, stock: Action
    ) -> None:
        files = getattr(trained.wrapped, "checkpoint_engine", None)
        if not later or type(files).__name__ != "TorchCheckpointEngine":  # its other engines have their own ways
            stock()
            return
        save = files.save  # type: ignore[union-attr]

        def save_later(state_dict: dict[str, Any], path: str) -> None:
            again = (state_dict.get("module") or {}).items()  # ZeRO 1 and 2 save the weights a second time
            copied = {id(weight): later.weights[name] for name, weight in again if name in later.weights}
            later.writes.append(partial(save, later.tree(state_dict, copied), path))

        with override(files, "save", save_later):
            stock()

    def load_optimizer(self, trained: Trained, folder: Path, decayed: Names, stock: Action) -> None:
        stock()

    def check(self, folder: Path) -> None:
        if not _has_deepspeed_state(folder):
            raise _other_kind_of_run(folder, "without")
        plugin = self.layout.settings.deepspeed_plugin
        universal = plugin is not None and plugin.hf_ds_config.is_true("checkpoint.load_universal")
        saved_ranks = read_manifest(folder).get("ranks") or len(list(folder.glob("global_step*/*optim_states.pt")))
        if not universal and saved_ranks not in (0, ranks.world_size()):
            raise ValueError(
                f"{folder} holds DeepSpeed's state for {saved_ranks} ranks, and this job has {ranks.world_size()}. "
                f"Start {saved_ranks}, or convert it with `python -m deepspeed.checkpoint.ds_to_universal` and "
                'set "checkpoint": {"load_universal": true} in the DeepSpeed config.'
            )


def store_for(layout: Layout) -> Store:
    stores: dict[str, type[Store]] = {"whole": WholeStore, "shards": ShardStore, "deepspeed": DeepSpeedStore}
    return stores[layout.storage](layout)


def _has_deepspeed_state(folder: Path) -> bool:
    return any(folder.glob("global_step*"))


def _other_kind_of_run(folder: Path, with_or_without: str) -> ValueError:
    return ValueError(
        f"{folder} was saved {with_or_without} DeepSpeed's state, and only the same kind of run can read its "
        "optimizer. Resume it that way, or start a new run from its weights."
    )
