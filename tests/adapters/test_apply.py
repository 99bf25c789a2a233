"""The schedule, the report, the choice of backend, and removal."""

import collections
import io
import json
import pickle
import warnings

import pytest
import torch
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import radial_attn
from radial_attn import BackendError, InputError
from radial_attn.backends import BACKENDS
from tests import tiny
from tests.adapters.oracle import (
    FRAME,
    FRAMES,
    SPARSE,
    assert_same,
    distance,
    expected,
    forward,
    generate,
    inputs_for,
    layout,
    masked,
)
from tests.runtime.plug_ins import Quantizing

PRESET = {"backend": "reference", "block_size": 64}
TINY_CLIP = {"height": 32, "width": 32, "num_frames": 9}


@pytest.mark.parametrize(("build", "decay"), [(tiny.wan, 0.2), (tiny.wan22, 0.8)])
def test_first_steps_last_steps_and_first_layers_stay_dense(build, decay):
    pipe = build()

    def dense(call):  # a step is two forwards of two layers
        return call // 4 in (0, 4) or call % 2 == 0

    with masked(layout(decay=decay), dense):
        want = generate(pipe, steps=5)
    handle = radial_attn.apply(pipe, dense_steps=1, dense_last_steps=1, **PRESET)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="radial_attn")
        for _ in range(2):
            assert_same(generate(pipe, steps=5), want)
            report = handle.report()
            assert (report.sparse_calls, report.dense_calls, report.sparse_steps, report.steps) == (6, 14, 3, 5)


def test_layers_of_hunyuan_count_through_both_stacks():
    model = tiny.hunyuan_transformer(num_single_layers=2)
    with masked(layout(24, "hunyuan", 0.95), dense=lambda call: call < 2):
        want = forward(model)
    radial_attn.apply(model, **{**SPARSE, "dense_layers": 2})
    assert_same(forward(model), want)


@pytest.mark.parametrize(("steps", "dense"), [(4, 1), (8, 2), (50, 12)])
def test_the_warm_up_scales_with_the_run(steps, dense):
    pipe = tiny.wan()
    handle = radial_attn.apply(pipe, **PRESET)
    generate(pipe, steps=steps, guidance_scale=1.0, **TINY_CLIP)
    assert handle.report().sparse_steps == steps - dense


def test_a_fraction_counts_real_steps_under_a_shifted_schedule_and_in_video_to_video():
    pipe = tiny.wan_v2v()
    pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, flow_shift=12.0)
    handle = radial_attn.apply(pipe, dense_steps=0.2, **PRESET)
    video = [Image.new("RGB", (32, 32))] * 9
    generate(pipe, steps=20, strength=0.5, video=video, **{**TINY_CLIP, "num_frames": None})
    assert (handle.report().steps, handle.report().sparse_steps) == (10, 8)


@pytest.mark.parametrize("build", [tiny.wan, tiny.hunyuan])
def test_dense_steps_are_stock_bit_for_bit(build):
    pipe = build()
    want = generate(pipe)
    handle = radial_attn.apply(pipe, dense_steps=12, **PRESET)
    with pytest.warns(UserWarning, match="cover all 2 steps"):
        assert torch.equal(generate(pipe), want)
    assert (handle.report().sparse_calls, handle.report().dense_backend) == (0, "stock")


@pytest.mark.parametrize(
    ("settings", "diffusers_backend", "gradients", "runs_on"),
    [
        ({"backend": "reference"}, None, False, "reference"),
        ({"backend": "reference"}, "_native_math", False, "stock"),
        ({"backend": "reference"}, None, True, "stock"),
        ({"backend": "quantizing"}, None, False, "reference"),
        ({"backend": "quantizing"}, "_native_math", False, "stock"),
        ({"backend": "quantizing", "quantize_dense": True}, None, False, "quantizing"),
        ({"backend": "quantizing", "quantize_dense": True}, "_native_math", False, "quantizing"),
    ],
)
def test_a_backend_that_runs_dense_steps(monkeypatch, settings, diffusers_backend, gradients, runs_on):
    monkeypatch.setattr(type(BACKENDS["reference"]), "runs_dense_steps", True)
    monkeypatch.setitem(BACKENDS, "quantizing", Quantizing())
    model = tiny.hunyuan_transformer()
    want = forward(model, text=(3, 20))
    monkeypatch.setattr(model.transformer_blocks[0].attn.processor, "_attention_backend", diffusers_backend)
    monkeypatch.setattr(model.single_transformer_blocks[0].attn.processor, "_attention_backend", diffusers_backend)
    handle = radial_attn.apply(model, dense_steps=1.0, block_size=64, **settings)
    with torch.set_grad_enabled(gradients), FlopCounterMode(display=False) as counter:
        got = model(**inputs_for(model, text=(3, 20))).sample.detach()
    assert_same(got, want)
    assert handle.report().dense_backend == runs_on
    assert (torch.ops.radial_attn.sparse_attention in counter.get_flop_counts()["Global"]) == (runs_on != "stock")


