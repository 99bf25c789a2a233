"""`radial-attn generate`, and the flags that `compare` shares with it."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import typer

from radial_attn import demo, generation
from radial_attn.cli.flags import (
    DENSITY,
    DEVICE,
    KERNELS,
    MASK,
    MODEL,
    QUALITY,
    SIZE,
    Flags,
    flag,
    parse_pixel,
    with_flags,
)
from radial_attn.errors import InputError, RadialError
from radial_attn.generation.options import Dtype, Offload, Options, Scheduler

_STEPS = "COUNT|FRACTION"
FLAGS: dict[str, Flags] = {
    "Model and prompt": {
        **MODEL,
        "transformer": flag(
            str | None,
            "A .safetensors or .gguf file, in 16 bits or quantised, to run in place of the model's transformer. "
            "hf://OWNER/REPOSITORY/FILE is one on Hugging Face.",
            metavar="FILE",
        ),
        "transformer_2": flag(str | None, "Like --transformer, for Wan 2.2's low-noise expert.", metavar="FILE"),
        "text_encoder": flag(
            str | None,
            "A .safetensors or .gguf file, as ComfyUI keeps it, to run in place of the model's text encoder.",
            metavar="FILE",
        ),
        "text_encoder_2": flag(str | None, "Like --text-encoder, for HunyuanVideo's CLIP.", metavar="FILE"),
        "image_encoder": flag(
            str | None, "Like --text-encoder, for an image-to-video model's CLIP, from clip_vision.", metavar="FILE"
        ),
        "vae": flag(
            str | None, "A .safetensors file, as ComfyUI keeps it, to run in place of the model's VAE.", metavar="FILE"
        ),
        "prompt": flag(str | None, "What the video shows."),
        "prompt_file": flag(Path | None, "Make one video for each line of this file."),
        "negative_prompt": flag(str | None, "What the video avoids.", "--negative-prompt", "--negative_prompt"),
        "output": flag(
            Path | None,
            "The video's file, by default output.mp4 or compare.mp4, with a number if that is taken. "
            "For --prompt-file it is a folder, by default videos.",
            "--output",
            "-o",
            "--output_file",
        ),
    },
    "Starting from a picture or a video": {
        "image": flag(Path | None, "The first frame, or for VACE a reference picture."),
        "last_image": flag(Path | None, "The last frame."),
        "video": flag(Path | None, "The video to restyle, or for VACE the control video."),
        "strength": flag(float | None, "How much of --video to redraw, up to 1. By default it is 0.8."),
    },
    "Size and sampling": {
        **SIZE,
        "fps": flag(float | None, "The frames a second in the file."),
        "steps": flag(int | None, "The number of denoising steps.", "--steps", "--num_inference_steps"),
        "seed": flag(int, "The seed of the noise."),
        "guidance": flag(float | None, "The guidance scale. 1 turns guidance off.", "--guidance", "--guidance_scale"),
        "guidance_2": flag(
            float | None, "The guidance scale of Wan 2.2's second expert.", "--guidance-2", "--guidance_scale_2"
        ),
        "true_cfg": flag(float | None, "Above 1, HunyuanVideo heeds --negative-prompt."),
        "flow_shift": flag(float | None, "The scheduler's shift.", "--flow-shift", "--flow_shift"),
        "scheduler": flag(Scheduler | None, "A scheduler in place of the model's own, for Wan and HunyuanVideo."),
    },
    "LoRAs": {
        "lora": flag(
            list[str] | None,
            "A .safetensors file, a folder or a Hugging Face id. Repeat it to use several LoRAs at once.",
            "--lora",
            "--lora_checkpoint_dir",
        ),
        "lora_name": flag(
            list[str] | None,
            "The file to take from that folder or repository.",
            "--lora-name",
            "--lora_checkpoint_name",
        ),
        "lora_scale": flag(list[float], "The strength of every LoRA. Repeat it to give each --lora its own, in order."),
        "lora_2": flag(list[str] | None, "Like --lora, for Wan 2.2's second, low-noise expert."),
        "lora_2_name": flag(list[str] | None, "Like --lora-name, for --lora-2."),
        "lora_2_scale": flag(list[float] | None, "Like --lora-scale, for --lora-2. By default the two are the same."),
    },
    "Attention": {
        **QUALITY,
        **MASK,
        **DENSITY,
        "dense_steps": flag(
            str | None, "The first steps that stay dense.", "--dense-steps", "--dense_timesteps", metavar=_STEPS
        ),
        "warmup_density": flag(float | None, "With --pattern adaptive, run those first steps at this density."),
        "dense_last_steps": flag(str | None, "The last steps that stay dense.", metavar=_STEPS),
        **KERNELS,
    },
    "Speed outside attention": {
        "fp8_linears": flag(
            bool, "Run the blocks' linear layers in fp8, on sm89 or later. It changes the video.", "--fp8-linears"
        ),
        "step_cache": flag(
            float | None,
            "Skip the other blocks when the first one's output has moved by less than this share, such as 0.05.",
            metavar="THRESHOLD",
        ),
        "vae_dtype": flag(Dtype | None, "The VAE's precision. Wan's is float32 by default; bfloat16 decodes faster."),
    },
    "Fidelity": {
        "far_field": flag(bool, "Let the skipped blocks take part, through pools of similar keys.", "--far-field"),
        "measure": flag(
            bool, "Report each layer's error, and the share of attention that each head keeps.", "--measure"
        ),
        "min_recall": flag(float | None, "Give each head the sparsest mask that keeps this share of its attention."),
        "calibration": flag(Path | None, "Follow this file for --min-recall, in place of measuring."),
        "save_calibration": flag(Path | None, "Save what --min-recall measures to this file."),
        "query": flag(
            str | None,
            "With --pattern adaptive, draw what this pixel attends to exactly, as NAME-query.png beside the video.",
            metavar="X,Y,FRAME",
        ),
    },
    "Device and memory": {
        **DEVICE,
        "offload": flag(Offload, "Keep weights in main memory. Each choice saves more GPU memory than the last."),
        "ring_degree": flag(int | None, "Under torchrun, cut the video into this many segments for ring attention."),
        "use_sage_attention": flag(bool, "", "--use_sage_attention", hidden=True),
        "use_model_offload": flag(bool, "", "--use_model_offload", hidden=True),
        "use_sequence_parallel": flag(bool, "", "--use_sequence_parallel", hidden=True),
        "ulysses_degree": flag(int | None, "", "--ulysses_degree", hidden=True),
    },
}
DEFAULTS = {
    **{name: getattr(Options, name) for name in ("seed", "lora_scale", "offload")},
    "pattern": "radial",
    "backend": "auto",
}


@with_flags(FLAGS, DEFAULTS)
def generate(prompt: str | None, prompt_file: Path | None, **flags: Any) -> None:
    """Make a video with radial attention.

    Sizes and settings that are not given come from the model's preset.
    """
    from radial_attn.generation.ranks import Ranks

    ranks = Ranks.from_environment()
    _check_older_parallel_flags(flags.pop("use_sequence_parallel"), flags.pop("ulysses_degree"), ranks.count)
    options, batch = parsed(flags), None
    if prompt_file is None:
        if video := generation.generate(prompt, **options):
            _print_video(video)
    elif prompt is None:
        batch = generation.generate_batch(prompt_file, _print_video, **options)
    else:
        raise InputError("--prompt and --prompt-file each say what to make; give one of them")
    if not ranks.leads:
        return
    if batch is not None:
        made, there, failed = len(batch.made), len(batch.already_there), len(batch.failed)
        typer.echo(f"{made} made, {there} already there, {failed} failed, in {batch.seconds:.1f} s")
    if flags["model"] is None:
        typer.echo(demo.NOTICE)
    if batch is not None and failed:
        raise RadialError(
            f"{failed} of {made + there + failed} prompts failed; the same command tries only those again"
        )


def _print_video(video: "generation.GeneratedVideo") -> None:
    frames, height, width, _ = video.frames.shape
    with_sound = "" if video.sound is None or video.path.suffix.lower() == ".gif" else " with sound"
    typer.echo(
        f"{video.report}\n"
        f"Wrote {typer.format_filename(video.path)}: {height}x{width}, {frames} frames{with_sound}, seed {video.seed}\n"
        f"Denoising took {video.denoising_seconds:.1f} s, of {video.total_seconds:.1f} s in all\n{video.seconds}"
    )
    if video.query_picture is not None:
        typer.echo(f"Wrote {typer.format_filename(video.query_picture)}")


def parsed(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags as keywords of `generate`, with the older scripts' ones translated."""
    options = dict(flags)
    if options.pop("use_sage_attention"):
        if options["backend"] not in ("auto", "sage"):
            raise InputError(f"--use_sage_attention means --backend sage, not {options['backend']}; give one of them")
        options |= {"backend": "sage", "quantize_dense": True}
    if options.pop("use_model_offload") and options["offload"] is Offload.none:
        options["offload"] = Offload.model
    if options.get("query") is not None:
        options["query"] = parse_pixel(options["query"])
    return parsed_steps(options)


def parsed_steps(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags, with a number for each one that takes a count or a fraction of the steps."""
    names = "dense_steps", "dense_last_steps"
    return flags | {name: _count_or_fraction(f"--{name.replace('_', '-')}", flags[name]) for name in names}


def _count_or_fraction(name: str, text: str | None) -> int | float | None:
    if text is None:
        return None
    with suppress(ValueError):
        if text.isdigit():
            return int(text)
        if 0 <= float(text) <= 1:
            return float(text)
    raise InputError(f"{name} takes a count such as 12, or a fraction of the run such as 0.25, not {text!r}")


def _check_older_parallel_flags(is_parallel: bool, degree: int | None, processes: int) -> None:
    if degree not in (None, processes):
        raise InputError(
            f"--ulysses_degree is {degree} and the number of processes is {processes}; "
            "make them equal with torchrun --nproc-per-node N -m radial_attn generate"
        )
    if is_parallel and processes == 1 and degree is None:
        raise InputError("--use_sequence_parallel needs torchrun --nproc-per-node N -m radial_attn generate")
