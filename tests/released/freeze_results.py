"""Pickle what the public calls take and return: `python -m tests.released.freeze_results FOLDER`.

`tests/data/d786f8c/` holds its output for that commit. The folder must hold `clips_v1`.
"""

import contextlib
import gzip
import os
import pickle
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import radial_attn
from radial_attn.families import FAMILIES
from radial_attn.generation import generate_batch
from radial_attn.io.video_writer import Sound
from radial_attn.masks import FixedSelector, Mask
from tests import tiny
from tests.adapters.oracle import SPARSE
from tests.released.freeze_f7a5772 import SMALL_WAN, compressible, one_rank, sample

SIZE = {"device": "cpu", "backend": "reference", "height": 32, "width": 32, "frames": 5, "steps": 2}


class Diagonal(Mask):
    """A user's own mask, which keeps its selector."""

    def prepare(self, grid, settings):
        blocks = torch.eye(-(-grid.tokens // settings.block_size), dtype=torch.bool)
        self.selector = FixedSelector(radial_attn.BlockLayout.from_dense(blocks, grid.tokens, settings.block_size))
        return self.selector


def results():
    Path("prompts.txt").write_text("a red ball\n")
    video = radial_attn.generate(output="video.mp4", **SIZE)
    return {
        "video": replace(video, sound=Sound(np.zeros((2, 4), np.float32), 8000)),
        "batch": generate_batch("prompts.txt", output="batch", **SIZE),
        "comparison": radial_attn.compare(output="comparison.mp4", dense_steps=0, **SIZE),
        "training": radial_attn.finetune("clips_v1", output="lora", rank=2, dense_layers=1, **SIZE),
    }


def families():
    """Those that pickle. A changed copy that is given to `apply` is saved whole, with its presets and functions."""
    found = {}
    for name, family in FAMILIES.items():
        with contextlib.suppress(TypeError):
            found[name] = pickle.loads(pickle.dumps(family))
    return found


def sharded():
    model = compressible(tiny.wan_transformer(**SMALL_WAN))
    radial_attn.apply(model, **SPARSE, pattern=Diagonal(), family=replace(FAMILIES[type(model).__name__], name="Mine"))
    radial_attn.parallelize(model)
    return {"output": sample(model), "patched": model}


def freeze():
    layout = radial_attn.DeviceLayout(torch.eye(2, dtype=torch.bool)[None, None], 256)
    values = {**results(), "families": families(), "device_layout": layout}
    Path("d786f8c/results.pickle.gz").write_bytes(gzip.compress(pickle.dumps(values)))
    with one_rank(), gzip.open("d786f8c/sharded.pt.gz", "wb") as file:
        torch.save(sharded(), file)


if __name__ == "__main__":
    from tests.released import freeze_results  # so that the pickles name this module, and not `__main__`

    os.chdir(sys.argv[1])
    freeze_results.freeze()