def test_a_hand_written_loop_sets_the_step():
    model = tiny.wan_transformer()
    dense, sparse = forward(model), expected(model)
    handle = radial_attn.apply(model, **{**SPARSE, "dense_steps": 0.5})
    for _ in range(2):
        for step, want in enumerate([dense, sparse]):
            handle.set_step(step, 2)
            assert_same(forward(model), want)
        assert (handle.report().dense_calls, handle.report().sparse_calls, handle.report().notes) == (2, 2, ())
    for step, total in [(2, 2), (-1, 2), (0, 0), (0.5, 2)]:
        with pytest.raises(InputError):
            handle.set_step(step, total)


def test_a_pipeline_that_iterates_over_its_progress_bar():
    pipe = tiny.wan()
    handle = radial_attn.apply(pipe, **{**SPARSE, "dense_steps": 1})
    for _ in pipe.progress_bar(range(3)):
        forward(pipe.transformer, frames=2)
    assert (handle.report().steps, handle.report().sparse_steps) == (3, 2)


def test_auto_runs_a_small_clip_dense_and_says_so_but_a_named_backend_runs():
    pipe = tiny.hunyuan()
    want = generate(pipe, **TINY_CLIP)
    handle = radial_attn.apply(pipe)
    with pytest.warns(UserWarning, match="too small to gain"):
        assert torch.equal(generate(pipe, **TINY_CLIP), want)
    assert handle.report().sparse_calls == 0
    assert "too small to gain" in str(handle.report())
    handle = radial_attn.apply(pipe, pattern="radial", backend="reference")
    generate(pipe, **TINY_CLIP)
    assert handle.report().sparse_calls == 2


def test_auto_runs_the_presets_radial_mask_with_no_other_setting():
    pipe, size = tiny.wan(), {"num_frames": 97, "guidance_scale": 1.0}
    with masked(radial_attn.radial_layout(25, FRAME), dense=lambda call: call != 3):
        want = generate(pipe, **size)
    handle = radial_attn.apply(pipe, pattern="radial")
    assert_same(generate(pipe, **size), want)
    assert handle.report().backend == "reference"


def test_the_report_counts_the_flops_that_torch_counts():
    model = tiny.wan_transformer()
    handle = radial_attn.apply(model, **{**SPARSE, "dense_layers": 1})
    assert handle.layout is None
    assert "nothing has run" in str(handle.report())
    with FlopCounterMode(display=False) as counter:
        forward(model, text=(1, 1))
    report, one_call = handle.report(), 4 * 2 * 2 * 16 * (FRAMES * FRAME) ** 2
    spent = counter.get_flop_counts()["Global"][torch.ops.radial_attn.sparse_attention]
    assert report.dense_flops == 2 * one_call
    assert report.saved_flops == pytest.approx(one_call - spent, abs=2)
    saved = json.loads(json.dumps(report.to_dict()))
    assert (saved["version"], saved["density"], saved["grid"]["frames"]) == (1, layout().density, FRAMES)
    assert "1 of 2 calls ran sparse" in str(report)


def test_what_cannot_run_is_refused_before_any_work(monkeypatch):
    model = tiny.wan_transformer()
    model.rope.register_forward_pre_hook(lambda *_: pytest.fail("the forward began"))
    handle = radial_attn.apply(model, **PRESET)
    handle.set_step(0, 50)
    huge = torch.zeros(1).expand(1, 16, 1000, 200, 200)
    with pytest.raises(InputError, match="over the limit"):
        model(**{**inputs_for(model), "hidden_states": huge})
    monkeypatch.setattr(type(BACKENDS["reference"]), "why_not", lambda *_: "it needs another GPU")
    with pytest.raises(BackendError, match="another GPU"):
        forward(model)


@pytest.mark.parametrize("build", [tiny.wan22, tiny.hunyuan])
def test_remove_is_exact(build):
    pipe = build()

    def state():
        modules = [
            m for name in ("transformer", "transformer_2") if hasattr(pipe, name) for m in getattr(pipe, name).modules()
        ]
        hooks = [(len(m._forward_pre_hooks), len(m._forward_hooks)) for m in modules]
        processors = [(m.processor, dict(vars(m.processor))) for m in modules if hasattr(m, "processor")]
        return set(vars(pipe)), [set(vars(m)) for m in modules], hooks, processors

    want, before = generate(pipe), state()
    with radial_attn.apply(pipe, **SPARSE) as handle:
        assert not torch.equal(generate(pipe), want)
    handle.remove()
    assert state() == before
    assert torch.equal(generate(pipe), want)


