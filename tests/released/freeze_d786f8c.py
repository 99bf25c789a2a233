"""Save one of each kind of file that a release writes: `python -m tests.released.freeze_d786f8c FOLDER`.

`tests/data/d786f8c/` holds its output for that commit. The folder must hold `clips_v1`.
"""

import os
import pickle
import shutil
import sys
from pathlib import Path

import torch

import radial_attn
from tests.released.freeze import COMPARE, FINETUNE, command

GRID = {"frames": 12, "tokens_per_frame": 128}
COMPARE_LEVELS = f"{COMPARE} --quality fast --no-floor --also=--pattern=wan"
COMMANDS = {
    "bench.json": "bench --shape 3x128 --heads 1 --seconds 0.01 --only reference --json",
    "estimate.json": "estimate --model wan2.1-1.3b --json",
}


def attend(runtime):
    """A part of one call's output, in a step after the warm-up."""
    q, k, v = torch.randn(3, 1, 12 * 128, 2, 8, generator=torch.Generator().manual_seed(0))
    runtime.set_step(1, 2)
    return runtime.attention(2 * q, q + k, v, layer=1, grid=radial_attn.TokenGrid(**GRID))[0, ::64].clone()


def runtimes():
    """One for each kind of value that a setting can hold. The last follows the saved calibration."""
    settings = {
        "rule": {"pattern": radial_attn.RadialPattern(decay_factor=0.3), "far_field": True, "measure": True},
        "layout": {"pattern": radial_attn.BlockLayout.load("d786f8c/layout.safetensors")},
        "level": {"quality": "fast", "density": 0.25},
        "calibrated": {"min_recall": 0.5, "calibration": "d786f8c/calibration.safetensors"},
    }
    return {name: radial_attn.Runtime(backend="reference", dense_steps=1, **one) for name, one in settings.items()}


def freeze():
    Path("d786f8c").mkdir()
    radial_attn.radial_layout(**GRID, decay_factor=0.2).save("d786f8c/layout.safetensors")
    attend(measuring := radial_attn.Runtime(backend="reference", dense_steps=1, min_recall=0.5))
    measuring.save_calibration("d786f8c/calibration.safetensors")
    saved = {name: (runtime, attend(runtime), runtime.report()) for name, runtime in runtimes().items()}
    Path("d786f8c/runtimes.pickle").write_bytes(pickle.dumps(saved))

    command(f"{FINETUNE} --steps 2 --output d786f8c/run")
    command(f"{FINETUNE} --steps 4 --output longer")
    Path("longer/pytorch_lora_weights.safetensors").rename("d786f8c/lora.safetensors")
    shutil.rmtree("longer")
    command(f"{COMPARE_LEVELS} --output d786f8c/comparison.mp4")
    for name, line in COMMANDS.items():
        command(f"{line} d786f8c/{name}")
    for pattern in ("comparison*.mp4", "comparison*.png", "run/state/lock"):
        for path in Path("d786f8c").glob(pattern):
            path.unlink()


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    freeze()
