"""`radial_attn.attn_mask` and `radial_attn.compat`: the older signatures, without the older faults."""

import inspect
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import radial_attn
from radial_attn import BackendError, InputError, compat, radial_layout
from radial_attn.attn_mask import (
    MaskMap,
    RadialAttention,
    gen_log_mask_shrinked,
    get_indices_from_mask,
    get_indptr_from_mask,
    pad_qkv,
    shrinkMaskStrict,
    sparge_mask_convert,
)
from tests import tiny

FRAMES, FRAME = 9, 200
VIDEO = FRAMES * FRAME
CPU = torch.empty(0)


def qkv(*shape, **placement):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(*shape, generator=generator).to(**placement) for _ in range(3)]


def masked_attention(q, k, v, mask=None):
    """Stock attention on one `[tokens, heads, dim]` item."""
    return scaled_dot_product_attention(*(t.transpose(0, 1) for t in (q, k, v)), attn_mask=mask).transpose(0, 1)


def token_mask(text, model_type, valid=None):
    mask = radial_layout(FRAMES, FRAME, text, model_type, 1).to_token_mask()
    assert not mask.all()
    return mask if valid is None else mask & (torch.arange(VIDEO + text) < valid)


@pytest.mark.parametrize(
    ("function", "signature"),
    [
        (MaskMap, "video_token_num=25440 num_frame=16"),
        (MaskMap.queryLogMask, "self query sparse_type block_size=128 decay_factor=0.5 model_type=None"),
        (
            RadialAttention,
            "query key value mask_map=None sparsity_type=radial block_size=128 decay_factor=1 model_type=None "
            "pre_defined_mask=None use_sage_attention=False",
        ),
        (
            gen_log_mask_shrinked,
            "query s video_token_num num_frame block_size=128 sparse_type=log decay_factor=0.5 model_type=None",
        ),
        (sparge_mask_convert, "mask block_size=128 arch=sm"),
        (get_indptr_from_mask, "mask query"),
        (get_indices_from_mask, "mask query"),
        (shrinkMaskStrict, "mask block_size=128"),
        (pad_qkv, "input_tensor block_size=128"),
    ],
)
def test_signatures_are_the_older_ones(function, signature):
    assert spelled(function) == signature


def spelled(function):
    parameters = inspect.signature(function).parameters.values()
    return " ".join(p.name if p.default is p.empty else f"{p.name}={p.default}" for p in parameters)


def test_masks_equal_the_published_ones_at_aligned_sizes():
    golden, compared = np.load(Path(__file__).parent / "data" / "golden_masks.npz"), 0
    for name in golden.files:
        model_type, *fields = name.split("_")
        frames, frame, text, block = (int(field[1:]) for field in fields[:4])
        if frame % block == 0:
            video, side = frames * frame, len(golden[name])
            mask = gen_log_mask_shrinked(
                CPU, video + text, video, frames, block, "radial", float(fields[4][1:]), model_type
            )
            assert np.array_equal(mask[:side, :side], golden[name]), name
            compared += 1
    assert compared > 3


