"""The later families' pipelines, from prompt to latents, against stock attention under the same mask."""

from types import SimpleNamespace

import diffusers
import pytest
import torch
from torch._dynamo.utils import counters

import radial_attn
from radial_attn import InputError, TokenGrid
from radial_attn.families import family_of
from radial_attn.runtime import runtime
from tests import tiny, tiny_newer
from tests.adapters.cases import PICTURE
from tests.adapters.newer_cases import H3, KANDINSKY, NEWER_CASES, PLAIN, case, minimax_h3, radial, run
from tests.adapters.oracle import ADAPTIVE, FRAME, SPARSE, adapted, assert_same, distance, masked, untimed

pytestmark = pytest.mark.filterwarnings("error:radial_attn")


FIRST_OF_A_KIND = ("ltx2.3", "kandinsky5", "kandinsky6", "minimax-h3", "skyreels", "cosmos1", "framepack")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in FIRST_OF_A_KIND else pytest.mark.slow) for name in NEWER_CASES]
)
def test_a_pipeline_equals_stock_attention_under_either_pattern(name):
    pipe, arguments, grid = case(name)
    mask, results = radial(grid), []
    kept = mask.to_token_mask()
    for seen in (kept, kept.T):
        assert seen[: grid.video_start].all() and seen[grid.video_end :].all()
    for settings, oracle in [(SPARSE, masked(mask, least=grid.video_end)), (ADAPTIVE, adapted(grid))]:
        with oracle:
            want = run(pipe, **arguments)
        with radial_attn.apply(pipe, **settings) as handle:
            results.append((run(pipe, **arguments), want))
        report = handle.report()
        assert report.grid == grid and report.sparse_calls == report.calls > 0 and report.sparse_steps == report.steps
    effect = distance(results[0][1], results[1][1])  # of another mask
    for got, want in results:
        assert_same(got, want, min(5e-5, effect / 10))


def test_the_attention_that_ltx2s_guidance_skips_is_neither_counted_nor_a_bypass():
    pipe, arguments, _ = case("ltx2.3")
    handle = radial_attn.apply(pipe, **SPARSE)
    run(pipe, **arguments)
    assert (handle.report().calls, handle.report().notes) == (3 * 2 - 1, ())


@pytest.mark.slow
def test_ltx2_runs_dense_and_says_why_when_references_have_weights():
    pipe, arguments, _ = case("ltx2-references")
    want = run(pipe, conditioning_attention_strength=0.5, **arguments)
    handle = radial_attn.apply(pipe, **SPARSE)
    with pytest.warns(UserWarning, match="ran dense because the references .* conditioning_attention_strength"):
        assert torch.equal(run(pipe, conditioning_attention_strength=0.5, **arguments), want)
    assert handle.report().dense_calls == handle.report().calls == 2


@pytest.mark.parametrize(
    ("parts", "grid"),
    [
        ([(1, 4, 0), (1, 4, 0)], TokenGrid(1, 16, 16)),  # a picture, and a reference of its size
        ([(5, 4, 0), (5, 2, 0)], TokenGrid(5, 16, 20)),  # a reference at half the size
        ([(1, 4, 50), (1, 4, 50), (5, 4, 0)], TokenGrid(5, 16, 32, text_first=True)),  # memories before the video
    ],
)
def test_ltx2s_video_is_found_among_other_frames(parts, grid):
    model, extents = tiny.seeded(tiny_newer.ltx2_transformer)(), []
    for frames, side, seconds in parts:
        extents.append(model.rope.prepare_video_coords(1, frames, side, side, "cpu"))
        extents[-1][:, 0] += seconds
    assert family_of(model).grid(model.config, {"video_coords": torch.cat(extents, dim=2)}) == grid


def test_framepack_gives_each_section_a_warm_up_and_takes_a_padded_batch():
    pipe, arguments, grid = case("framepack")
    arguments = {**arguments, "num_frames": 60, "steps": 2}
    inputs = []
    pipe.transformer.register_forward_pre_hook(lambda _, args, kwargs: inputs.append(kwargs), with_kwargs=True)
    with masked(radial(grid), dense=lambda call: call % 4 < 2, least=grid.video_end):
        want = run(pipe, **arguments)
    with radial_attn.apply(pipe, **{**SPARSE, "dense_steps": 1}):
        assert_same(run(pipe, **arguments), want, 2e-5)
    batch = {name: torch.cat([x, x]) if torch.is_tensor(x) and len(x) == 1 else x for name, x in inputs[0].items()}
    batch["encoder_attention_mask"][1, :15] = 1
    with torch.no_grad():
        with masked(radial(grid)):
            want = pipe.transformer(**batch)[0]
        radial_attn.apply(pipe, **SPARSE)
        assert_same(pipe.transformer(**batch)[0], want)


@pytest.mark.slow
def test_each_chunk_of_cosmos_transfer_has_a_warm_up_though_one_bar_counts_them_all(monkeypatch):
    from diffusers.models.controlnets import controlnet_cosmos

    # torchvision is not installed, and the ControlNet takes it for one resize.
    resize = SimpleNamespace(resize=lambda mask, size, interpolation: torch.nn.functional.interpolate(mask, size))
    transforms = SimpleNamespace(functional=resize, InterpolationMode=SimpleNamespace(NEAREST=None))
    monkeypatch.setattr(controlnet_cosmos, "transforms", transforms, raising=False)
    pipe, seen = tiny_newer.cosmos_transfer(), []
    handle = radial_attn.apply(pipe, **{**SPARSE, "dense_steps": 0.3})
    pipe.transformer.register_forward_hook(lambda *_: seen.append(handle.report()))
    size = {"height": 32, "width": 32, "num_frames_per_chunk": 9, "max_sequence_length": 24}
    run(pipe, steps=3, controls=[PICTURE] * 17, guidance_scale=1, **size)
    assert [report.sparse_calls for report in seen] == [0, 2, 4, 4, 6, 8]
    assert (seen[0].grid, seen[-1].grid) == (TokenGrid(3, 4), TokenGrid(2, 4, 4, text_first=True))


