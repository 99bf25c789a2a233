"""`radial-attn generate`, and the flags that `compare` shares with it."""

import gc
from pathlib import Path
from typing import Any

import typer

from radial_attn import demo, generation
from radial_attn.cli.command import Flags, GroupedCommand, flag, with_flags
from radial_attn.cli.flags import ATTENTION, DEVICE, MODEL, QUALITY, SIZE, parse_pixel, parse_steps
from radial_attn.errors import InputError, RadialError
from radial_attn.generation.options import Dtype, Offload, Options, Scheduler

_COMPONENTS = {
    "transformer": "A .safetensors, .gguf or .pth file in place of the transformer: a path or hf://OWNER/REPOSITORY/FILE.",
    "transformer_2": "Like --transformer, for Wan 2.2's low-noise expert.",
    "text_encoder": "Like --transformer, for the text encoder. ComfyUI's files work.",
    "text_encoder_2": "Like --text-encoder, for HunyuanVideo's CLIP.",
    "image_encoder": "Like --text-encoder, for an image-to-video model's CLIP (ComfyUI's clip_vision).",
    "vae": "A .safetensors file that replaces the VAE. ComfyUI's files work.",
}
FLAGS: dict[str, Flags] = {
    "Main options": {
        "quality": QUALITY,
        "model": MODEL,
        "prompt": flag(str | None, "What the video should show."),
        "prompt_file": flag(Path | None, "Make one video for each line of this file."),
        "negative_prompt": flag(str | None, "What the video should avoid.", "--negative-prompt", "--negative_prompt"),
        "output": flag(
            Path | None,
            "The video file. Default: output.mp4 or compare.mp4, numbered if that exists. With --prompt-file it is a "
            "folder, by default videos.",
            "--output",
            "-o",
            "--output_file",
        ),
    },
    "Starting from an image or a video": {
        "image": flag(Path | None, "The first frame, or for VACE a reference image."),
        "last_image": flag(Path | None, "The last frame."),
        "video": flag(Path | None, "The video to restyle, or for VACE the control video."),
        "strength": flag(float | None, "The denoising strength for --video, up to 1. Default: 0.8."),
    },
    "Size and sampling": {
        **SIZE,
        "fps": flag(float | None, "The frame rate of the output file."),
        "steps": flag(int | None, "The number of denoising steps.", "--steps", "--num_inference_steps"),
        "seed": flag(int, "The seed of the noise."),
        "guidance": flag(float | None, "The guidance scale. 1 turns guidance off.", "--guidance", "--guidance_scale"),
        "guidance_2": flag(
            float | None, "The guidance scale of Wan 2.2's second expert.", "--guidance-2", "--guidance_scale_2"
        ),
        "true_cfg": flag(float | None, "HunyuanVideo's true CFG scale. --negative-prompt needs it above 1."),
        "flow_shift": flag(float | None, "The scheduler's timestep shift.", "--flow-shift", "--flow_shift"),
        "scheduler": flag(Scheduler | None, "Replace the model's scheduler. For Wan and HunyuanVideo only."),
    },
    "Components from single files": {
        name: flag(str | None, text, metavar="FILE") for name, text in _COMPONENTS.items()
    },
    "LoRAs": {
        "lora": flag(
            list[str] | None,
            "A .safetensors file, folder or Hugging Face id. Repeatable.",
            "--lora",
            "--lora_checkpoint_dir",
        ),
        "lora_name": flag(
            list[str] | None, "The file within that folder or repository.", "--lora-name", "--lora_checkpoint_name"
        ),
        "lora_scale": flag(list[float], "The strength of every LoRA. Repeat it to give each --lora its own, in order."),
        "lora_2": flag(list[str] | None, "Like --lora, for Wan 2.2's second, low-noise expert."),
        "lora_2_name": flag(list[str] | None, "Like --lora-name, for --lora-2."),
        "lora_2_scale": flag(list[float] | None, "Like --lora-scale, for --lora-2. Default: --lora-scale."),
    },
    "Attention": ATTENTION,
    "Speed outside attention": {
        "int8_linears": flag(
            bool, "Run linear layers in rotated int8, on sm80 or later. It changes the video.", "--int8-linears"
        ),
        "fp8_linears": flag(bool, "Run linear layers in fp8, on sm89 or later. It changes the video.", "--fp8-linears"),
        "dequantize": flag(
            bool, "Multiply a quantised --transformer in --dtype, which is slower and rounds less.", "--dequantize"
        ),
        "step_cache": flag(
            float | None,
            "First-block caching: skip the later blocks when the first block's output changes by less than this "
            "fraction between steps, such as 0.05.",
            metavar="THRESHOLD",
        ),
        "vae_dtype": flag(Dtype | None, "The VAE's precision. Wan's is float32 by default; bfloat16 decodes faster."),
    },
    "Measuring and reducing error": {
        "far_field": flag(bool, "Approximate the radial mask's skipped keys with pooled summaries.", "--far-field"),
        "measure": flag(bool, "Report each layer's error and each head's recall (attention weight kept).", "--measure"),
        "min_recall": flag(float | None, "Give each head the sparsest radial mask with at least this recall."),
        "calibration": flag(Path | None, "Read the recalls for --min-recall from this file instead of measuring them."),
        "save_calibration": flag(Path | None, "Save what --min-recall measures to this file."),
        "choices": flag(
            bool, "Draw what each layer and head chose for the tolerance, in NAME-choices.png.", "--choices"
        ),
        "query": flag(
            str | None,
            "Draw the tokens that adaptive attention keeps for this pixel, in NAME-query.png.",
            metavar="X,Y,FRAME",
        ),
    },
    "Device and memory": {
        **DEVICE,
        "offload": flag(Offload, "Offload weights to the CPU. Each choice saves more GPU memory than the last."),
        "ring_degree": flag(int | None, "Under torchrun, cut the video into this many segments for ring attention."),
        "use_sage_attention": flag(bool, "", "--use_sage_attention", hidden=True),
        "use_model_offload": flag(bool, "", "--use_model_offload", hidden=True),
        "use_sequence_parallel": flag(bool, "", "--use_sequence_parallel", hidden=True),
        "ulysses_degree": flag(int | None, "", "--ulysses_degree", hidden=True),
    },
}
DEFAULTS = {"seed": Options.seed, "lora_scale": Options.lora_scale, "offload": Options.offload, "backend": "auto"}
_NAMING_A_METHOD = ("quality", "tolerance", "pattern", "warmup_density")
_RARELY = 1000  # of full garbage collections, which otherwise take an eighth of the time of the imports


