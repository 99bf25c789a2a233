import dataclasses
import functools
import shutil
from pathlib import Path

import accelerate
import diffusers
import huggingface_hub.constants
import pytest

from radial_attn.adapters.diffusers.model_tree import transformers_of
from radial_attn.generation.options import Offload
from radial_attn.generation.request import job
from tests.cli.conftest import captioned_clips, cli, finetune, generate, media, offline, saved  # noqa: F401
from tests.published import PUBLISHED, cache_stand_in


@pytest.fixture(scope="session")
def hub_cache(tmp_path_factory):
    cache = tmp_path_factory.mktemp("hub")
    return cache, functools.cache(lambda name: cache_stand_in(PUBLISHED[name], cache))


@pytest.fixture
def stand_in(hub_cache, monkeypatch):
    """The folder of a preset's stand-in, which the Hub's client also finds under the preset's repository."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(hub_cache[0]))
    return hub_cache[1]


@pytest.fixture
def copy_of(stand_in, tmp_path):
    return lambda name: Path(shutil.copytree(stand_in(name), tmp_path / "model"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, offload_anywhere):
    return request.param


@pytest.fixture
def offload_anywhere(monkeypatch):
    """Lets offloading through on a CPU, where its hooks run though nothing moves."""
    choose, sequential = job.choose_placement, diffusers.DiffusionPipeline.enable_sequential_cpu_offload

    def with_any_offload(name, dtype, offload, ranks):
        return dataclasses.replace(choose(name, dtype, Offload.none, ranks), offload=offload)

    monkeypatch.setattr(job, "choose_placement", with_any_offload)
    # diffusers names the device "cpu:0", on which accelerate fails.
    monkeypatch.setattr(
        diffusers.DiffusionPipeline,
        "enable_sequential_cpu_offload",
        lambda pipe, device: (
            sequential(pipe, device=device)
            if device.type == "cuda"
            else [accelerate.cpu_offload(model, device) for model in transformers_of(pipe)]
        ),
    )
