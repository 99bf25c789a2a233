"""`Runtime` around a plain `nn.Module`."""

import copy
import json
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from torch import nn

from radial_attn import BlockLayout, InputError, Runtime, TokenGrid, radial_layout
from tests import oracle
from tests.runtime.plug_ins import BestBlocks

GRID = TokenGrid(13, 88)
SPARSE = {"backend": "reference", "block_size": 64, "dense_steps": 0, "dense_layers": 0}


def tensors(tokens=GRID.tokens, batch=1, heads=2):
    return torch.randn(3, batch, tokens, heads, 16, generator=torch.Generator().manual_seed(0))


def exact(q, k, v, layout=None, kv_lengths=None):
    return oracle.attention(q, k, v, layout or BlockLayout.full(q.shape[1]), kv_lengths)[0].float()


class Model(nn.Module):
    def __init__(self, runtime, layers=3):
        super().__init__()
        self.runtime, self.projections = runtime, nn.ModuleList(nn.Linear(32, 96) for _ in range(layers))

    def forward(self, x, attend=None):
        for layer, project in enumerate(self.projections):
            q, k, v = project(x).unflatten(-1, (3, 2, 16)).unbind(2)
            out = attend(layer, q, k, v) if attend else self.runtime.attention(q, k, v, layer=layer, grid=GRID)
            x = x + out.flatten(2)
        return x


@torch.no_grad()
def test_the_schedule_of_a_preset_and_the_report():
    runtime = Runtime("wan2.1-14b", dense_steps=1, dense_last_steps=1, backend="reference", block_size=64)
    model, x = Model(runtime), tensors()[0].flatten(2)
    layout = radial_layout(13, 88, decay_factor=0.2, block_size=64)
    for step in range(4):
        runtime.set_step(step, 4)
        sparse = layout if step in (1, 2) else None
        torch.testing.assert_close(model(x), model(x, lambda i, *qkv, kept=sparse: exact(*qkv, kept if i else None)))
    report = runtime.report()
    assert (report.steps, report.sparse_steps, report.sparse_calls, report.dense_calls) == (4, 2, 4, 8)
    assert (report.model, report.density, runtime.layout) == ("wan2.1-14b", pytest.approx(layout.density), layout)
    assert json.loads(json.dumps(report.to_dict()))["grid"]["frames"] == 13
    runtime.set_step(0, 4)
    assert runtime.report().calls == 0