class GeneratingCommand(GroupedCommand):
    """A command line with a flag of the original Radial Attention scripts runs their mask, unless it names a method."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        older = {spelling for param in self.params for spelling in param.opts if "_" in spelling}
        is_older = any(word.partition("=")[0] in older for word in args)
        rest = super().parse_args(ctx, args)
        if is_older and all(ctx.params.get(name) is None for name in _NAMING_A_METHOD):
            ctx.params["pattern"] = "radial"
        return rest


@with_flags(FLAGS, DEFAULTS)
def generate(prompt: str | None, prompt_file: Path | None, **flags: Any) -> None:
    """Make a video with sparse attention.

    Sizes and settings that are not given come from the model's preset.
    """
    gc.set_threshold(*gc.get_threshold()[:2], _RARELY)
    from radial_attn.generation.ranks import Ranks

    ranks = Ranks.from_environment()
    _check_upstream_parallel_flags(flags.pop("use_sequence_parallel"), flags.pop("ulysses_degree"), ranks.count)
    options, batch = parsed(flags), None
    if prompt_file is None:
        if video := generation.generate(prompt, **options):
            _print_video(video)
    elif prompt is None:
        batch = generation.generate_batch(prompt_file, _print_video, **options)
    else:
        raise InputError("--prompt and --prompt-file cannot be used together; give one of them")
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
    for picture in filter(None, (video.query_picture, video.choices_picture)):
        typer.echo(f"Wrote {typer.format_filename(picture)}")


def parsed(flags: dict[str, Any]) -> dict[str, Any]:
    """Turn the flags into keywords of `generate`, translating those of the original Radial Attention scripts."""
    options = dict(flags)
    if options.pop("use_sage_attention"):
        if options["backend"] not in ("auto", "sage"):
            raise InputError(f"--use_sage_attention means --backend sage, not {options['backend']}; give one of them")
        options |= {"backend": "sage", "quantize_dense": True}
    if options.pop("use_model_offload") and options["offload"] is Offload.none:
        options["offload"] = Offload.model
    return parse_steps(options | {"query": parse_pixel(options.get("query"))})


def _check_upstream_parallel_flags(is_parallel: bool, degree: int | None, processes: int) -> None:
    if degree not in (None, processes):
        raise InputError(
            f"--ulysses_degree is {degree} and the number of processes is {processes}; "
            "make them equal with torchrun --nproc-per-node N -m radial_attn generate"
        )
    if is_parallel and processes == 1 and degree is None:
        raise InputError("--use_sequence_parallel needs torchrun --nproc-per-node N -m radial_attn generate")
