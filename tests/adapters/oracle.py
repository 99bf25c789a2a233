"""What a patched model must equal: the stock model, with the radial mask given to torch's attention token by token."""

import contextlib
import itertools
from dataclasses import replace
from unittest import mock

import torch
import torch.nn.functional as F

import radial_attn
from radial_attn import adaptive_attention
from tests import tiny

# 128x176x49 gives 13 latent frames of 88 tokens. Frames start in mid-block, and the mask keeps about a third.
SIZE = {"height": 128, "width": 176, "num_frames": 49}
FRAMES, FRAME = 13, 88
SPARSE = {"backend": "reference", "block_size": 64, "dense_steps": 0, "dense_layers": 0}


def layout(text=0, pattern="wan", decay=0.2, frames=FRAMES, frame=FRAME, text_first=False):
    return radial_attn.radial_layout(frames, frame, text, pattern, decay, 64, text_first=text_first)


@contextlib.contextmanager
def masked(block_layout, dense=lambda call: False, least=None):
    """Mask every self-attention over the layout's tokens, except the calls, counted from 0, that `dense` picks."""
    stock, calls, keep = F.scaled_dot_product_attention, itertools.count(), block_layout.to_token_mask()

    def attention(query, key, value, attn_mask=None, **kwargs):
        tokens = query.shape[-2]
        if tokens == key.shape[-2] and (least or len(keep)) <= tokens <= len(keep) and not dense(next(calls)):
            kept = keep[:tokens, :tokens].to(query.device)
            attn_mask = kept if attn_mask is None else kept & attn_mask
        return stock(query, key, value, attn_mask=attn_mask, **kwargs)

    with mock.patch.object(F, "scaled_dot_product_attention", attention):
        yield
    assert next(calls) > 0, "the oracle saw no self-attention of this length"


def generate(pipe, steps=2, seed=0, **arguments):
    """The final latents. An argument of None is left out."""
    defaults = {"prompt": "a cat", "max_sequence_length": 24, "output_type": "latent", **SIZE}
    if type(pipe).__name__ == "HunyuanVideoPipeline":
        defaults["prompt_template"] = tiny.HUNYUAN_TEMPLATE
    arguments = {name: value for name, value in {**defaults, **arguments}.items() if value is not None}
    arguments.setdefault("generator", torch.Generator().manual_seed(seed))
    return pipe(num_inference_steps=steps, **arguments).frames


def inputs_for(model, frames=FRAMES, rows=8, columns=11, text=(9,), seed=0):
    """Arguments for a tiny Wan or HunyuanVideo transformer: one sample for each text length, padded to 24."""
    generator, batch = torch.Generator().manual_seed(seed), len(text)

    def noise(*shape):
        return torch.randn(batch, *shape, generator=generator).to(model.device, model.dtype)

    inputs = {
        "hidden_states": noise(model.config.in_channels, frames, 2 * rows, 2 * columns),
        "timestep": torch.full((batch,), 500.0, device=model.device),
        "encoder_hidden_states": noise(24, tiny.WIDTH),
    }
    if "pooled_projection_dim" in model.config:
        inputs["encoder_attention_mask"] = (torch.arange(24) < torch.tensor(text)[:, None]).to(model.device)
        inputs |= {"pooled_projections": noise(tiny.WIDTH), "guidance": inputs["timestep"]}
    if "vace_layers" in model.config:
        inputs["control_hidden_states"] = noise(96, frames, 2 * rows, 2 * columns)
    return inputs


@torch.no_grad()
def forward(model, **size):
    return model(**inputs_for(model, **size), return_dict=False)[0]


def expected(model, frames=FRAMES, rows=8, columns=11, **more):
    """`forward` on an unpatched Wan or HunyuanVideo transformer, under its preset's mask."""
    mask = (24, "hunyuan", 0.95) if "pooled_projection_dim" in model.config else ()
    with masked(layout(*mask, frames=frames, frame=rows * columns)):
        return forward(model, frames=frames, rows=rows, columns=columns, **more)


def distance(a, b):
    return float((a.double() - b.double()).norm() / b.double().norm())


def assert_same(got, want, tolerance=3e-6):
    """Equal to float32 rounding. On these models, dense attention is hundreds of times further off."""
    assert got.shape == want.shape
    assert distance(got, want) < tolerance


def untimed(handle):
    """The report's text as a compiled run would give it, with no time and no error from sampled calls."""
    report = replace(handle.report(), attention_seconds=None)
    is_sampled = report.check is None and not report.settings.measure
    return str(replace(report, error=None, why_unmeasured=None) if is_sampled else report)


ADAPTIVE = {"pattern": "adaptive", "density": 0.25, "backend": "reference", "dense_steps": 0, "dense_layers": 0}


@contextlib.contextmanager
def adapted(grid):
    """Make torch's attention adaptive, in each self-attention over at least the grid's video."""
    stock = F.scaled_dot_product_attention

    def attention(query, key, value, attn_mask=None, **kwargs):
        tokens = query.shape[2]
        if tokens != key.shape[2] or tokens < grid.video_tokens:
            return stock(query, key, value, attn_mask=attn_mask, **kwargs)
        # Mochi drops its padding. It is put back, since a change in rounding can move a later layer's blocks.
        q, k, v = (F.pad(x, (0, 0, 0, grid.tokens - tokens)).transpose(1, 2) for x in (query, key, value))
        lengths = torch.full(q.shape[:1], tokens) if attn_mask is None else attn_mask[:, 0, 0].sum(1)
        out = adaptive_attention(q, k, v, 0.25, grid.video_start, grid.tokens - grid.video_end, lengths)
        return out[:, :tokens].transpose(1, 2)

    with mock.patch.object(F, "scaled_dot_product_attention", attention):
        yield
