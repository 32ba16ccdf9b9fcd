"""The CPU, and any accelerator that plain torch drives, such as a CUDA GPU."""

import psutil
import torch
from transformers.utils import is_torch_hpu_available

from .base import Device, Memory


class Host(Device):
    runs_hub_kernels = True

    def describe(self) -> str:
        return f"{self.torch_device}" + ("" if is_torch_hpu_available() else " (no HPU found)")

    def synchronize(self) -> None:
        torch.get_device_module(self.torch_device).synchronize()

    def memory(self) -> Memory:
        if self.torch_device.type != "cuda":
            return process_memory()
        total = torch.cuda.get_device_properties(self.torch_device).total_memory
        return Memory(torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated(), total)


def process_memory() -> Memory:
    """The use is this process's, and the total is the machine's."""
    import resource  # Windows has none

    resident = psutil.Process().memory_info().rss
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
    return Memory(resident, max(resident, peak), psutil.virtual_memory().total)
