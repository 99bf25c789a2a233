"""What distilling gains on the built-in model: python examples/distill_builtin.py FOLDER

It distils on 12 of the model's 18 prompts. Then it makes videos of the other 6, sparse with and without the LoRA, and
scores each against the dense one. The default length needs a GPU. The model is a small demonstration, so the scores
say nothing about large models.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from diffusers import WanPipeline

import radial_attn

MODEL = Path(radial_attn.__file__).with_name("demo") / "model"
COLOURS, SHAPES = ("red", "green", "blue", "yellow", "purple", "white"), ("ball", "square", "ring")
UNSEEN = [f"a {colour} {SHAPES[number % 3]}" for number, colour in enumerate(COLOURS)]
SEEN = [prompt for colour in COLOURS for shape in SHAPES if (prompt := f"a {colour} {shape}") not in UNSEEN]


def main(folder: Path, seeds: int, density: float, frames: int, sampling_steps: int, **training: Any) -> None:
    """`training` goes to `distill`, which resumes if the folder holds an earlier run."""
    folder.mkdir(parents=True, exist_ok=True)
    (prompts := folder / "prompts.txt").write_text("\n".join(SEEN))
    sparse = {"pattern": "adaptive", "density": density, "dense_layers": 0}
    training |= {"sampling_steps": sampling_steps, "gradient_checkpointing": False, "save_every": 200}
    result = radial_attn.distill(prompts, output=folder / "lora", frames=frames, **sparse, **training)
    print("Distance from dense: {:.4f} before, {:.4f} after".format(*result.held_out_loss), flush=True)

    # The backend is named because `auto` may run so short a clip dense.
    on_gpu, on_cpu = ("cuda", torch.bfloat16, "triton"), ("cpu", torch.float32, "reference")
    device, dtype, backend = on_gpu if torch.cuda.is_available() else on_cpu
    pipe = WanPipeline.from_pretrained(MODEL, torch_dtype={"default": dtype, "vae": torch.float32}).to(device)
    pipe.set_progress_bar_config(disable=True)
    call = {
        "height": 256,
        "width": 256,
        "num_frames": frames,
        "num_inference_steps": sampling_steps,
        "guidance_scale": 1,
    }

    def videos() -> Iterator[torch.Tensor]:
        """One for each seed, in 8 bits. Each batch has every prompt once."""
        for batch in torch.arange(seeds).split(len(UNSEEN)):
            generators = [torch.Generator().manual_seed(seed) for seed in batch.tolist()]
            made = pipe(UNSEEN[: len(batch)], generator=generators, output_type="pt", **call).frames
            yield from (made * 255).round().byte()

    def psnr() -> torch.Tensor:
        errors = [(video.float() - own).square().mean() for video, own in zip(videos(), dense, strict=True)]
        return 10 * (255**2 / torch.stack(errors)).log10().cpu()

    dense = list(videos())
    radial_attn.apply(pipe, **sparse, dense_steps=0, dense_last_steps=0, backend=backend)
    before = psnr()
    pipe.load_lora_weights(result.lora)
    after = psnr()

    print(f"{'PSNR in dB':<20}{'no LoRA':>10}{'LoRA':>10}")
    rows = {prompt: slice(first, None, len(UNSEEN)) for first, prompt in enumerate(UNSEEN[:seeds])}
    for name, own in {**rows, "mean": slice(None)}.items():
        print(f"{name:<20}{before[own].mean():10.2f}{after[own].mean():10.2f}")
    gains = after - before
    error = gains.std() / seeds**0.5 if seeds > 1 else float("nan")
    print(f"Gain: {gains.mean():+.2f} dB, with a standard error of {error:.2f}; {(gains > 0).sum()} of {seeds} better")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="For the LoRA and its examples.")
    parser.add_argument("--seeds", type=int, default=72, help="How many videos to score.")
    parser.add_argument("--density", type=float, default=0.05)
    parser.add_argument("--frames", type=int, default=129)
    parser.add_argument("--sampling-steps", type=int, default=8)
    parser.add_argument("--videos", type=int, default=100)
    parser.add_argument("--held-out", type=int, default=2)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--learning-rate", type=float, default=0.002)
    parser.add_argument("--rank", type=int)
    given = parser.parse_args()
    if min(given.seeds, given.held_out) < 1:
        parser.error("--seeds and --held-out must be at least 1")
    main(**vars(given))
