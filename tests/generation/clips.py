"""Reading and comparing the clips that commands write."""

import subprocess

import imageio_ffmpeg
import numpy as np
import torch

SPARSE = "--height 128 --width 128 --frames 13 --block-size 64 --dense-steps 0 --dense-layers 0 --guidance 1"


def distance(a, b):
    return np.abs(a.frames.astype(int) - b.frames).mean()


def frames_of(pipe, seed=0, **arguments):
    arguments = {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 2, **arguments}
    video = pipe(prompt="cat", generator=torch.Generator().manual_seed(seed), output_type="np", **arguments).frames[0]
    return (video * 255).round().astype(np.uint8)


def sound_of(path, rate):
    command = imageio_ffmpeg.get_ffmpeg_exe(), "-i", path, "-f", "f32le", "-ac", "2", "-ar", str(rate), "-"
    return np.frombuffer(subprocess.run(command, capture_output=True, check=True).stdout, np.float32).reshape(-1, 2)
