"""Marks for tests that need a program that may not be installed."""

import shutil
from importlib.util import find_spec

import pytest

needs_mpi = pytest.mark.skipif(not shutil.which("mpirun"), reason="mpirun is not installed (Debian: openmpi-bin)")
needs_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="deepspeed is not installed")
