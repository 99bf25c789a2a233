"""The package imports each public name, and torch, on first use."""

import runpy
import subprocess
import sys
from importlib import import_module

import pytest
import torch

import radial_attn


def test_a_public_name_loads_on_first_use_and_is_then_cached():
    code = """
import sys, radial_attn
assert "torch" not in sys.modules and "sparse_attention" not in vars(radial_attn)
assert radial_attn.sparse_attention is vars(radial_attn)["sparse_attention"]
sys.modules["torch"].ops.radial_attn.sparse_attention
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_torch_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.7.1+cu126"))
    with pytest.raises(ImportError, match=r"needs torch 2\.8 or later, not 2\.7\.1"):
        runpy.run_module("radial_attn.ops.__init__")


@pytest.mark.parametrize("package", ["", ".adapters", ".generation", ".training"])
def test_an_unknown_name_is_an_attribute_error(package):
    module = import_module(f"radial_attn{package}")
    assert all(hasattr(module, name) for name in module.__all__)
    with pytest.raises(AttributeError, match="no attribute 'aply'"):
        module.aply  # noqa: B018


def test_the_lazy_names_are_listed():
    assert set(radial_attn.__all__) <= set(dir(radial_attn))
