"""Host tensors that do not count against a rank's memory."""

import ctypes
import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from huggingface_hub.constants import HF_HOME
from torch import nn

from ..messages import warn_rank_zero
from ..overrides import environment

_SMALL = 1 << 16  # bytes; not worth a file
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h


def untouched_zeros(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    """Zeros whose pages exist only once they are written to."""
    if shape.numel() == 0:
        return torch.zeros(shape, dtype=dtype)
    pages = mmap.mmap(-1, shape.numel() * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def is_private(tensor: torch.Tensor) -> bool:
    """Whether a tensor is in the process's own memory. One that maps a file cannot be resized."""
    return tensor.is_cpu and tensor.untyped_storage().resizable()


@contextmanager
def releasing_freed_memory() -> Iterator[None]:
    """glibc keeps freed blocks of up to 32 MiB, which over a model's tensors adds up to more than a shard."""
    process = ctypes.CDLL(None)
    mallopt = getattr(process, "mallopt", None) if "MALLOC_MMAP_THRESHOLD_" not in os.environ else None
    if mallopt is not None:
        mallopt(_MMAP_THRESHOLD, _SMALL)
    try:
        yield
    finally:
        if mallopt is not None:  # the values that glibc settles on by itself
            mallopt(_MMAP_THRESHOLD, 32 << 20)
            mallopt(_TRIM_THRESHOLD, 64 << 20)
        if hasattr(process, "MallocExtension_ReleaseFreeMemory"):  # tcmalloc, as in Intel's image, ignores mallopt
            process.MallocExtension_ReleaseFreeMemory()


class Scratch:
    """Moves tensors into nameless files, which the system can page out and which vanish with their tensors."""

    def __init__(self, folder: str | Path) -> None:
        self.folder, self.full = Path(folder), False

    def spill(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.full or tensor.nbytes < _SMALL:
            return tensor
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self.folder, prefix=".scratch-") as file:
                if hasattr(os, "posix_fallocate"):  # a full disk must fail here, not as a bus error below
                    os.posix_fallocate(file.fileno(), 0, tensor.nbytes)
                mapped = torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype)
        except OSError as error:
            self.full = True
            warn_rank_zero(
                f"No scratch file could be written in {self.folder} ({error.strerror}), so the weights stay in rank "
                "0's memory. Make room there, or set OPTIMUM_GAUDI_SCRATCH to a folder that has room for the model."
            )
            return tensor
        return mapped.view(tensor.shape).copy_(tensor)


def scratch(default_folder: str | Path = HF_HOME) -> Scratch:
    return Scratch(os.environ.get("OPTIMUM_GAUDI_SCRATCH") or default_folder)


@contextmanager
def loading_into_files() -> Iterator[None]:
    """While `from_pretrained` runs, each weight that it has to convert or fuse goes on into a scratch file."""
    files = scratch()

    def spill(module: nn.Module, name: str, weight: nn.Parameter | None) -> None:
        if weight is not None and is_private(weight):
            weight.data = files.spill(weight.data)

    # The loader's threads would run ahead and convert everything at once.
    with (
        nn.modules.module.register_module_parameter_registration_hook(spill),
        environment("HF_DEACTIVATE_ASYNC_LOAD", "1"),
        releasing_freed_memory(),
    ):
        yield
