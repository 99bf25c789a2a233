"""The error, the verdict and the choices of a report."""

import json
import math
import warnings
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import radial_attn
from radial_attn import InputError, Runtime, TokenGrid
from radial_attn.runtime.report.sampler import Sampler
from tests import tiny
from tests.adapters.oracle import forward, generate

GRID = TokenGrid(8, 128)
PLAIN = {"backend": "reference", "dense_steps": 0, "dense_layers": 0}


def heads(kinds, tokens=GRID.tokens, seed=0):
    """A head for each letter. One of kind `c` has tight clusters, which need few blocks, and `n` is noise."""
    generator = torch.Generator().manual_seed(seed)

    def noise(*shape):
        return torch.randn(*shape, generator=generator)

    def clustered():
        return 7 * F.normalize(noise(8, 16))[torch.arange(tokens) % 8] + 0.1 * noise(tokens, 16)

    q = torch.stack([clustered() if kind == "c" else 0.5 * noise(tokens, 16) for kind in kinds], 1)[None]
    return q, q, noise(*q.shape)


def true_error(out, *inputs):
    dense = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2)
    return float((out - dense).norm() / dense.norm())


def test_a_tolerance_that_held_is_reported_with_the_choices(tmp_path):
    runtime, inputs = Runtime(tolerance=0.03, **PLAIN), [heads("cn"), heads("nc")]
    outs = [runtime.attention(*own, layer=layer, grid=GRID) for layer, own in enumerate(inputs)]
    report = runtime.report()
    assert (report.method, report.outcome) == ("adaptive", "held") and "ceiling" not in report.verdict
    errors = [true_error(out, *own) for out, own in zip(outs, inputs, strict=True)]
    assert report.error.mean == pytest.approx(errors, rel=0.3, abs=1e-4)
    assert report.check.rms_ratio == pytest.approx(report.error.rms / 0.03)
    assert report.choices.dense == [[0, 1], [1, 0]] and report.choices.adaptive == [[1, 0], [0, 1]]
    assert report.density == pytest.approx(torch.tensor(report.choices.density).mean())
    text, record = str(report), json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert text.startswith("Adaptive attention") and report.verdict in text and report.choices.summary() in text
    assert record["verdict"] == report.verdict and record["choices"]["density"] == report.choices.density
    report.choices.draw(tmp_path / "choices.png")
    assert (38, 38, 38, 255) in {colour for _, colour in Image.open(tmp_path / "choices.png").getcolors(2**20)}
    with pytest.raises(InputError, match="end the name with"):
        report.choices.draw(tmp_path / "choices.gif")


def test_a_miss_names_the_ceiling_and_the_layer_and_warns_once_when_the_run_ends():
    runtime = Runtime(tolerance=0.03, density=0.4, **PLAIN)
    with pytest.warns(UserWarning, match="missed") as caught:
        for _ in runtime.steps(range(2)):
            runtime.attention(*heads("c"), layer=0, grid=GRID)
            runtime.attention(*heads("n"), layer=1, grid=GRID)
            assert not caught
        assert len(caught) == 1
        report = runtime.report()
    assert len(caught) == 1 and report.outcome == "missed"
    assert "in layer 1" in report.verdict and "density=0.4 bound in 2 of 4 calls" in report.verdict
    held = replace(report, check=replace(report.check, rms_ratio=1.1, worst_ratio=1.5))
    assert held.outcome == "held" and "bound in 2 of 4 calls" in held.verdict
    for over in ({"rms_ratio": 1.11}, {"worst_ratio": 1.51}):
        assert replace(held, check=replace(held.check, **over)).outcome == "missed"
    quantised = replace(report.check, capped_calls=0, backend="int8", worst_tolerance=0.005)
    assert "int8's rounding" in replace(report, check=quantised).verdict


@pytest.mark.filterwarnings("ignore:radial_attn")
def test_a_pipeline_warns_of_a_miss_and_its_warm_up_is_judged_by_the_tighter_tolerance():
    pipe = tiny.wan()
    handle = radial_attn.apply(pipe, tolerance=0.004, warmup_density=0.2, **{**PLAIN, "dense_steps": 1})
    with pytest.warns(UserWarning, match="missed.*warmup_density=0.2 bound"):
        generate(pipe)
    check = handle.report().check
    assert check.tolerances == [0.004, 0.001] and check.worst_tolerance == 0.001
    assert check.worst_ratio == pytest.approx(max(handle.report().error.highest) / 0.001)


@pytest.mark.filterwarnings("ignore:radial_attn")
def test_rounding_is_named_when_it_is_above_the_tolerance():
    runtime = Runtime(tolerance=0.0005, **PLAIN)
    runtime.attention(*(x.bfloat16() for x in heads("n")), layer=0, grid=GRID)
    assert "bfloat16's rounding" in runtime.report().verdict


