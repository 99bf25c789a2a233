"""With no progress bar and no `set_step`, the warm-up follows the timestep that the model is given."""

import copy
import functools

import diffusers
import numpy as np
import pytest
import torch

import radial_attn
from radial_attn.adapters.diffusers.internals import progress_bar_owners
from tests import tiny
from tests.adapters.newer_cases import H3, case, minimax_h3, run
from tests.adapters.oracle import SPARSE, assert_same, expected, forward, generate, inputs_for
from tests.adapters.unknown_cases import SEARCHED, build, noise
from tests.released.freeze_pickles import UnknownModel

pytestmark = pytest.mark.filterwarnings("error:radial_attn", "ignore:radial_attn.*is not built in")
SMALL = {"frames": 2, "rows": 4, "columns": 4}
ADAPTIVE = {"pattern": "adaptive", "backend": "reference", "dense_layers": 0}


def schedule_of(model, handle):
    """A list that gets a letter for each forward of the model: `s` if it ran sparse, and `D` if it ran dense."""
    letters, last = [], [None]

    def note(*_):
        report, before = handle.report(), last[0]
        is_same_run = before is not None and report.calls > before.calls
        letters.append("s" if report.sparse_calls > (before.sparse_calls if is_same_run else 0) else "D")
        last[0] = report

    model.register_forward_hook(note)
    return letters


def call(model, timestep, **size):
    timestep = torch.as_tensor(timestep)
    inputs = {**inputs_for(model, **size), "timestep": timestep if timestep.dim() else timestep[None]}
    return model(**inputs, return_dict=False)[0]


@torch.no_grad()
def schedule(timesteps, model=None, **settings):
    model = model or tiny.wan_transformer()
    handle = radial_attn.apply(model, **settings)
    letters = schedule_of(model, handle)
    for timestep in timesteps:
        call(model, timestep, **SMALL)
    return "".join(letters), handle.report()


@torch.no_grad()
def test_a_bare_transformer_is_stock_in_the_presets_warm_up_and_masked_after_it():
    model = tiny.wan_transformer()
    dense, sparse = call(model, 900), expected(model)
    radial_attn.apply(model, backend="reference", block_size=64, dense_layers=0)
    assert torch.equal(call(model, 900), dense)
    assert_same(forward(model), sparse)


@pytest.mark.parametrize(
    ("settings", "timesteps", "want", "steps"),
    [
        ({"dense_steps": 2}, [999, 990, 980, 100], "DDss", 4),
        ({"dense_steps": 1}, [400, 200], "Ds", 2),
        ({"dense_steps": 0.25}, [1000, 875, 751, 750, 100], "DDDss", 5),
        ({"dense_steps": 0.25}, [400, 1], "ss", 2),
        ({"dense_steps": 0.25, "dense_last_steps": 0.25}, [1000, 750, 500, 250], "DssD", 4),
        ({"dense_steps": 1}, [900, 900, 500, 500], "DDss", 2),
        ({"dense_steps": 1}, [900, 500, 100, 900, 500], "DssDs", 2),
        ({"dense_steps": 1}, [900, 500, 600, 100], "DsDs", 2),
        ({"dense_steps": 0.25}, [[[0.0] * 16 + [t] * 16] for t in (900, 500)], "Ds", 2),
    ],
    ids=["count", "late count", "fraction", "late fraction", "last", "guidance", "rerun", "rise", "per token"],
)
def test_the_schedule_and_the_report(settings, timesteps, want, steps):
    letters, report = schedule(timesteps, **{**SPARSE, **settings})
    assert (letters, report.steps, report.notes) == (want, steps, ())


@torch.no_grad()
def test_the_warm_up_has_its_own_density():
    model = tiny.wan_transformer()
    handle = radial_attn.apply(model, **ADAPTIVE, dense_steps=0.25, density=0.2, warmup_density=0.6)
    followed = [call(model, timestep) for timestep in (900, 500)]
    assert handle.report().sparse_steps == 2
    for step, timestep in enumerate((900, 500)):
        handle.set_step(step, 2)
        assert torch.equal(call(model, timestep), followed[step])


def test_a_model_that_is_not_built_in_may_count_from_one():
    assert schedule([1.0, 0.8, 0.5], UnknownModel(tiny.wan_transformer()), **ADAPTIVE, dense_steps=0.25)[0] == "DDs"


def test_what_a_timestep_cannot_tell_is_said():
    with pytest.warns(UserWarning, match="dense_last_steps=1 is not applied"):
        assert schedule([900, 100], **{**SPARSE, "dense_steps": 1}, dense_last_steps=1)[0] == "Ds"
    assert "lower dense_steps" in str(schedule([900, 100], **{**SPARSE, "dense_steps": 12})[1])


def test_training_has_no_warm_up_and_a_frozen_model_is_not_training():
    model = tiny.wan_transformer()
    handle = radial_attn.apply(model, **{**SPARSE, "dense_steps": 1})
    letters = schedule_of(model, handle)
    with pytest.warns(UserWarning, match="dense_steps=0, as training should"):
        for timestep in (300, 950, 20):
            call(model, timestep, **SMALL)
    assert handle.report().sparse_calls == 6
    model.requires_grad_(False)
    for timestep in (950, 20):
        call(model, timestep, **SMALL)
    assert "".join(letters) == "sssDs"


