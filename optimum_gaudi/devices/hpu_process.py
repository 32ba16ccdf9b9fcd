"""What a process on an HPU must settle before stock's arguments first use the card."""

import os
import sys
from functools import cache
from importlib import import_module

import torch
from accelerate.utils import is_deepspeed_available, parse_flag_from_env

from ..messages import warn_rank_zero


def acquire_card() -> None:
    """Take the card that stock would take, and explain the bridge's bare error if that fails."""
    import_module("habana_frameworks.torch.distributed.hccl").initialize_distributed_hpu()  # names a rank's card
    hpu = torch.get_device_module("hpu")
    if "HLS_MODULE_ID" not in os.environ:
        hpu.set_device(0)  # names the first visible card
    try:
        hpu.init()
    except RuntimeError as error:
        if "Device acquire failed" not in str(error):
            raise
        module, visible = (os.environ.get(name, "not set") for name in ("HLS_MODULE_ID", "HABANA_VISIBLE_MODULES"))
        raise RuntimeError(
            f"This process could not acquire a Gaudi card (HLS_MODULE_ID: {module}; HABANA_VISIBLE_MODULES: "
            f"{visible}). A card serves one process at a time. Find free cards with hl-smi, and set "
            "HABANA_VISIBLE_MODULES to their module ids, one for each rank on this machine, as in 4,5. Do not set "
            "HLS_MODULE_ID yourself. If the card is free, run gaudi-doctor."
        ) from error


def contain_deepspeed(deterministic: bool) -> None:
    """On Gaudi, importing DeepSpeed turns deterministic algorithms on, and accelerate imports it in every run.

    `deterministic` says that the run wants them anyway, as one with a DeepSpeed config does.
    """
    if not is_deepspeed_available():
        return
    contained = _import_deepspeed()
    if deterministic or parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
        if not torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(True)
    elif not contained and torch.are_deterministic_algorithms_enabled():  # the script may have asked for it too
        warn_rank_zero(
            "Deterministic algorithms are on, which may be slower. DeepSpeed turns them on when it is imported, and "
            "that happened before the training arguments were built. If you did not ask for them, call "
            "torch.use_deterministic_algorithms(False) just before you build the arguments."
        )


@cache
def _import_deepspeed() -> bool:
    """False if it is too late to see what the script had chosen."""
    if "deepspeed" in sys.modules:
        return False
    on, warn_only = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    import_module("deepspeed")
    torch.use_deterministic_algorithms(on, warn_only=warn_only)
    return True