def test_a_refused_second_apply_leaves_the_first():
    model = tiny.wan_transformer()
    want = expected(model)
    radial_attn.apply(model, **SPARSE)
    with pytest.raises(InputError, match="decay_factor"):
        radial_attn.apply(model, decay_factor=float("nan"))
    assert_same(forward(model), want)


def test_autocast_gives_attention_the_dtype_that_torch_would():
    model = tiny.wan_transformer()  # its norms return float32 queries and keys, beside bfloat16 values
    with torch.autocast("cpu", torch.bfloat16):
        dense, want = forward(model), expected(model)
        radial_attn.apply(model, **SPARSE)
        got = forward(model)
    assert got.dtype == want.dtype
    assert distance(got, want) < distance(dense, want) / 3


def test_padding_is_read_on_the_host_once_a_forward_whatever_the_depth():
    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += func in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
            return func(*args, **(kwargs or {}))

    model = tiny.hunyuan_transformer(num_layers=2, num_single_layers=3)
    radial_attn.apply(model, **SPARSE)
    forward(model, frames=2)
    with Reads() as reads:
        forward(model, frames=2)
    assert reads.count == 1


def test_the_patch_adds_only_views_around_attention():
    class Operators(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.counts = collections.Counter()

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.counts[func] += not func.is_view
            return func(*args, **(kwargs or {}))

    model = tiny.wan_transformer()
    with Operators() as stock:
        forward(model)
    radial_attn.apply(model, **SPARSE)
    for _ in range(2):  # the first four calls are also measured
        forward(model)
    with Operators() as patched:
        forward(model)
    assert patched.counts - stock.counts == {torch.ops.radial_attn.sparse_attention.default: 2}


def test_replaced_processors_give_a_warning_and_no_sparse_calls():
    pipe = tiny.wan()
    want = generate(pipe)
    handle = radial_attn.apply(pipe, **SPARSE)
    theirs = WanAttnProcessor()
    pipe.transformer.set_attn_processor(theirs)
    with pytest.warns(UserWarning, match="bypassed: another tool"):
        assert torch.equal(generate(pipe), want)
    assert (handle.report().sparse_calls, handle.report().bypassed_calls) == (0, 8)
    handle.remove()
    assert pipe.transformer.blocks[0].attn1.processor is theirs


def test_a_processor_with_its_own_kernel_gives_a_warning():
    class OwnKernel:
        def __call__(self, attn, hidden_states, *unused):
            return attn.to_v(hidden_states)

    model = tiny.wan_transformer()
    model.blocks[1].attn1.processor = OwnKernel()
    handle = radial_attn.apply(model, **SPARSE)
    with pytest.warns(UserWarning, match="OwnKernel does not call"):
        forward(model)
    assert (handle.report().sparse_calls, handle.report().bypassed_calls) == (1, 1)


def test_going_round_the_hooks_gives_a_warning():
    pipe = tiny.wan()
    radial_attn.apply(pipe, **SPARSE)
    forward(pipe.transformer)
    with torch.no_grad(), pytest.warns(UserWarning, match="not its forward"):
        pipe.transformer.forward(**inputs_for(pipe.transformer, frames=2))


def test_a_users_own_layout_and_preset():
    model = tiny.wan_transformer()
    kept = torch.rand(18, 18, generator=torch.Generator().manual_seed(0)) < 0.3
    own = radial_attn.BlockLayout.from_dense(kept | torch.eye(18).bool(), 13 * 88, 64)
    for settings, mask in [({"pattern": own}, own), ({"preset": "wan2.2-a14b"}, layout(decay=0.8))]:
        with masked(mask):
            want = forward(model)
        with radial_attn.apply(model, **settings, **SPARSE) as handle:
            assert_same(forward(model), want)
        assert handle.layout == mask
    assert handle.report().model == "wan2.2-a14b"
    with pytest.raises(radial_attn.InputError, match="unknown preset"):
        radial_attn.apply(model, preset="sora")


def test_a_saved_model_names_few_of_our_symbols():
    model = tiny.wan_transformer()
    radial_attn.apply(model, **SPARSE)
    want, named = forward(model), set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    assert torch.equal(forward(Reader(io.BytesIO(pickle.dumps(model))).load()), want)
    assert 0 < sum(name.startswith("radial_attn") for name in named) <= 6, named