def test_minimax_h3s_backend_is_chosen_for_the_dtype_of_its_blocks_and_not_of_its_latents(monkeypatch):
    pipe, dtypes, choose = minimax_h3(), set(), runtime.choose_backend
    pipe.transformer.bfloat16()
    monkeypatch.setattr(
        runtime, "choose_backend", lambda name, problem: dtypes.add(problem.dtype) or choose(name, problem)
    )
    handle = radial_attn.apply(pipe, **SPARSE)
    run(pipe, **{**H3, "height": 32, "width": 32})
    assert dtypes == {torch.bfloat16} and handle.report().sparse_calls == 2


def test_wan_animate_keeps_what_it_carries_over_from_the_last_segment_exact():
    pipe, faces = tiny_newer.wan_animate(), [PICTURE.resize((16, 16))] * 21
    handle = radial_attn.apply(pipe, **SPARSE)
    segments = {"segment_frame_length": 13, "prev_segment_conditioning_frames": 5}
    run(pipe, image=PICTURE, pose_video=faces, face_video=faces, height=16, width=16, **segments)
    assert handle.report().grid == TokenGrid(2, 1, 3, text_first=True)


@pytest.mark.slow
def test_cosmos_names_the_backend_of_the_process_that_bypasses_it():
    pipe, arguments, _ = case("cosmos1")
    handle = radial_attn.apply(pipe, **SPARSE)
    with diffusers.attention_backend("flex"), pytest.warns(UserWarning, match="whole process is 'flex'"):
        run(pipe, **{**arguments, "num_frames": 1, "guidance_scale": 1})
    assert handle.report().bypassed_calls == handle.report().calls == 2


def forcing(**more):
    pipe = tiny_newer.skyreels("SkyReelsV2DiffusionForcingPipeline")
    return pipe, {**PLAIN, "num_frames": 45, "causal_block_size": 3, "guidance_scale": 1, **more}


def test_skyreels_diffusion_forcing_in_causal_chunks():
    pipe, arguments = forcing(ar_step=0)
    stock = run(pipe, **arguments)
    with masked(radial_attn.radial_layout(12, FRAME, block_size=64)):
        expected = run(pipe, **arguments)
    handle = radial_attn.apply(pipe, **SPARSE, pattern="wan")
    assert_same(run(pipe, **arguments), expected)
    assert handle.report().grid.causal == 3 * FRAME and distance(stock, expected) > 1e-4


@pytest.mark.parametrize("compile", [False, True])
def test_skyreels_chunks_that_start_in_turn_equal_stock_under_a_full_mask(compile, graphs):
    pipe, arguments = forcing(ar_step=1)
    stock = run(pipe, 2, **arguments)
    handle = radial_attn.apply(pipe, **SPARSE, pattern=radial_attn.BlockLayout.full(12 * FRAME), compile=compile)
    assert_same(run(pipe, 2, **arguments), stock)
    assert handle.report().sparse_calls == handle.report().calls > 4


def test_skyreels_refuses_quality_and_a_grid_whose_chunks_are_not_the_models():
    pipe, arguments = forcing(ar_step=0)
    with (
        radial_attn.apply(pipe, quality="fast"),
        pytest.raises(InputError, match="which quality runs, does not support causal chunks"),
    ):
        run(pipe, **arguments)
    family = radial_attn.Family("Mine", ("blocks.*.attn1",), lambda *_: TokenGrid(12, FRAME, causal=2 * FRAME))
    radial_attn.apply(pipe, **SPARSE, family=family)
    with pytest.raises(InputError, match="not causal in chunks of 176 tokens"):
        run(pipe, **arguments)
    with pytest.raises(InputError, match="must pass a boolean mask of 1056 x 1056, and it passes none"):
        run(pipe, **arguments | {"causal_block_size": 1})


def test_kandinskys_nabla_checkpoints_are_refused():
    pipe = tiny_newer.kandinsky5(attention_type="nabla", attention_wT=1, attention_wH=1, attention_wW=1)
    with pytest.raises(InputError, match="NABLA"):
        radial_attn.apply(pipe)
    radial_attn.apply(pipe, preset="kandinsky5")
    with pytest.raises(InputError, match="NABLA"):
        run(pipe, **{**KANDINSKY, "width": 128})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings", "graph_count"),
    [("minimax-h3", SPARSE, 2), ("kandinsky5", ADAPTIVE, 1), ("framepack", SPARSE, 2)],
)
def test_a_new_prompt_length_compiles_nothing(graphs, name, settings, graph_count):
    pipe, arguments, _ = case(name)
    settings, arguments = {**settings, "dense_steps": 1}, {**arguments, "steps": 2}
    with radial_attn.apply(pipe, **settings) as eager:
        want = run(pipe, prompt="a dog on a long road", **arguments)
    handle = radial_attn.apply(pipe, compile=True, **settings)
    run(pipe, **arguments)
    assert graphs.frame_count == graph_count
    assert_same(run(pipe, prompt="a dog on a long road", **arguments), want, 2e-5)
    assert (graphs.frame_count, dict(counters["graph_break"])) == (graph_count, {})
    assert untimed(handle) == untimed(eager)