@torch.no_grad()
def test_set_step_comes_before_the_timestep_and_a_pipelines_step_does_not_outlast_it():
    pipe = tiny.wan()
    handle = radial_attn.apply(pipe, **{**SPARSE, "dense_steps": 0.5})
    letters = schedule_of(pipe.transformer, handle)
    generate(pipe, guidance_scale=1.0, num_frames=1)
    call(pipe.transformer, 900, **SMALL)
    assert handle.report().calls == 2
    for step, timestep in enumerate((10, 900)):
        handle.set_step(step, 2)
        call(pipe.transformer, timestep, **SMALL)
    assert "".join(letters) == "DsDDs"


def published_mochi():
    pipe = tiny.mochi()
    pipe.scheduler = type(pipe.scheduler)(invert_sigmas=True)
    return pipe, functools.partial(generate, pipe, 4, height=32, width=32, num_frames=7, guidance_scale=1.0)


def cosmos(name):
    pipe, arguments, _ = case(name)
    arguments = {**arguments, "height": 32, "width": 32, "num_frames": 9, "guidance_scale": 1, "steps": 4}
    return pipe, functools.partial(run, pipe, **arguments)


def h3():
    pipe = minimax_h3()
    return pipe, functools.partial(run, pipe, 4, **{**H3, "height": 32, "width": 32})


@pytest.mark.parametrize(
    "make",
    [published_mochi, functools.partial(cosmos, "cosmos1"), functools.partial(cosmos, "cosmos2"), h3],
    ids=["mochi", "cosmos1", "cosmos2", "minimax-h3"],
)
def test_models_whose_timesteps_rise_or_have_another_scale(make):
    pipe, denoise = make()
    handle = radial_attn.apply(pipe.transformer, **{**SPARSE, "dense_steps": 0.02})
    letters = schedule_of(pipe.transformer, handle)
    denoise()
    assert (letters[0], letters[-1], handle.report().steps) == ("D", "s", 4)


def modular(blocks, name, scheduler, **config):
    pipe = blocks.init_pipeline()
    pipe.update_components(transformer=build(name, {**SEARCHED[name][0], **config}), scheduler=scheduler)
    return pipe


def helios(kind="", **arguments):
    """Two chunks."""
    from diffusers.modular_pipelines import helios

    blocks = getattr(helios, f"Helios{kind}AutoBlocks")().sub_blocks["denoise"].sub_blocks["text2video"]
    scheduler = diffusers.HeliosDMDScheduler if "Distilled" in kind else diffusers.HeliosScheduler
    pipe = modular(
        blocks,
        "HeliosTransformer3DModel",
        scheduler(**{"stages": 2, "stage_range": [0, 0.5, 1], "gamma": 0.3} if kind else {"stages": 1}),
    )
    text = dict.fromkeys(("prompt_embeds", "negative_prompt_embeds"), noise(4, tiny.WIDTH))
    size = {"height": 128, "width": 128, "num_frames": 98, "num_latent_frames_per_chunk": 13}
    return pipe, {**text, **size, "history_sizes": [4, 2, 1], "keep_first_frame": False, **arguments}


def kandinsky_s2v():
    """Two chunks."""
    from diffusers.modular_pipelines.kandinsky_s2v.denoise import KandinskyS2VChunkDenoiseStep

    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0)
    pipe = modular(KandinskyS2VChunkDenoiseStep(), "KandinskyS2VTransformer3DModel", scheduler, frame_buckets=(1, 1, 1))
    text = {"prompt_embeds": noise(4, tiny.WIDTH)[0], "pooled_prompt_embeds": noise(tiny.WIDTH)}
    text["text_rope_pos"] = torch.arange(4)
    return pipe, {
        **text,
        **{f"negative_{name}": value for name, value in text.items()},
        "num_inference_steps": 5,
        "num_chunks": 2,
        "num_latent_frames": 8,
        "latent_height": 8,
        "latent_width": 8,
        "audio_chunks": [noise(29, tiny.WIDTH)[0]] * 2,
        "memory": [noise(8, 8, 4)] * 3,
        "reference_hidden_states": noise(8, 8, 4),
        "visual_rope_pos": [torch.arange(size) for size in (8, 4, 4)],
        "reference_rope_pos": [torch.arange(size) for size in (1, 4, 4)],
    }


STAGES = {"pyramid_num_inference_steps_list": [2, 2]}
LOOPS = {
    "helios": (
        functools.partial(helios, num_inference_steps=4, sigmas=np.array([0.9996, 0.9992, 0.9, 0.5])),
        "DDssssDD" * 2,
    ),
    "pyramid": (functools.partial(helios, "Pyramid", **STAGES), "DDssssDD" * 2),
    "distilled": (functools.partial(helios, "PyramidDistilled", **STAGES, is_amplify_first_chunk=True), "DDsssssDDssD"),
    "kandinsky-s2v": (kandinsky_s2v, "DDssssDD" * 2),
}


@pytest.mark.parametrize("name", LOOPS)
def test_each_chunk_of_a_modular_loop_with_no_bar_has_its_share_of_dense_steps(name):
    make, want = LOOPS[name]
    pipe, arguments = make()
    with radial_attn.apply(pipe, **ADAPTIVE, dense_steps=0.25, dense_last_steps=1) as handle:
        other = copy.deepcopy(pipe)
        other.update_components(transformer=pipe.transformer)
        with radial_attn.apply(other, **ADAPTIVE, dense_steps=0) as others:
            letters = schedule_of(pipe.transformer, handle)
            pipe(**arguments)
    assert ("".join(letters), handle.report().steps, others.report().calls) == (want, 4, 0)
    assert not any("loop_step" in vars(block) for block in progress_bar_owners(pipe))
