"""The CPU and any other plain torch device. Other devices override what differs."""

from typing import Any

import psutil
import torch
from torch import nn

from ..fp8.emulation import Emulation
from ..fp8.engine import Engine
from ..fp8.recipe import Recipe


class Device:
    def __init__(self, args: Any) -> None:
        self.args = args
        # accelerate numbers CPU ranks' devices, which FSDP takes for a mismatch.
        self.torch_device: torch.device = torch.device("cpu") if args.device.type == "cpu" else args.device

    def describe(self) -> str:
        found_none = self.args.use_habana is None
        return f"{self.torch_device}" + (" (no HPU in use)" if found_none else "")

    def place(self, model: nn.Module) -> None:
        """Move a whole model to the device."""
        model.to(self.torch_device)

    def fp8_engine(self, recipe: Recipe) -> Engine:
        return Emulation(recipe, self.torch_device)

    def synchronize(self) -> None:
        torch.get_device_module(self.torch_device).synchronize()

    def memory(self) -> tuple[int, int, int]:
        """Bytes in use now, at the peak, and in all. On the CPU: of this process, and of the machine."""
        if self.torch_device.type == "cuda":
            total = torch.cuda.get_device_properties(self.torch_device).total_memory
            return torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated(), total
        resident = psutil.Process().memory_info().rss
        return resident, max(resident, _peak_resident()), psutil.virtual_memory().total


def _peak_resident() -> int:
    if psutil.WINDOWS:
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
