"""TRL's options that do not go with ours, or that make several ranks differ from one process."""

from typing import TYPE_CHECKING

from transformers import TrainingArguments

from ... import ranks
from ...messages import warn_rank_zero

if TYPE_CHECKING:
    from ..mixin import GaudiTrainerMixin

# These compare a batch's rows, or average over its tokens, and TRL does so on each rank alone.
_PER_RANK_LOSSES = ("aot", "aot_unpaired", "sft", "bnpo")
_PER_RANK_TERMS = ("entropy_coef", "use_adaptive_entropy", "aux_loss_enabled")


def settle_options(args: TrainingArguments) -> None:
    """Before TRL's constructor acts on them."""
    if getattr(args, "fp8", False) and getattr(args, "precompute_ref_log_probs", False):
        vars(args)["precompute_ref_log_probs"] = False
        warn_rank_zero(
            "precompute_ref_log_probs=True is turned off, since with fp8=True the reference must round as the policy "
            "does at each step. That takes a reference model in memory, unless you train adapters. To precompute, set "
            "fp8=False."
        )


def batch_statistics(trainer: "GaudiTrainerMixin") -> list[str]:
    """The options in use whose loss depends on which rows share a batch."""
    chosen = getattr(trainer.args, "loss_type", None) or []
    local = [
        f"loss_type={name}" for name in _PER_RANK_LOSSES if name in ([chosen] if isinstance(chosen, str) else chosen)
    ]
    return local + [name for name in _PER_RANK_TERMS if getattr(trainer, name, None)]


def check_options(trainer: "GaudiTrainerMixin") -> None:
    if (size := trainer.get_tp_size()) > 1 and hasattr(trainer, "reward_funcs"):
        option = "context_parallel_size" if trainer.args.context_parallel_size > 1 else "tensor_parallel_size"
        raise ValueError(
            f"{option}={size} cannot be used with {type(trainer).__name__}: TRL has each rank draw "
            "completions of its own, but these ranks share one batch. Use fsdp=True alone."
        )
    if (local := batch_statistics(trainer)) and ranks.world_size() > size:
        warn_rank_zero(
            f"With {' and '.join(local)}, TRL takes a statistic of each rank's rows, so the result differs from that "
            "of one process with the same global batch. Train on one rank if that matters."
        )
