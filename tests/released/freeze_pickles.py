"""Save version 2 pickles of patched models: `python -m tests.released.freeze_pickles FOLDER`.

`tests/data/` holds its output for commit d786f8c. Each file has a patched object and a sample of what that gave.
"""

import copy
import gzip
import sys
from pathlib import Path

import diffusers
import torch

import radial_attn
from tests import tiny
from tests.adapters.oracle import SPARSE, forward, inputs_for

SMALL = {"num_attention_heads": 1, "ffn_dim": 8, "in_channels": 2, "out_channels": 2, "rope_max_seq_len": 16}
ADAPTIVE = {"quality": "fast", "density": 0.25, "warmup_density": 0.5, "backend": "reference", "dense_layers": 1}


def sample(patched):
    """A part of a model's output. For a pipeline, that of two steps, with one expert in each."""
    if isinstance(patched, torch.nn.Module):
        return forward(patched)[:, :, ::4, ::2, ::2].clone()
    return torch.stack([sample(model) for model in patched.progress_bar([patched.transformer, patched.transformer_2])])


def never_run():
    model = tiny.wan_transformer(**SMALL)
    radial_attn.apply(model, **SPARSE)
    return model


def in_its_warm_up():
    model = tiny.wan_transformer(**SMALL)
    radial_attn.apply(model, **ADAPTIVE).set_step(0, 4)
    forward(model)
    return model


def trained():
    model = tiny.wan_transformer(**SMALL)
    model.enable_gradient_checkpointing()
    radial_attn.apply(model, **SPARSE)
    model(**inputs_for(model)).sample.sum().backward()
    model.zero_grad()
    model._gradient_checkpointing_func.checkpoint = torch.utils.checkpoint.checkpoint  # diffusers' own does not pickle
    return model


def searched():
    """With a class that has no family, `apply` searches for the self-attention."""
    model = UnknownModel(tiny.wan_transformer(**SMALL))
    radial_attn.apply(model, **ADAPTIVE).set_step(3, 4)
    forward(model)
    return model


def pipeline():
    first, second = (tiny.wan_transformer(seed=seed, **SMALL) for seed in range(2))
    pipe = diffusers.WanPipeline(None, None, None, None, transformer=first, transformer_2=second, boundary_ratio=0.7)
    pipe.set_progress_bar_config(disable=True)
    radial_attn.apply(pipe, **{**SPARSE, "dense_steps": 1})
    sample(pipe)
    return pipe


class UnknownModel(torch.nn.Module):
    def __init__(self, wan):
        super().__init__()
        self.wan, self.config, self.device, self.dtype = wan, wan.config, wan.device, wan.dtype

    def forward(self, hidden_states, timestep, encoder_hidden_states, return_dict):
        return self.wan(hidden_states, timestep, encoder_hidden_states, return_dict=return_dict)


PICKLED = {build.__name__: build for build in (never_run, in_its_warm_up, trained, searched, pipeline)}


def freeze(folder):
    for name, build in PICKLED.items():
        patched = build()
        with gzip.open(Path(folder, f"patched_{name}_v2.pt.gz"), "wb") as file:
            torch.save({"patched": patched, "output": sample(copy.deepcopy(patched))}, file)


if __name__ == "__main__":
    from tests.released import freeze_pickles  # so that the pickles name this module, and not `__main__`

    freeze_pickles.freeze(sys.argv[1])
