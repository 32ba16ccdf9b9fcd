"""The three programs that start ranks, and marks for tests that need one that may not be installed."""

import shutil
from importlib.util import find_spec

import pytest

FLAGS = {"torchrun": [], "mpirun": ["--use_mpi"], "deepspeed": ["--use_deepspeed"]}
_FOUND = {"torchrun": True, "mpirun": shutil.which("mpirun"), "deepspeed": find_spec("deepspeed")}
INSTALLED = [starter for starter, found in _FOUND.items() if found]

needs_mpi = pytest.mark.skipif("mpirun" not in INSTALLED, reason="mpirun is not installed (Debian: openmpi-bin)")
needs_deepspeed = pytest.mark.skipif("deepspeed" not in INSTALLED, reason="deepspeed is not installed")


def under(quick, slow=()):
    """Run a test once per `starter`. One supervisor serves all three, and mpirun is the one that starts fastest."""
    needs = {"torchrun": [], "mpirun": [needs_mpi], "deepspeed": [needs_deepspeed]}
    cases = [pytest.param(starter, marks=needs[starter]) for starter in quick]
    cases += [pytest.param(starter, marks=[*needs[starter], pytest.mark.slow]) for starter in slow]
    return pytest.mark.parametrize("starter", cases)
