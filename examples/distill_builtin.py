"""What distilling gains on the built-in model: python examples/distill_builtin.py FOLDER

It distils on 12 of the model's 18 prompts. Then it makes videos of the other 6, sparse with and without the LoRA, and
scores each against the dense one. The model is a small demonstration, so the scores say nothing about large models.
"""

import argparse
from pathlib import Path
from typing import Any

import torch

import radial_attn
from radial_attn.benchmark import similarity

COLOURS, SHAPES = ("red", "green", "blue", "yellow", "purple", "white"), ("ball", "square", "ring")
UNSEEN = [f"a {colour} {SHAPES[number % 3]}" for number, colour in enumerate(COLOURS)]
SEEN = [prompt for colour in COLOURS for shape in SHAPES if (prompt := f"a {colour} {shape}") not in UNSEEN]


def main(folder: Path, seeds: int, density: float, frames: int, sampling_steps: int, **training: Any) -> None:
    """`training` goes to `distill`, which resumes if the folder holds an earlier run."""
    folder.mkdir(parents=True, exist_ok=True)
    (prompts := folder / "prompts.txt").write_text("\n".join(SEEN))
    sparse = {"pattern": "adaptive", "density": density, "dense_layers": 0}
    training |= {"sampling_steps": sampling_steps, "gradient_checkpointing": False}
    result = radial_attn.distill(prompts, output=folder / "lora", frames=frames, **sparse, **training)
    print("Distance from dense: {:.4f} before, {:.4f} after".format(*result.held_out_loss))

    print(f"{'PSNR in dB':<20}{'no LoRA':>10}{'LoRA':>10}")
    scores = []
    for seed in range(seeds):
        prompt = UNSEEN[seed % len(UNSEEN)]
        common = {"seed": seed, "frames": frames, "steps": sampling_steps, "backend": result.report.backend}
        dense, *others = (
            radial_attn.generate(prompt, output=folder / f"{seed}-{name}.mp4", **common, **settings).frames
            for name, settings in (
                ("dense", {"pattern": "dense"}),
                ("sparse", {**sparse, "dense_steps": 0}),
                ("distilled", {"lora": result.lora}),
            )
        )
        scores.append([similarity(dense, video).psnr for video in others])
        print("{:<20}{:10.2f}{:10.2f}".format(prompt, *scores[-1]), flush=True)
    table = torch.tensor(scores)
    gains = table[:, 1] - table[:, 0]
    print("{:<20}{:10.2f}{:10.2f}".format("mean", *table.mean(0)))
    error = gains.std() / seeds**0.5 if seeds > 1 else float("nan")
    print(f"Gain: {gains.mean():+.2f} dB, with a standard error of {error:.2f}; {(gains > 0).sum()} of {seeds} better")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="For the LoRA and the videos.")
    parser.add_argument("--seeds", type=int, default=6, help="How many videos to score.")
    parser.add_argument("--density", type=float, default=0.05)
    parser.add_argument("--frames", type=int, default=129)
    parser.add_argument("--sampling-steps", type=int, default=8)
    parser.add_argument("--videos", type=int, default=10)
    parser.add_argument("--held-out", type=int, default=2)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--learning-rate", type=float)
    parser.add_argument("--rank", type=int)
    given = parser.parse_args()
    if min(given.seeds, given.held_out) < 1:
        parser.error("--seeds and --held-out must be at least 1")
    main(**vars(given))