def test_it_needs_torch_alone():
    code = """if True:
        import sys
        optional = "diffusers transformers accelerate peft safetensors numpy triton typer PIL matplotlib flashinfer"
        sys.modules.update(dict.fromkeys(f"{optional} huggingface_hub imageio skimage pandas".split()))
        import radial_attn, torch
        runtime = radial_attn.Runtime("hunyuan", dense_steps=1, dense_layers=0, min_recall=0.5, far_field=True)
        grid = radial_attn.TokenGrid(16, 256, 20)
        x = torch.nn.Linear(8, 8)(torch.randn(1, grid.tokens, 1, 8)).detach()
        for step in range(2):
            runtime.set_step(step, 2)
            runtime.attention(x, x, x, layer=0, grid=grid)
        print(runtime.report())
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "1 of 2 calls ran sparse" in done.stdout and "recall" in done.stdout, done.stderr


def test_a_budget_is_met_and_its_calibration_repeats_it(tmp_path):
    (q, k, v), measuring = tensors(), Runtime(min_recall=0.7, **SPARSE)
    q[:, :, 0] = k[:, :, 0] * 4  # this head looks at itself, and the other everywhere
    measuring.set_step(0, 1)
    out = measuring.attention(q, k, v, layer=0, grid=GRID)
    assert min(measuring.report().recall.lowest[0]) >= 0.7 and measuring.report().density < 0.8
    measuring.save_calibration(tmp_path / "saved")
    following = Runtime(min_recall=0.7, calibration=tmp_path / "saved", **SPARSE)
    following.set_step(0, 1)
    assert torch.equal(following.attention(q, k, v, layer=0, grid=GRID), out)


@pytest.mark.parametrize("dense_layers", [0, 1])
def test_padding_gets_no_weight_in_sparse_and_dense_layers(dense_layers):
    grid, lengths = TokenGrid(13, 88, 24), torch.tensor([13 * 88 + 3, 13 * 88 + 24])
    (q, k, v), runtime = tensors(grid.tokens, batch=2), Runtime(**{**SPARSE, "dense_layers": dense_layers})
    want = exact(q, k, v, None if dense_layers else radial_layout(13, 88, 24, "wan", 1.0, 64), lengths)
    k[0, -21:] = v[0, -21:] = torch.nan
    torch.testing.assert_close(runtime.attention(q, k, v, layer=0, grid=grid, kv_lengths=lengths), want)


def test_gradients_reach_the_model():
    model, x = Model(Runtime(**SPARSE), layers=1), tensors()[0].flatten(2)
    layout = radial_layout(13, 88, decay_factor=1.0, block_size=64)
    got, want = (
        torch.autograd.grad(model(x, attend).square().mean(), model.projections[0].weight)
        for attend in (None, lambda _, *qkv: exact(*qkv, layout))
    )
    torch.testing.assert_close(got, want)


def test_a_users_own_layout():
    kept = torch.rand(2, 18, 18, generator=torch.Generator().manual_seed(0)) < 0.3
    layout, (q, k, v) = BlockLayout.from_dense(kept, GRID.tokens, 64), tensors()
    runtime = Runtime("wan2.1-14b", pattern=layout, **SPARSE)
    torch.testing.assert_close(runtime.attention(q, k, v, layer=0, grid=GRID), exact(q, k, v, layout))
    assert runtime.report().density == pytest.approx(layout.density)
    with pytest.raises(InputError, match="build a layout for this size"):
        runtime.attention(*tensors(9 * 88), layer=0, grid=TokenGrid(9, 88))
    with pytest.raises(InputError, match="density does not apply"):
        Runtime(pattern=layout, density=0.5)


def test_a_mask_that_chooses_by_content():
    (q, k, v), runtime = tensors(batch=2), Runtime(pattern=BestBlocks(), **SPARSE)
    out = runtime.attention(q, k, v, layer=0, grid=GRID)
    scores = torch.einsum("bqhd,bkhd->bhqk", q[:, ::64], k[:, ::64])
    for item, kept in enumerate(scores >= scores.topk(4).values[..., -1:]):
        want = exact(*(t[item, None] for t in (q, k, v)), BlockLayout.from_dense(kept, GRID.tokens, 64))
        torch.testing.assert_close(out[item, None], want)
    assert runtime.report().density == pytest.approx(4 / 18) and runtime.layout is None


def test_it_is_never_silently_dense():
    with pytest.warns(UserWarning, match="too small to gain"):
        (runtime := Runtime(dense_steps=0)).attention(*tensors(256), layer=1, grid=TokenGrid(2, 128))
    assert runtime.report().dense_calls == 1 and runtime.report().notes
    with pytest.warns(UserWarning, match="step is unknown"):
        Runtime(backend="reference").attention(*tensors(), layer=1, grid=GRID)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda runtime: pickle.loads(pickle.dumps(runtime))])
def test_a_copy_keeps_the_settings_and_the_step(copied):
    runtime = Runtime(**{**SPARSE, "dense_steps": 1})
    runtime.set_step(1, 2)
    out, clone = runtime.attention(*tensors(), layer=0, grid=GRID), copied(runtime)
    assert torch.equal(clone.attention(*tensors(), layer=0, grid=GRID), out)
    assert clone.report().sparse_calls == runtime.report().sparse_calls == 1


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (lambda: Runtime("sora"), "unknown preset 'sora'; choose from"),
        (lambda: Runtime(dense_step=1), "no setting 'dense_step'"),
        (lambda: Runtime(pattern=torch.ones(2, 2)), "use BlockLayout.from_dense"),
        (lambda: Runtime(compile=True), "no setting 'compile'"),
        (lambda: Runtime().set_step(2, 2), "count from 0"),
        (lambda: Runtime().attention(*tensors().transpose(2, 3), layer=0, grid=GRID), "batch, tokens, heads"),
        (lambda: Runtime().attention(*tensors(), layer=-1, grid=GRID), "layer"),
        (lambda: Runtime().save_calibration("unused"), "nothing was measured"),
    ],
)
def test_bad_input(action, cause):
    with pytest.raises(InputError, match=cause):
        action()


def test_the_report_has_the_time_of_attention_and_of_the_run(monkeypatch):
    runtime, ticks = Runtime(**SPARSE), iter([1, 3, 4, 5, 9, 11])
    assert runtime.report().attention_share is None
    monkeypatch.setattr("radial_attn.runtime.report.attention_clock._now", lambda device: next(ticks))
    with torch.no_grad():
        Model(runtime)(torch.randn(1, GRID.tokens, 32))
    report = runtime.report()
    assert (report.attention_seconds, report.run_seconds, report.to_dict()["attention_share"]) == (5, 10, 0.5)
    assert "5.0 s of 10.0 s in self-attention (50%)" in str(report)


@pytest.mark.gpu
def test_attention_is_timed_on_the_gpu_without_making_the_host_wait():
    runtime, (q, k, v) = Runtime(**{**SPARSE, "backend": "triton"}), tensors().to("cuda", torch.bfloat16)
    runtime.attention(q, k, v, layer=0, grid=GRID)
    torch.cuda.set_sync_debug_mode("error")
    try:
        runtime.attention(q, k, v, layer=1, grid=GRID)
        runtime.set_step(1, 2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    runtime.attention(q, k, v, layer=0, grid=GRID)
    assert 0 < runtime.report().attention_share <= 1


@pytest.mark.filterwarnings("ignore:radial_attn. dense_steps")
def test_steps_sets_each_step_and_starts_a_new_report():
    runtime = Runtime(pattern="radial", dense_steps=1, dense_layers=0, backend="reference")
    q = torch.randn(1, 8 * 128, 1, 16)
    for timesteps, counts in (("a", (0, 1)), ("a", (0, 1)), ("abc", (2, 3))):
        for i, timestep in enumerate(runtime.steps(timesteps)):
            assert timestep == timesteps[i]
            runtime.attention(q, q, q, layer=0, grid=TokenGrid(8, 128))
        assert (runtime.report().sparse_calls, runtime.report().calls) == counts


def attend(runtime):
    q = torch.ones(1, 4 * 128, 1, 16)
    runtime.attention(q, q, q, layer=0, grid=TokenGrid(4, 128))


def counts(runtime):
    report = runtime.report()
    return report.steps, report.dense_calls, report.sparse_calls


@pytest.mark.parametrize(("ending", "steps"), [("running out", 4), ("break", 2), ("exception", 2)])
def test_after_the_loop_of_steps_the_step_is_unknown_again(ending, steps):
    runtime = Runtime(**{**SPARSE, "dense_steps": 1})
    with suppress(KeyboardInterrupt):
        for step in runtime.steps(range(4)):
            attend(runtime)
            if step == 1 and ending == "break":
                break
            if step == 1 and ending == "exception":
                raise KeyboardInterrupt
    assert counts(runtime) == (steps, 1, steps - 1)
    with pytest.warns(UserWarning, match="step is unknown"):
        attend(runtime)
    attend(runtime)
    assert counts(runtime) == (0, 0, 2)


def test_an_abandoned_loop_of_steps_does_not_end_a_later_one():
    runtime = Runtime(**{**SPARSE, "dense_steps": 1})
    next(abandoned := runtime.steps(range(4)))
    for _ in runtime.steps(range(2)):
        abandoned.close()
        attend(runtime)
    assert counts(runtime) == (2, 1, 1)


def test_two_threads_have_their_own_steps_and_reports():
    runtime, meeting = Runtime(**{**SPARSE, "dense_steps": 0.5}), threading.Barrier(2, timeout=60)

    def work(total):
        for step in runtime.steps(range(total)):
            if step < 2:
                meeting.wait()
            attend(runtime)
        meeting.wait()
        return counts(runtime)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, (2, 6))) == [(2, 1, 1), (6, 3, 3)]


def test_a_loop_may_hand_its_calls_to_another_thread_and_the_main_thread_reads_a_later_report():
    runtime = Runtime(**{**SPARSE, "dense_steps": 1})
    with ThreadPoolExecutor(1) as pool:
        for step in range(3):
            runtime.set_step(step, 3)
            pool.submit(attend, runtime).result()
        assert counts(runtime) == (3, 1, 2)
        pool.submit(lambda: [attend(runtime) for _ in runtime.steps(range(2))]).result()
    assert counts(runtime) == (2, 1, 1)


@pytest.mark.filterwarnings("ignore:radial_attn")
@pytest.mark.parametrize(
    ("dtype", "cause"), [(torch.float32, "takes bfloat16 or float16"), (torch.bfloat16, "triton is not installed")]
)
def test_the_report_says_why_a_gpu_has_no_kernel(monkeypatch, dtype, cause):
    monkeypatch.setattr("radial_attn.backends.machine.arch_of", lambda device: 89)
    monkeypatch.setattr("radial_attn.backends.tiled.why_no_import", lambda name, fix: f"{name} is not installed; {fix}")
    runtime = Runtime(quality="balanced")
    runtime.routes(TokenGrid(21, 1560), torch.device("cuda", 0), dtype, 128, gradients=False, is_padded=False)
    assert cause in runtime.report().notes[1]