def test_no_mask_is_shared_between_sizes_settings_or_callers():
    query, size = torch.empty(24 * 512, 1, 1), MaskMap(24 * 512, 24)
    size.queryLogMask(query, "radial", model_type="wan").fill_(False)
    for mask_map, decay, model_type in [(size, 0.5, "wan"), (size, 2, "wan"), (MaskMap(24 * 512, 48), 0.5, "hunyuan")]:
        frames = mask_map.num_frame
        expected = radial_layout(frames, 24 * 512 // frames, 0, model_type, decay).to_dense()
        assert torch.equal(mask_map.queryLogMask(query, "radial", 128, decay, model_type), expected)
    assert size.queryLogMask(query[None], "dense").all()


@pytest.mark.parametrize(("model_type", "text"), [("wan", 0), ("hunyuan", 40)])
def test_one_sequence_matches_masked_attention(model_type, text):
    q, k, v = qkv(VIDEO + text, 2, 8)
    out = RadialAttention(q, k, v, MaskMap(VIDEO, FRAMES), model_type=model_type)
    torch.testing.assert_close(out, masked_attention(q, k, v, token_mask(text, model_type)))


@pytest.mark.parametrize("sparsity_type", ["radial", "dense"])
def test_each_batch_item_keeps_its_own_text_length(sparsity_type):
    q, k, v = qkv(2, VIDEO + 40, 2, 8)
    lengths = [VIDEO + 3, VIDEO + 31]
    valid = torch.arange(VIDEO + 40) < torch.tensor(lengths)[:, None]
    spoiled = v.masked_fill(~valid[:, :, None, None], torch.nan)
    out = RadialAttention(q, k, spoiled, MaskMap(VIDEO, FRAMES), sparsity_type, 128, 1, "hunyuan", valid[:, None, None])
    assert out.shape == (2, VIDEO + 40, 16)
    for item, length in enumerate(lengths):
        mask = token_mask(40, "hunyuan", length) if sparsity_type == "radial" else valid[item][None]
        torch.testing.assert_close(out[item], masked_attention(q[item], k[item], v[item], mask).flatten(1))


@pytest.mark.parametrize("padded", [False, True])
def test_a_square_mask_view_hides_padded_text(padded):
    q, k, v = qkv(VIDEO + 40, 2, 8)
    view = (torch.arange(VIDEO + 40) < VIDEO + 5).expand(VIDEO + 40, -1)
    given = [pad_qkv(t) if padded else t for t in (q, k, v)]
    out = RadialAttention(*given, MaskMap(VIDEO, FRAMES), model_type="hunyuan", pre_defined_mask=view)
    torch.testing.assert_close(out[: VIDEO + 40], masked_attention(q, k, v, token_mask(40, "hunyuan", VIDEO + 5)))


@pytest.mark.parametrize("sparsity_type", ["radial", "dense"])
@pytest.mark.parametrize(("model_type", "text"), [("wan", 0), ("hunyuan", 40)])
def test_zero_padding_gets_no_weight(sparsity_type, model_type, text):
    tensors = qkv(VIDEO + text, 2, 8)
    settings = {"mask_map": MaskMap(VIDEO, FRAMES), "sparsity_type": sparsity_type, "model_type": model_type}
    padded = RadialAttention(*map(pad_qkv, tensors), **settings)
    assert len(padded) == 1920
    torch.testing.assert_close(padded[: VIDEO + text], RadialAttention(*tensors, **settings))


def test_dense_needs_no_mask_map():
    q, k, v = qkv(300, 2, 8)
    torch.testing.assert_close(RadialAttention(q, k, v, sparsity_type="dense"), masked_attention(q, k, v))


def test_pad_qkv_pads_the_token_axis_of_either_shape():
    assert pad_qkv(torch.ones(130, 2, 4)).shape == (256, 2, 4)
    assert pad_qkv(torch.ones(128, 2, 4)).shape == (128, 2, 4)
    padded = pad_qkv(torch.ones(3, 70, 2, 4), 64)
    assert padded.shape == (3, 128, 2, 4) and padded[:, :70].all() and not padded[:, 70:].any()


def test_sparge_masks_keep_every_row_and_pair():
    mask = torch.rand(5, 5, generator=torch.Generator().manual_seed(0)) < 0.4
    assert torch.equal(sparge_mask_convert(mask, arch="sm90"), mask.repeat_interleave(2, 0))
    for arch in ("sm", "sm89"):
        assert torch.equal(sparge_mask_convert(mask, arch=arch), mask.repeat_interleave(2, 1))
    merged = torch.stack([mask[0] | mask[1], mask[2] | mask[3], mask[4]])
    assert torch.equal(sparge_mask_convert(mask, 64, "sm80"), merged)
    assert torch.equal(sparge_mask_convert(mask.T, 64, "sm90"), merged.T)


def test_csr_arrays():
    mask = torch.tensor([[1, 0, 1], [0, 0, 0], [0, 1, 1]]).bool()
    indptr, indices = get_indptr_from_mask(mask, CPU), get_indices_from_mask(mask, CPU)
    assert (indptr.tolist(), indices.tolist()) == ([0, 2, 2, 4], [0, 2, 1, 2])
    assert indptr.dtype == indices.dtype == torch.int32


@pytest.mark.parametrize(("heavy_columns", "kept"), [(0, False), (6, False), (7, True)])
def test_a_block_needs_over_sixty_percent_heavy_columns(heavy_columns, kept):
    mask = torch.zeros(256, 256, dtype=torch.bool)
    mask[:42, 128:138] = True  # ten used columns, each one entry short of heavy
    mask[42, 128 : 128 + heavy_columns] = True
    assert shrinkMaskStrict(mask).tolist() == [[False, kept], [False, False]]


def test_shrinking_keeps_a_short_last_block():
    assert shrinkMaskStrict(torch.ones(130, 130, dtype=torch.bool)).tolist() == [[True, True], [True, True]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": None}, "model_type"),
        ({"mask_map": None}, "mask_map"),
        ({"mask_map": MaskMap(VIDEO, 7)}, "multiple of num_frame"),
        ({"mask_map": MaskMap(2 * VIDEO, FRAMES)}, "at most"),
        ({"sparsity_type": "banded"}, "sparsity type"),
        ({"decay_factor": float("nan")}, "decay_factor"),
        ({"pre_defined_mask": torch.ones(4, 4, dtype=torch.bool)}, "does not fit"),
        ({"pre_defined_mask": torch.ones(1, VIDEO)}, "boolean"),
        ({"pre_defined_mask": (torch.arange(VIDEO) > 3)[None]}, "padding to the end"),
    ],
)
def test_bad_arguments_are_refused(change, cause):
    with pytest.raises(InputError, match=cause):
        RadialAttention(*qkv(VIDEO, 1, 8), **{"mask_map": MaskMap(VIDEO, FRAMES), "model_type": "wan", **change})


