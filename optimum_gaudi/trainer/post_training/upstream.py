"""All that we assume of TRL beyond its public methods, and the check that it still holds."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from packaging.version import Version
from torch import nn
from transformers import Trainer, TrainerCallback

from ... import ranks
from ...internals.names import check_names
from ...overrides import override

if TYPE_CHECKING:
    from datasets import Dataset

LOWEST = "1.16.0"  # the first whose head runs without Triton
_WITH_REFERENCE = """_get_cache_file_path _metrics _precompute_ref_logps _total_train_tokens _tp_size
    compute_ref_log_probs create_model_from_path prepare_deepspeed"""
# As `NAMES` in internals/names.py.
NAMES = {
    "trl.trainer.callbacks": "_sync_target_model sync_target_model",
    "trl.trainer.dpo_trainer": _WITH_REFERENCE,
    "trl.trainer.grpo_trainer": "_buffered_inputs _dist _generate _last_world_entropy _step prepare_deepspeed",
    "trl.trainer.kto_trainer": f"{_WITH_REFERENCE} _compute_kl_logps _prepare_dataset calculate_KL ref_KL_logps",
    "trl.trainer.sft_trainer": "_metrics _total_train_tokens",
}
Mix = Callable[[nn.Module, nn.Module, float], None]


def is_admitted() -> bool:
    """Whether the installed TRL is new enough to have been tested."""
    return Version(version("trl")).release >= Version(LOWEST).release


def check_private_names() -> None:
    """A class that was mixed by hand with an older TRL goes without what that lacks."""
    if is_admitted():
        check_names({module: names for module, names in NAMES.items() if module in sys.modules})


def count_tokens_once(trainer: Trainer) -> None:
    """TRL asks accelerate how many ranks share a batch, which does not know of our tensor parallelism."""
    if "_tp_size" in vars(trainer):
        vars(trainer)["_tp_size"] = trainer.get_tp_size()


def share_cache_folder(dataset: "Dataset") -> None:
    """For a data set in memory each process has a folder of its own, but TRL writes its file on rank 0 only."""

    def first_path(fingerprint: str) -> str:
        del vars(dataset)["_get_cache_file_path"]
        return ranks.broadcast_json("caching the reference's numbers", dataset._get_cache_file_path(fingerprint))

    if hasattr(dataset, "_get_cache_file_path") and not dataset.cache_files:
        vars(dataset)["_get_cache_file_path"] = first_path


def mixing_of(callback: TrainerCallback) -> Mix | None:
    """How `sync_ref_model`'s callback moves one model's weights towards another's."""
    return getattr(callback, "_sync_target_model", None)


# Roll-outs


def roll_out_length(trainer: Trainer) -> int:
    """The micro-batches that train on one roll-out, or 0 for a trainer that has none."""
    if "_buffered_inputs" not in vars(trainer):
        return 0
    return getattr(trainer.args, "steps_per_generation", 0) * getattr(trainer, "num_iterations", 1)


def roll_out(trainer: Trainer) -> tuple[int, object]:
    """The micro-batches so far, and the batches of the latest roll-out."""
    return vars(trainer)["_step"], vars(trainer)["_buffered_inputs"]


def set_roll_out(trainer: Trainer, micro_batches: int, batches: object) -> None:
    vars(trainer).update(_step=micro_batches, _buffered_inputs=batches)


def leaving_fsdp1_weights(trainer: Trainer) -> AbstractContextManager[None]:
    """TRL would gather the root's for a roll-out, in another dtype than a forward pass has."""
    return override(vars(trainer)["_dist"], "fsdp_version", None) if "_dist" in vars(trainer) else nullcontext()


# State


def counters(trainer: Trainer) -> dict[str, float]:
    """Those that are the same on every rank."""
    own = vars(trainer)
    adaptive = ("entropy_coef", "_last_world_entropy") if own.get("use_adaptive_entropy") else ()
    return {name: own[name] for name in ("_total_train_tokens", *adaptive) if name in own}


def tokens_seen(trainer: Trainer) -> int:
    return vars(trainer)["_total_train_tokens"]


def set_tokens_seen(trainer: Trainer, tokens: int) -> None:
    vars(trainer)["_total_train_tokens"] = tokens


def pending_metrics(trainer: Trainer) -> dict[str, Any]:
    """The values since the last log, in TRL's own table."""
    return vars(trainer).get("_metrics", {}).get("train", {})
