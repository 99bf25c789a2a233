"""For tools that look for a setup.py. The project's metadata is in pyproject.toml."""

from setuptools import setup

setup()
