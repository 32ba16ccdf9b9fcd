"""Compiles the C++ half once per torch version and source text."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).parent / "csrc"


def _compiler():
    return os.environ.get("CXX", "c++")


def unavailable_reason() -> str | None:
    if sys.platform != "linux":
        return f"the simulated HPU builds on Linux only, and this is {sys.platform}"
    if shutil.which(_compiler()) is None:
        return f"the simulated HPU needs a C++ compiler, and {_compiler()!r} was not found: install g++ or set CXX"
    return None


def library() -> Path:
    """The shared library, built now unless it is cached."""
    import torch

    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sorted(SOURCES.iterdir()))).hexdigest()
    cache = Path(os.environ.get("HPUSIM_BUILD") or Path.home() / ".cache" / "hpusim")
    target = cache / f"hpusim-{torch.__version__}-{digest[:16]}.so"
    if not target.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with target.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # the kernel releases it if this process dies
            if not target.exists():
                _compile(target, Path(torch.__file__).parent, int(torch.compiled_with_cxx11_abi()))
    return target


def _compile(target, torch_folder, abi):
    if reason := unavailable_reason():
        raise RuntimeError(reason)
    unfinished = target.with_suffix(f".{os.getpid()}.part")
    command = [_compiler(), str(SOURCES / "unity.cpp"), "-o", str(unfinished), "-std=c++20", "-O1", "-shared", "-fPIC"]
    command += [f"-D_GLIBCXX_USE_CXX11_ABI={abi}", "-isystem", str(torch_folder / "include")]
    command += [f"-L{torch_folder / 'lib'}", "-lc10", "-ltorch_cpu"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"The simulated HPU did not compile:\n{result.stderr[-6000:]}")
    unfinished.replace(target)
