"""The node in a real ComfyUI, against ComfyUI's own attention under the same mask.

Set COMFYUI_DIR to its folder, and COMFYUI_PYTHON to its interpreter if that is not this one.
"""

import json
import os
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from tests.comfyui.server import ROOT, Graph, serving
from tests.comfyui.tiny import CASES, FRAME, FRAMES, TEXT, latent, noise

pytestmark = pytest.mark.skipif("COMFYUI_DIR" not in os.environ, reason="set COMFYUI_DIR to a ComfyUI folder")
WAN = CASES["wan"]
RADIAL = {"quality": "balanced", "pattern": "hunyuan", "backend": "reference"}
SELECTING = {"selects_attention": True}
ADAPTIVE = {"quality": "balanced", "density": 0.25, "warmup_density": 1.0, "backend": "reference"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(os.environ["COMFYUI_DIR"], tmp_path_factory.mktemp("ComfyUI with spaces")) as server:
        yield server


class Workflow(Graph):
    """A tiny model with its inputs. The methods add nodes, and each returns a link."""

    def __init__(self, case, negative_tokens=TEXT):
        self.case, self.model = case, self.add("TinyModel", config=json.dumps(case.config))
        self.positive, self.negative = self.prompt(TEXT, 1), self.prompt(negative_tokens, 2)
        self.latent = self.add("EmptyLatents", shapes=json.dumps(case.latents[:1]))

    def prompt(self, tokens, seed):
        spec = {"text": noise(1, tokens, self.case.text_width), **self.case.conditioning}
        return self.add("RandomConditioning", spec=json.dumps(spec), seed=seed)

    def ours(self, model, settings=RADIAL):
        return self.add("RadialAttention", model=model, **settings)

    def masked(self, model, frames=(FRAMES,), sigma=0.9999, **more):
        """By default, the first step is dense and no other."""
        grids = [{"frames": count, "tokens_per_frame": FRAME, **self.case.others} for count in frames]
        spec = {"grids": grids, "layers": self.case.layers, "sigma": sigma, **more}
        return self.add("MaskedAttention", model=model, spec=json.dumps(spec))

    def sample(self, model, latent=None, **changes):
        if latent is None and len(self.case.latents) > 1:
            sound = self.add("EmptyLatents", shapes=json.dumps(self.case.latents[1:]))
            latent = self.add("LTXVConcatAVLatent", video_latent=self.latent, audio_latent=sound)
        inputs = {"add_noise": "enable", "noise_seed": 0, "steps": 3, "cfg": 1.0, "sampler_name": "euler"}
        inputs |= {"scheduler": "simple", "start_at_step": 0, "end_at_step": 99, "return_with_leftover_noise": "enable"}
        inputs |= {"positive": self.positive, "negative": self.negative, "latent_image": latent or self.latent}
        return self.add("KSamplerAdvanced", model=model, **inputs | changes)


def sparse_counts(log):
    """Of each report, the sparse calls and all the calls."""
    return [tuple(map(int, pair)) for pair in re.findall(r"(\d+) of (\d+) calls ran sparse", log)]


def check(server, flow, sample, ours=None, expected=None, share=0.01):
    """`sample` gives the same with the node as with the mask, and something else with neither. Returns the log."""
    actual, log = server.run(flow, sample(ours or flow.ours(flow.model)))
    wanted = server.run(flow, sample(expected or flow.masked(flow.model)))[0]
    dense = server.run(flow, sample(flow.model))[0]
    assert (actual - wanted).norm() < share * (dense - wanted).norm()
    return log


def test_it_loads_with_quality_as_its_one_visible_choice(server):
    inputs = server.ask("/object_info/RadialAttention")["RadialAttention"]["input"]
    assert list(inputs["required"]) == ["model", "quality"]
    assert all(options["advanced"] for _, options in inputs["optional"].values())
    assert server.ask("/workflow_templates") == {"radial-attn": ["radial_attention_wan2.1"]}
    assert "/extensions/radial-attn/advanced.js" in server.ask("/extensions")
    assert "Unable to parse pyproject.toml" not in server.log.read_text(errors="replace")


@pytest.mark.parametrize("name", CASES)
def test_each_model_under_the_radial_mask(server, name):
    flow = Workflow(case := CASES[name])
    log = check(server, flow, flow.sample)
    assert f"on {case.name}: {2 * (case.layers - 1)} of {3 * case.layers} calls ran sparse" in log
    assert "2 of 3 sparse" in log


@pytest.mark.parametrize("name", ["wan", "scail", "hunyuan1.5", "ltx2", "kandinsky5", "minimax-h3"])
def test_adaptive_attention_keeps_the_right_tokens_exact(server, name):
    flow = Workflow(CASES[name])
    check(server, flow, flow.sample, flow.ours(flow.model, ADAPTIVE), flow.masked(flow.model, density=0.25))


def test_quality_alone_is_enough(server):
    flow = Workflow(replace(WAN, latents=[latent(16, 64)]))
    values, log = server.run(flow, flow.sample(flow.ours(flow.model, {"quality": "fast"}), steps=2))
    assert values.isfinite().all()
    if not torch.cuda.is_available():
        assert "adaptive, quality fast" in log


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_wan_on_the_gpu_kernels(server, precision):
    config = {**WAN.config, "dim": 256, "precision": precision}
    flow = Workflow(replace(WAN, config=config, latents=[latent(16, 128)]))
    backend = "hopper" if torch.cuda.get_device_capability() == (9, 0) else "triton"  # two heads would lose auto's race
    radial = flow.ours(flow.model, {**RADIAL, "backend": backend})
    log = check(server, flow, flow.sample, radial, flow.masked(flow.model, (128,)), share=0.5)
    assert f"2 calls on {backend}" in log

    dense, masked = (server.run(flow, flow.sample(model))[0] for model in (flow.model, radial))
    adaptive, log = server.run(flow, flow.sample(flow.ours(flow.model, {"quality": "balanced", "backend": backend})))
    assert re.search(f"calls on {backend}, density .*, adaptive, quality balanced", log)
    assert (adaptive - dense).norm() < (masked - dense).norm()


def test_two_chained_samplers_warm_up_once(server):
    flow = Workflow(WAN)

    def chained(model):
        first = flow.sample(model, steps=5, end_at_step=2)
        return flow.sample(model, first, steps=5, start_at_step=2, add_noise="disable")

    assert sparse_counts(check(server, flow, chained)) == [(1, 4), (3, 6)]


@pytest.mark.parametrize(("negative_tokens", "forwards"), [(TEXT, 1), (TEXT - 1, 2)], ids=["batched", "apart"])
def test_guidance(server, negative_tokens, forwards):
    flow = Workflow(WAN, negative_tokens)
    log = check(server, flow, lambda model: flow.sample(model, cfg=3.0))
    assert sparse_counts(log) == [(2 * forwards, 6 * forwards)]


@pytest.mark.parametrize(("sampler", "sparse"), [("heun", 4), ("dpm_2", 3)])
def test_a_second_order_sampler(server, sampler, sparse):
    """Heun's second forward is at the next step's noise level, and DPM-2's lies within its own step."""
    flow = Workflow(WAN)
    second_step = 0.942  # 2/3 under Wan's shift of 8
    expected = flow.masked(flow.model, sigma=second_step)
    log = check(server, flow, lambda model: flow.sample(model, sampler_name=sampler), expected=expected)
    assert sparse_counts(log) == [(sparse, 10)]
    assert "2 of 3 sparse" in log


def test_context_windows_of_two_lengths(server):
    flow = Workflow(replace(WAN, latents=[latent(16, 20)]))
    windows = {"context_length": 12, "context_overlap": 4, "context_schedule": "standard_static", "context_stride": 1}
    windows |= {"closed_loop": False, "fuse_method": "pyramid", "dim": 2, "freenoise": False, "causal_window_fix": True}
    windows |= {"cond_retain_index_list": "", "latent_retain_index_list": "", "split_conds_to_windows": False}

    def sample(model):
        return flow.sample(flow.add("ContextWindowsManual", model=model, **windows))

    assert sparse_counts(check(server, flow, sample, expected=flow.masked(flow.model, (12, 13)))) == [(4, 12)]


def test_a_lora_before_or_after_it(server):
    torch.manual_seed(0)
    (folder := server.folder / "models" / "loras").mkdir(parents=True, exist_ok=True)
    layer = "diffusion_model.blocks.1.self_attn.q"
    weights = {f"{layer}.lora_down.weight": torch.randn(4, 64) / 8, f"{layer}.lora_up.weight": torch.randn(64, 4)}
    save_file(weights, folder / "tiny.safetensors")
    flow = Workflow(WAN)

    def lora(model):
        return flow.add("LoraLoaderModelOnly", model=model, lora_name="tiny.safetensors", strength_model=1.0)

    plain, adapted = flow.masked(flow.model), flow.masked(lora(flow.model))
    assert not torch.allclose(*(server.run(flow, flow.sample(model))[0] for model in (plain, adapted)), atol=1e-3)
    for ours in (flow.ours(lora(flow.model)), lora(flow.ours(flow.model))):
        check(server, flow, flow.sample, ours, adapted)


def test_another_attention_node_before_or_after_it_runs_the_other_calls(server):
    flow = Workflow(WAN)
    before = flow.add("SharperAttention", model=flow.model)
    for ours in (flow.ours(before), flow.add("SharperAttention", model=flow.ours(flow.model))):
        check(server, flow, flow.sample, ours, flow.masked(before))


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", ["wan", "minimax-h3"])
def test_the_attention_that_a_checkpoint_selects_runs_the_other_calls(server, name, is_compiled):
    """The first step is dense, so its latents must be those of the checkpoint alone."""
    plain, flow = Workflow(CASES[name]), Workflow(replace(CASES[name], config={**CASES[name].config, **SELECTING}))
    wanted, unselected = (server.run(each, each.sample(each.model, end_at_step=1))[0] for each in (flow, plain))
    if torch.equal(wanted, unselected):
        pytest.skip("in this release of ComfyUI, that model's checkpoints select no attention")
    ours = flow.ours(flow.model)
    if is_compiled:
        ours = flow.add("TorchCompileModel", model=ours, backend="cudagraphs")
    actual, log = server.run(flow, flow.sample(ours, end_at_step=1))
    assert (actual - wanted).norm() < 0.01 * (unselected - wanted).norm()
    assert sparse_counts(log) == [(0, 2)]
    assert sparse_counts(server.run(flow, flow.sample(ours))[1]) == [(2, 6)]


def test_comfyuis_own_attention_node_after_it(server):
    flow = Workflow(CASES["minimax-h3"])
    ours = flow.add("ModelAttentionBackend", model=flow.ours(flow.model), attention="pytorch attention")
    assert sparse_counts(check(server, flow, flow.sample, ours)) == [(2, 6)]


def test_the_given_model_stays_dense(server):
    flow = Workflow(WAN)
    before = server.run(flow, flow.sample(flow.model))[0]
    server.run(flow, flow.sample(flow.ours(flow.model)))
    after, log = server.run(flow, flow.sample(flow.model, end_at_step=98))  # another input, so that it is not cached
    assert torch.equal(before, after)
    assert "3/3" in log
    assert not sparse_counts(log)


def test_a_compiled_model(server):
    flow = Workflow(WAN)
    ours = flow.add("TorchCompileModel", model=flow.ours(flow.model), backend="cudagraphs")
    assert sparse_counts(check(server, flow, flow.sample, ours)) == [(2, 6)]


@pytest.mark.parametrize("name", ["ltx", "ltx2"])
def test_ltx_guides(server, name):
    def guided(strength):
        flow = Workflow(replace(CASES[name], others={"text_tokens": FRAME}))
        inputs = {"positive": flow.positive, "negative": flow.negative, "latent": flow.latent, "strength": strength}
        guide = flow.add("RandomGuide", **inputs)[0]
        flow.positive, flow.negative, flow.latent = ([guide, output] for output in range(3))
        return flow

    flow = guided(1.0)
    assert f"{FRAMES} frames x {FRAME} + {FRAME} " in check(server, flow, flow.sample)
    flow = guided(0.5)
    actual, log = server.run(flow, flow.sample(flow.ours(flow.model)))
    assert torch.equal(actual, server.run(flow, flow.sample(flow.model))[0])
    assert "6 calls ran dense because the model weights or masks its attention" in log


def test_the_padding_of_a_hunyuan_prompt_stays_hidden(server):
    """At a density of 1, the node's kernel must give what ComfyUI's attention gives with the padding mask."""
    mask = {"attention_mask": {"tensor": [[1] * 10 + [0] * (TEXT - 10)]}}
    flow = Workflow(replace(CASES["hunyuan"], conditioning={**CASES["hunyuan"].conditioning, **mask}))
    actual, log = server.run(flow, flow.sample(flow.ours(flow.model, {**ADAPTIVE, "density": 1.0})))
    torch.testing.assert_close(actual, server.run(flow, flow.sample(flow.model))[0], atol=2e-5, rtol=0)
    assert sparse_counts(log) == [(2, 6)]


def test_forwards_that_a_cache_skips_are_reported(server):
    flow = Workflow(WAN)
    cache = {"reuse_threshold": 3.0, "start_percent": 0.0, "end_percent": 1.0, "verbose": False}
    log = server.run(flow, flow.sample(flow.add("EasyCache", model=flow.ours(flow.model), **cache), steps=6))[1]
    skipped = int(re.search(r"skipped (\d+)/6", log)[1])
    assert f"{2 * skipped} calls never reached this node" in log


def test_an_unknown_model_is_refused(server):
    flow = Workflow(replace(WAN, config={**WAN.config, "model_type": "animate2", "in_dim": 36}))
    with pytest.raises(RuntimeError, match="WanAnimate2Model; bypass the node"):
        server.run(flow, flow.sample(flow.ours(flow.model)))


def test_the_example_workflow_fits_the_nodes(server):
    """Every link joins an output to an input of its type, and every required input has a link or a value."""
    workflow = json.loads((ROOT / "example_workflows" / "radial_attention_wan2.1.json").read_bytes())
    known, nodes = server.ask("/object_info"), {node["id"]: node for node in workflow["nodes"]}
    for _, source, output, target, slot, kind in workflow["links"]:
        assert known[nodes[source]["type"]]["output"][output] == kind
        assert known[nodes[target]["type"]]["input"]["required"][nodes[target]["inputs"][slot]["name"]][0] == kind
    for node in nodes.values():
        linked = [entry for entry in node.get("inputs", ()) if entry["link"] is not None]
        assert len(linked) + len(node.get("widgets_values", ())) >= len(known[node["type"]]["input"]["required"])
