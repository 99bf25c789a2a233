"""Save version 1 pickles of patched models: `python -m tests.released.freeze_f7a5772 FOLDER`.

`tests/data/f7a5772/` holds its output for that commit. Each file has a patched object and a sample of its output.
"""

import contextlib
import gzip
import os
import pickle
import sys
from pathlib import Path

import diffusers
import torch
import torch.distributed as dist

import radial_attn
from radial_attn.backends import BACKENDS
from tests import tiny
from tests.adapters.oracle import FRAMES, SPARSE, inputs_for

ONE_BLOCK = {"num_attention_heads": 1, "num_layers": 1}
SMALL_WAN = {**ONE_BLOCK, "ffn_dim": 8, "in_channels": 2, "out_channels": 2, "rope_max_seq_len": 16}


def compressible(model):
    """Keep only the sign of each weight, so that the files are small."""
    for weight in model.parameters():
        weight.data = weight.sign() * weight.abs().mean()
    return model


def inputs(model):
    generator, timestep, mask = torch.Generator().manual_seed(0), torch.tensor([500.0]), torch.ones(1, 4)

    def noise(*shape):
        return torch.randn(1, *shape, generator=generator)

    text = {"encoder_hidden_states": noise(4, tiny.WIDTH), "timestep": timestep}
    if isinstance(model, diffusers.CogVideoXTransformer3DModel):
        return {**text, "hidden_states": noise(FRAMES, 4, 16, 22)}
    if isinstance(model, diffusers.LTXVideoTransformer3DModel):
        size = {"num_frames": FRAMES, "height": 8, "width": 11}
        return {**text, **size, "hidden_states": noise(FRAMES * 88, 8), "encoder_attention_mask": mask}
    if isinstance(model, diffusers.HunyuanVideo15Transformer3DModel):
        more = {"encoder_hidden_states_2": noise(4, tiny.WIDTH), "image_embeds": noise(4, tiny.WIDTH)}
        masks = {"encoder_attention_mask": mask, "encoder_attention_mask_2": mask}
        return {**text, **more, **masks, "hidden_states": noise(9, FRAMES, 8, 11)}
    return inputs_for(model)


@torch.no_grad()
def sample(patched):
    """A part of a model's output. For a pipeline, that of a dense step and a sparse one."""
    if isinstance(patched, torch.nn.Module):
        return patched(**inputs(patched), return_dict=False)[0].flatten()[::61].clone()
    return torch.stack([sample(patched.transformer) for _ in patched.progress_bar(range(2))])


@contextlib.contextmanager
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def patched(model, **settings):
    radial_attn.apply(compressible(model), **SPARSE, **settings)
    return model


def calibrated_pipeline():
    pipe = diffusers.WanPipeline(None, None, None, None, transformer=compressible(tiny.wan_transformer(**SMALL_WAN)))
    pipe.set_progress_bar_config(disable=True)
    settings = {**SPARSE, "dense_steps": 1, "min_recall": 0.5}
    with radial_attn.apply(pipe, **settings) as handle:
        sample(pipe)
        handle.save_calibration("calibration.safetensors")
        radial_attn.apply(pipe, **settings, calibration="calibration.safetensors")
    Path("calibration.safetensors").unlink()
    return pipe


def trained():
    model = patched(tiny.wan_transformer(**SMALL_WAN))
    model.enable_gradient_checkpointing()
    model(**inputs(model)).sample.sum().backward()
    model.zero_grad()
    model._gradient_checkpointing_func.checkpoint = torch.utils.checkpoint.checkpoint  # diffusers' own does not pickle
    return model


def sharded():
    model = patched(tiny.wan_transformer(**SMALL_WAN))
    radial_attn.parallelize(model)
    return model


def interrupted():
    return patched(tiny.wan_transformer(**SMALL_WAN), measure=True)


def own_grid(config, inputs):
    return radial_attn.TokenGrid(inputs["hidden_states"].shape[2], 88)


def own_family():
    return patched(tiny.wan_transformer(**SMALL_WAN), family=radial_attn.Family("Wan", ("blocks.*.attn1",), own_grid))


def cogvideox():
    return patched(tiny.cogvideox(**ONE_BLOCK).transformer)


def ltx():
    return patched(tiny.ltx(**ONE_BLOCK, cross_attention_dim=16).transformer)


def hunyuan15():
    model = tiny.hunyuan15(**ONE_BLOCK).transformer
    wide = model.context_embedder_2  # it is 2,048 wide whatever the config says
    wide.linear_1, wide.linear_2, wide.linear_3 = (torch.nn.Linear(size, 16) for size in (tiny.WIDTH, 16, 16))
    return patched(model)


BUILDERS = (calibrated_pipeline, trained, sharded, interrupted, own_family, cogvideox, ltx, hunyuan15)


def freeze():
    Path("f7a5772").mkdir()
    for build in BUILDERS:
        model = build()
        output = sample(model)
        if build is interrupted:
            with contextlib.suppress(RuntimeError), torch.no_grad():
                model(**{**inputs(model), "encoder_hidden_states": torch.ones(1, 4, 1)})
        with gzip.open(f"f7a5772/{build.__name__}.pt.gz", "wb") as file:
            torch.save({"patched": model, "output": output}, file)

    handle = radial_attn.apply(model := tiny.wan_transformer(**SMALL_WAN), **SPARSE, measure=True)
    sample(model)
    # A model that has run holds its backend, which on a GPU is one of the others.
    values = {"report": handle.report(), "record": handle.report().to_dict(), "layout": handle.layout}
    Path("f7a5772/values.pickle").write_bytes(pickle.dumps({**values, "backends": BACKENDS}))


if __name__ == "__main__":
    from tests.released import freeze_f7a5772  # so that the pickles name this module, and not `__main__`

    os.chdir(sys.argv[1])
    with one_rank():
        freeze_f7a5772.freeze()
