"""Modular pipelines, whose progress bars belong to blocks within them."""

import copy

import diffusers
import pytest
import torch

import radial_attn
from radial_attn import InputError
from radial_attn.adapters.diffusers.internals import progress_bar_owners
from radial_attn.adapters.diffusers.patch import patch_of
from tests import tiny, tiny_newer
from tests.adapters.newer_cases import H3, LTX, h3_grid, h3_references, minimax_h3, radial, run
from tests.adapters.oracle import SIZE, SPARSE, assert_same, layout, masked

pytestmark = pytest.mark.filterwarnings("error:radial_attn")
WARM_UP = {**SPARSE, "dense_steps": 1}


def modular(blocks, pipe):
    """With the components of a plain pipeline, and without the blocks that decode."""
    del blocks.sub_blocks["decode"]
    built = blocks.init_pipeline()
    built.update_components(**{name: part for name, part in pipe.components.items() if name in built.components})
    return built


def latents(pipe, **arguments):
    generator = torch.Generator().manual_seed(0)
    return pipe(prompt="a cat", num_inference_steps=2, generator=generator, output="latents", **arguments)


def test_wan_gets_its_steps_warm_up_and_report():
    pipe = modular(diffusers.WanBlocks(), tiny.wan())
    with masked(layout(), dense=lambda call: call < 4):
        want = latents(pipe, **SIZE)
    with radial_attn.apply(pipe, **WARM_UP) as handle:
        for _ in range(2):
            assert_same(latents(pipe, **SIZE), want)
            report = handle.report()
            assert (report.steps, report.sparse_steps, report.sparse_calls, report.dense_calls) == (2, 1, 4, 4)
    assert not any("progress_bar" in vars(block) for block in progress_bar_owners(pipe))


@pytest.mark.slow
def test_ltx2_gets_them_under_its_guidance():
    pipe = modular(diffusers.LTX2AutoBlocks(), tiny_newer.ltx2(later=True))
    handle = radial_attn.apply(pipe, **WARM_UP)
    latents(pipe, **{name: LTX[name] for name in ("height", "width", "num_frames", "max_sequence_length")})
    report = handle.report()
    assert (report.steps, report.sparse_steps) == (2, 1) and report.sparse_calls == report.dense_calls > 0


def test_minimax_h3_gets_them_for_either_transformer_even_if_that_is_loaded_later():
    pipe = minimax_h3()
    for_references, pipe.transformer_ref = pipe.transformer_ref, None
    with masked(radial(h3_grid(0)), dense=lambda call: call < 2):
        want = run(pipe, steps=2, **H3)
    with radial_attn.apply(pipe, **WARM_UP) as handle:
        assert_same(run(pipe, steps=2, **H3), want)
        pipe.update_components(transformer_ref=for_references)
        run(pipe, steps=3, **h3_references())
    report = handle.report()
    assert (report.model, report.steps, report.sparse_steps, report.sparse_calls) == ("minimax-h3", 3, 2, 4)
    assert patch_of(for_references) is None


def test_a_copy_of_the_blocks_brings_no_pipeline_and_a_copy_of_the_pipeline_has_its_own_steps():
    pipe = modular(diffusers.WanBlocks(), tiny.wan())
    handle = radial_attn.apply(pipe, **WARM_UP)
    (loop,) = progress_bar_owners(pipe.blocks)
    assert loop.progress_bar.__self__ is loop
    clone = copy.deepcopy(pipe)
    latents(clone, **SIZE)
    assert (patch_of(clone.transformer).runtime.report().sparse_steps, handle.report().calls) == (1, 0)


def test_a_pipeline_that_has_loaded_nothing_is_told_to():
    with pytest.raises(InputError, match="load_components"):
        radial_attn.apply(diffusers.WanBlocks().init_pipeline())
