"""For tools that expect a setup script; the metadata is in pyproject.toml."""

from setuptools import setup

setup()
