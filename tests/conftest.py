import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import interpreter

pytest.register_assert_rewrite("tests.contract")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
gc.set_threshold(100_000)  # by default, Python keeps walking the million objects of torch and diffusers

if not torch.cuda.is_available() and interpreter.works():
    interpreter.turn_on()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def overridden_arch(monkeypatch):
    """Under TRITON_OVERRIDE_ARCH=sm89 the portable kernels take an RTX card's path, on whatever GPU there is."""
    if arch := os.environ.get("TRITON_OVERRIDE_ARCH"):
        for module in ("backends.portable", "masks.adaptive.arrangement", "ops.summaries", "ops.recall"):
            monkeypatch.setattr(f"radial_attn.{module}.arch_of", lambda device: int(arch.removeprefix("sm")))


class RootIsNoPackage:
    """The `__init__.py` at the root is for ComfyUI. pytest would import it under the name of the clone's folder."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_collect_directory(self, path, parent):
        return pytest.Dir.from_parent(parent, path=path) if path == parent.config.rootpath else None


def pytest_configure(config):
    config.pluginmanager.register(RootIsNoPackage())  # a conftest's own hooks do not reach the folder above it


def pytest_collection_finish():
    gc.freeze()  # likewise for the calls of `gc.collect` that offloading and the tests make


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
