"""A run that follows an interrupted one starts with an empty step cache."""

import numpy as np
import pytest
import torch

import radial_attn
from radial_attn.generation.options import Options
from radial_attn.generation.ranks import Ranks
from radial_attn.generation.request.job import make_job
from radial_attn.generation.run.pipeline import load_pipeline
from radial_attn.generation.run.render import render
from tests import tiny
from tests.adapters.features import first_block_cache, in_call
from tests.adapters.oracle import SPARSE, generate


def interrupt():
    raise KeyboardInterrupt


def job_of(height):
    options = Options.of(step_cache=1, height=height, width=32, frames=5, steps=3, device="cpu", **SPARSE)
    return make_job(options, Ranks())


@pytest.mark.parametrize("height", [32, 64], ids=["the same size", "another size"])
def test_the_commands_recover(height):
    job = job_of(32)
    pipe = load_pipeline(job)
    radial_attn.apply(pipe, **vars(job.settings))
    want = render(pipe, job, "a red ball", 0).frames
    in_call(pipe.transformer, 3, interrupt)
    with pytest.raises(KeyboardInterrupt):
        render(pipe, job_of(height), "a green square", 0)
    assert np.array_equal(render(pipe, job, "a red ball", 0).frames, want)


def test_your_own_cache_recovers_as_the_manual_says():
    pipe = tiny.wan()
    first_block_cache(pipe)
    radial_attn.apply(pipe, **SPARSE)
    want = generate(pipe, num_frames=5)
    in_call(pipe.transformer, 3, interrupt)
    with pytest.raises(KeyboardInterrupt):
        generate(pipe, num_frames=9)
    pipe.maybe_free_model_hooks()
    assert torch.equal(generate(pipe, num_frames=5), want)
