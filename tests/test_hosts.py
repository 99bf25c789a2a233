"""The listings of docs/runtime.md, in the real hosts. Set WAN_DIR or DIFFSYNTH_DIR to a clone's folder."""

import os
import re
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import radial_attn

_, WAN, DIFFSYNTH = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs" / "runtime.md").read_text(encoding="utf-8"), re.DOTALL
)
SIZE = {"dim": 64, "ffn_dim": 64, "num_heads": 2, "num_layers": 2, "text_dim": 32, "freq_dim": 32}
HEIGHT, WIDTH, FRAME, STEPS = 128, 256, 128, 3


def on_the_path(variable, monkeypatch):
    if variable not in os.environ:
        pytest.skip(f"set {variable} to the host's folder")
    monkeypatch.syspath_prepend(os.environ[variable])


def seeded(make, seed):
    """A model whose matrices are all random. Wan would start its last layer at zero."""
    torch.manual_seed(seed)
    model = make().requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.normal_(std=weight[0].numel() ** -0.5)
    return model


class StockAttention:
    """Torch's attention. With `is_masked`, the second layer's is under the radial mask from the second step on."""

    def __init__(self, is_masked):
        self.calls, self.is_masked = count(), is_masked

    def __call__(self, q, k, v, **_):
        mask = None
        if q.shape == k.shape and (call := next(self.calls)) % 2 and call >= 4 and self.is_masked:
            blocks = radial_attn.radial_layout(q.shape[1] // FRAME, FRAME, pattern="hunyuan").to_dense()
            mask = blocks.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), mask).transpose(1, 2)


class Wan:
    """The host's pipeline with tiny transformers. Prompts are noise, and the video is left as latents."""

    listing = WAN

    def __init__(self, monkeypatch):
        on_the_path("WAN_DIR", monkeypatch)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)  # importing `wan` asks for it
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
        self.monkeypatch = monkeypatch

    def pipeline(self, attention):
        import wan

        class Encoder(torch.nn.Module):
            model = torch.nn.Identity()

            def forward(self, prompts, device):
                return [torch.randn(9, 32, generator=torch.Generator().manual_seed(len(prompts[0])))]

        self.monkeypatch.setattr(wan.modules.model, "flash_attention", attention)
        self.monkeypatch.setattr(wan.text2video, "tqdm", iter)
        pipe, is_wan22 = object.__new__(wan.WanT2V), hasattr(wan, "WanTI2V")
        for seed, name in enumerate(["high_noise_model", "low_noise_model"] if is_wan22 else ["model"]):
            setattr(pipe, name, seeded(lambda: wan.modules.model.WanModel(**SIZE), seed))
        vars(pipe).update(device=torch.device("cpu"), rank=0, sp_size=1, t5_cpu=True, init_on_cpu=False, boundary=0.875)
        vars(pipe).update(num_train_timesteps=1000, param_dtype=torch.bfloat16, sample_neg_prompt="blurred")
        vars(pipe).update(vae_stride=(4, 8, 8), patch_size=(1, 2, 2), text_encoder=Encoder())
        pipe.vae = SimpleNamespace(model=SimpleNamespace(z_dim=16), decode=list)
        return pipe

    def generate(self, pipe, frames):
        return pipe.generate("a fox", size=(WIDTH, HEIGHT), frame_num=frames, sampling_steps=STEPS, seed=0)


class DiffSynth:
    """Likewise."""

    listing = DIFFSYNTH

    def __init__(self, monkeypatch):
        on_the_path("DIFFSYNTH_DIR", monkeypatch)
        self.monkeypatch = monkeypatch

    def pipeline(self, attention):
        from diffsynth.models import wan_video_dit
        from diffsynth.pipelines.wan_video import WanVideoPipeline

        def flat(q, k, v, num_heads):
            return attention(*(t.unflatten(2, (num_heads, -1)) for t in (q, k, v))).flatten(2)

        self.monkeypatch.setattr(wan_video_dit, "flash_attention", flat)
        pipe = WanVideoPipeline(device="cpu", torch_dtype=torch.float32)
        config = {**SIZE, "in_dim": 16, "out_dim": 16, "eps": 1e-6, "patch_size": (1, 2, 2), "has_image_input": False}
        pipe.dit, pipe.dit2 = (seeded(lambda: wan_video_dit.WanModel(**config), seed) for seed in (0, 1))
        pipe.text_encoder = lambda ids, mask: torch.randn(1, 9, 32, generator=torch.Generator().manual_seed(int(ids)))
        pipe.tokenizer = lambda prompt, **_: (torch.tensor(len(prompt)), torch.ones(1, 9))
        pipe.vae = SimpleNamespace(model=SimpleNamespace(z_dim=16), upsampling_factor=8, decode=lambda x, **_: x)
        pipe.vae_output_to_video = lambda latents: latents
        return pipe

    def generate(self, pipe, frames):
        return pipe(prompt="a fox", seed=0, height=HEIGHT, width=WIDTH, num_frames=frames, num_inference_steps=STEPS)


@pytest.fixture(params=[Wan, DiffSynth])
def host(request, monkeypatch):
    return request.param(monkeypatch)


def run(host, listing, frames):
    names = {"pipe": host.pipeline(StockAttention(False)), "prompt": "a fox", "height": HEIGHT, "width": WIDTH}
    exec(listing, names := names | {"frames": frames, "steps": STEPS})
    return names["video"], names["runtime"].report()


def test_the_listing_as_it_stands(host):
    video, report = run(host, host.listing, frames=253)
    assert video.isfinite().all()
    assert (report.steps, report.sparse_steps, report.sparse_calls, report.calls) == (3, 2, 4, 12)


def test_the_listing_against_stock_attention_under_the_same_mask(host):
    radial = host.listing.replace('quality="balanced"', 'pattern="hunyuan", dense_steps=1, backend="reference"')
    actual = run(host, radial, frames=45)[0]
    wanted, dense = (host.generate(host.pipeline(StockAttention(masked)), 45) for masked in (True, False))
    assert (actual - wanted).norm() < 0.01 * (dense - wanted).norm()
