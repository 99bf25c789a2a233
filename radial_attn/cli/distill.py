"""`radial-attn distill`."""

from pathlib import Path
from typing import Any

from radial_attn import training
from radial_attn.cli.command import Flags, flag, with_flags
from radial_attn.cli.flags import DEVICE, RUN, SIZE
from radial_attn.cli.training import ATTENTION, FILES, MEMORY, TRAINING, defaults_of, print_result
from radial_attn.training.options import DISTILLED_DENSITY, DistillOptions

_FLAGS: dict[str, Flags] = {
    "Model and files": {"prompt_file": flag(Path, "A text file with one prompt a line."), **FILES},
    "Size": SIZE,
    "Attention": {
        **ATTENTION,
        "pattern": flag(str, "The attention to train through.", metavar="adaptive|radial|wan|hunyuan"),
        "density": flag(
            float | None, f"The largest fraction of blocks to compute. Default for adaptive: {DISTILLED_DENSITY}."
        ),
    },
    "The dense videos": {
        "videos": flag(int, "How many to sample for training. Prompts are repeated if there are fewer."),
        "sampling_steps": RUN["steps"],
        "guidance": RUN["guidance"],
        "guidance_2": flag(float | None, "The guidance scale of Wan 2.2's second expert."),
        "negative_prompt": flag(str | None, "The negative prompt that you will generate with."),
        "flow_shift": flag(float | None, "The timestep shift of the sampler."),
    },
    "Training": TRAINING,
    "Device and memory": {"device": DEVICE["device"], "dtype": DEVICE["dtype"], **MEMORY},
}


@with_flags(_FLAGS, defaults_of(DistillOptions))
def distill(**flags: Any) -> None:
    """Train a LoRA that makes up for very sparse attention.

    It samples the prompts with dense attention, then teaches the sparse model to take the same steps. It takes Wan and
    HunyuanVideo. After an interruption, the same command resumes from the last checkpoint.
    """
    print_result(training.distill(**flags), "Distance from dense on held-out prompts")
