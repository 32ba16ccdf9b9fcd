"""Finds Intel's PyTorch bridge (`habana_frameworks`) and its parts for the trials."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any
from unittest import SkipTest

import torch


def module(name: str) -> ModuleType:
    return import_module(f"habana_frameworks.torch.{name}")


def optional(module_name: str, name: str) -> Any:
    """A class or function that some releases lack. The trial that needs it is then skipped."""
    try:
        return getattr(module(module_name), name)
    except (ModuleNotFoundError, AttributeError) as error:
        raise SkipTest(f"this release has no {name} ({error})") from error


def hpu() -> ModuleType:
    """`torch.hpu`, which exists once the bridge is loaded."""
    return torch.get_device_module("hpu")


def count_cards() -> int | None:
    """Load the bridge and ask it, which claims no card. None if it is not installed."""
    if find_spec("habana_frameworks") is None:
        return None
    module("core")
    return hpu().device_count() if hpu().is_available() else 0


def mode() -> str:
    return "lazy" if module("utils.internal").is_lazy() else "eager"


def is_simulated() -> bool:
    return "simulated" in str(hpu().get_device_properties())


def skip_unless_mode(wanted: str, command: str = "gaudi-doctor") -> None:
    if mode() != wanted:
        raise SkipTest(f"{wanted} mode only: run PT_HPU_LAZY_MODE={int(wanted == 'lazy')} {command}")
