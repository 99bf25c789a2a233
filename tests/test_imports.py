"""The package imports torch late, and programs of earlier releases must not notice."""

import runpy
import subprocess
import sys

import pytest
import torch

import radial_attn


@pytest.mark.parametrize(
    "imports",
    ["import radial_attn, torch", "import torch, radial_attn", "from radial_attn import BlockLayout; import torch"],
)
def test_importing_the_package_registers_the_operators(imports):
    code = f"{imports}; ops = torch.ops.radial_attn; ops.sparse_attention, ops.refined_attention, ops.sampled_recall"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_torch_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.7.1+cu126"))
    with pytest.raises(ImportError, match=r"needs torch 2\.8 or later, not 2\.7\.1"):
        runpy.run_module("radial_attn.ops.__init__")


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'aply'"):
        radial_attn.aply  # noqa: B018


def test_the_lazy_names_are_listed():
    assert set(radial_attn.__all__) <= set(dir(radial_attn))