def test_a_run_that_gained_nothing_says_why():
    runtime = Runtime(tolerance=0.03, **PLAIN)
    runtime.attention(*heads("n"), layer=0, grid=GRID)
    with pytest.warns(UserWarning, match="nothing was gained.*like noise"):
        assert "ran sparse" not in str(runtime.report())
    for settings, why in [({"tolerance": 0}, "asks for dense"), ({"dense_steps": 1.0}, "no call ran sparse")]:
        runtime = Runtime(**{**PLAIN, **settings})
        runtime.attention(*heads("n"), layer=0, grid=GRID)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert runtime.report().outcome == "dense" and why in runtime.report().verdict


@pytest.mark.filterwarnings("ignore:radial_attn")
def test_items_sizes_and_calls_that_are_not_finite_are_counted_apart():
    batch = [torch.cat(items) for items in zip(heads("c"), heads("n"), strict=True)]
    runtime, noise = (Runtime(tolerance=0.03, density=0.4, **PLAIN) for _ in range(2))
    noise.attention(*heads("n"), layer=0, grid=GRID)
    runtime.attention(*batch, layer=0, grid=GRID)
    runtime.attention(*heads("c", 16 * 128), layer=0, grid=TokenGrid(16, 128))
    q, k, v = heads("c")
    runtime.attention(q, k, v * math.nan, layer=1, grid=GRID)
    report = runtime.report()
    assert report.check.worst_ratio == pytest.approx(noise.report().check.worst_ratio, rel=1e-4)
    assert (report.check.calls, report.check.not_finite_calls, report.error.layers) == (3, 1, ["0"])
    assert "not finite" in report.notes[0] and json.dumps(report.to_dict(), allow_nan=False)
    assert replace(report, check=replace(report.check, rms_ratio=1, worst_ratio=1)).outcome == "unmeasured"


@pytest.mark.parametrize("grid", [TokenGrid(16, 128), TokenGrid(16, 128, query_frames=2)])
def test_a_fixed_mask_has_its_error_sampled_and_nothing_else_changes(grid):
    runtime, (q, k, v) = Runtime(pattern="radial", decay_factor=0.2, **PLAIN), heads("n", grid.tokens)
    q, state = q[:, -grid.query_tokens :].clone().requires_grad_(), torch.get_rng_state()
    outs = [runtime.attention(q, k, v, layer=0, grid=grid) for _ in range(5)]
    report = runtime.report()
    assert (report.error.calls, report.method, report.outcome) == (4, "radial", "measured")
    assert report.error.rms == pytest.approx(true_error(outs[0].detach(), q.detach(), k, v), rel=0.1)
    assert "times the 0.045 of quality='fast'" in report.verdict and "measured in 4 of the calls" in str(report)
    assert "within the 0.03 of quality='balanced'" in replace(report, error=replace(report.error, rms=0.02)).verdict
    assert torch.equal(outs[0], outs[4]) and torch.equal(torch.get_rng_state(), state)
    assert torch.equal(*(torch.autograd.grad(out.square().sum(), q)[0] for out in outs[::4]))


def test_samples_are_few_and_reach_every_layer_of_both_experts():
    sampler, calls = Sampler(), [f"{expert}.{layer}" for expert in "ab" for _ in range(40) for layer in range(32)]
    picked = [layer for layer in calls if sampler.picks(layer, 32_760)]
    assert len(picked) < len(calls) / 30 and set(picked) == set(calls)


def test_causal_chunks_say_that_they_are_not_measured():
    runtime = Runtime(pattern="radial", **PLAIN)
    runtime.attention(*heads("n"), layer=0, grid=TokenGrid(8, 128, causal=256))
    assert runtime.report().outcome == "unmeasured" and "causal chunks" in runtime.report().verdict


@pytest.mark.filterwarnings("ignore:radial_attn")
@pytest.mark.parametrize("settings", [{"tolerance": 0.03}, {"pattern": "radial"}])
def test_compiled_layers_share_a_graph_and_check_a_tolerance(settings):
    model, graphs = tiny.wan_transformer(), []
    with radial_attn.apply(model, **settings, **PLAIN) as eager:
        forward(model)
    torch.compiler.reset()
    handle = radial_attn.apply(model, **settings, **PLAIN)
    for block in model.blocks:
        block.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True, dynamic=False)
    forward(model)
    first = len(graphs)
    for _ in range(2):
        forward(model)
    report = handle.report()
    assert len(graphs) == first <= 2  # the first block's input has other strides
    if "tolerance" in settings:
        assert report.error.calls == 6 and report.error.mean == pytest.approx(eager.report().error.mean, rel=1e-3)
    else:
        assert report.outcome == "unmeasured" and "measure=True" in report.verdict
