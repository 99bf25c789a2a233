"""Save what a release writes and offers: `python -m tests.released.freeze FOLDER`.

`tests/data/` holds its output for commit f7a5772, and that of `freeze_pickles.py` for d786f8c. Those files are never
made again: a new format gets files of its own.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import huggingface_hub.constants
import imageio_ffmpeg
import torch

import radial_attn
from radial_attn.cli import main
from tests import tiny
from tests.adapters.oracle import SPARSE, forward
from tests.released import surface

# These run in the folder that holds the frozen files.
SIZE = "--device cpu --backend reference --height 32 --width 32 --frames 5"
FINETUNE = f"finetune clips_v1 {SIZE} --rank 2 --learning-rate 0.01 --dense-layers 1"
BATCH = f"generate --prompt-file batch_v1/prompts.txt --output batch_v1 {SIZE} --steps 2"
BATCH_FLAGS = (
    "",
    "--lora run_v1 --lora-scale 0.5",
    "--model wan2.1-1.3b --video clip_v1.gif",
    "--min-recall 0.9 --far-field",
)
COMPARE = f"compare {SIZE} --steps 2 --dense-steps 0"
PATCHED = {
    "wan": (tiny.wan_transformer, {**SPARSE, "min_recall": 0.5, "far_field": True}),
    "hunyuan": (tiny.hunyuan_transformer, SPARSE),
}


def command(line):
    assert main(line.split()) == 0


def ffmpeg(line):
    subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", *line.split()], check=True)


def cache_a_tiny_wan(cache):
    """Put a tiny model where the Hub's client keeps the preset `wan2.1-1.3b`."""
    repository, commit = Path(cache, "models--Wan-AI--Wan2.1-T2V-1.3B-Diffusers"), "0" * 40
    tiny.wan().save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)


def freeze_run():
    Path("clips_v1").mkdir()
    for number, source in enumerate(("testsrc", "testsrc2", "rgbtestsrc")):
        ffmpeg(f"-f lavfi -i {source}=size=48x32:rate=24 -frames:v 9 -pix_fmt yuv420p clips_v1/{number}.mp4")
        Path(f"clips_v1/{number}.txt").write_text(f"a {('red', 'green', 'blue')[number]} ball\n")
    command(f"{FINETUNE} --steps 2 --output run_v1")
    command(f"{FINETUNE} --steps 4 --output longer")
    Path("longer/pytorch_lora_weights.safetensors").rename("lora_v1.safetensors")
    Path("run_v1/state/lock").unlink(missing_ok=True)
    shutil.rmtree("longer")


def freeze_videos():
    Path("batch_v1").mkdir()
    Path("batch_v1/prompts.txt").write_text("a red ball\n")
    ffmpeg("-f lavfi -i testsrc=size=48x32:rate=10 -frames:v 6 clip_v1.gif")
    with tempfile.TemporaryDirectory() as cache:
        cache_a_tiny_wan(cache)
        huggingface_hub.constants.HF_HUB_CACHE, huggingface_hub.constants.HF_HUB_OFFLINE = cache, True
        for flags in BATCH_FLAGS:
            command(f"{BATCH} {flags}")
    command(f"{COMPARE} --output comparison_v1.mp4")
    for name in ("comparison_v1.mp4", "comparison_v1-recall.png"):
        Path(name).unlink()


def freeze_patched_models():
    for name, (build, settings) in PATCHED.items():
        model = build()
        radial_attn.apply(model, **settings)
        output = forward(model)
        torch.save({"model": model, "output": output[:, :2, ::4].clone()}, f"patched_{name}_v1.pt")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    freeze_run()
    freeze_videos()
    freeze_patched_models()
    surface.save("surface_v1.json", surface.signatures())