def test_sage_is_refused_where_it_cannot_run():
    with pytest.raises(BackendError, match="sage"):
        RadialAttention(*qkv(256, 1, 64), sparsity_type="dense", use_sage_attention=True)


@pytest.mark.parametrize("name", compat.__all__)
def test_the_replace_functions_have_the_older_signature(name):
    assert spelled(getattr(compat, name)) == (
        "pipe height width num_frames dense_layers=0 dense_timesteps=0 decay_factor=1.0 sparsity_type=radial "
        "use_sage_attention=False"
    )


def denoise(pipe):
    """2,112 video tokens, at which `auto` runs sparse on a CPU."""
    size = {"height": 128, "width": 128, "num_frames": 129, "num_inference_steps": 3, "guidance_scale": 1}
    generator = torch.Generator().manual_seed(0)
    return pipe(prompt="a cat", **size, generator=generator, output_type="latent", max_sequence_length=16).frames


@pytest.mark.parametrize(
    ("build", "replace"),
    [
        (tiny.wan, compat.replace_wan_attention),
        (tiny.wan22, compat.replace_wan22_attention),
        (tiny.hunyuan, compat.replace_hunyuan_attention),
    ],
)
def test_replacing_equals_apply_whatever_size_was_stated(build, replace):
    pipe = build()
    stock = denoise(pipe)
    with radial_attn.apply(pipe, dense_steps=1, dense_layers=1, decay_factor=0.5):
        expected = denoise(pipe)
    handle = replace(pipe, 720, 1280, 81, dense_layers=1, dense_timesteps=1, decay_factor=0.5)
    assert torch.equal(denoise(pipe), expected) and not torch.equal(expected, stock)
    assert (handle.report().sparse_calls, handle.report().dense_calls) == (2, 4)
    replace(pipe, 128, 128, 129, sparsity_type="dense")
    torch.testing.assert_close(denoise(pipe), stock)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"height": 0}, "height"), ({"dense_timesteps": -1}, "dense_timesteps"), ({"sparsity_type": "x"}, "sparsity")],
)
def test_replacing_refuses_bad_settings(change, cause):
    with pytest.raises(InputError, match=cause):
        compat.replace_wan_attention(tiny.wan_transformer(), **{"height": 64, "width": 64, "num_frames": 5, **change})


def test_replacing_refuses_another_model():
    with pytest.raises(InputError, match="for HunyuanVideo, not WanTransformer3DModel"):
        compat.replace_hunyuan_attention(tiny.wan_transformer(), 64, 64, 5)


def test_replacing_with_sage_asks_for_that_backend():
    handle = compat.replace_wan_attention(tiny.wan_transformer(), 64, 64, 5, use_sage_attention=True)
    assert (handle.report().settings.backend, handle.report().settings.quantize_dense) == ("sage", True)


@pytest.mark.gpu
def test_on_a_gpu():
    q, k, v = qkv(VIDEO + 40, 2, 128, device="cuda", dtype=torch.bfloat16)
    view = (torch.arange(VIDEO + 40, device="cuda") < VIDEO + 5).expand(VIDEO + 40, -1)
    size = MaskMap(VIDEO, FRAMES)
    out = RadialAttention(q, k, v, size, model_type="hunyuan", pre_defined_mask=view)
    expected = masked_attention(q.float(), k.float(), v.float(), token_mask(40, "hunyuan", VIDEO + 5).cuda())
    torch.testing.assert_close(out.float(), expected, atol=1e-2, rtol=1e-2)
    mask = size.queryLogMask(q, "radial", model_type="hunyuan")
    assert mask.is_cuda and get_indices_from_mask(mask, q).is_cuda and sparge_mask_convert(mask, arch="sm90").is_cuda
