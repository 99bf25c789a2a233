"""`radial-attn finetune`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from radial_attn import training
from radial_attn.cli.command import Flags, flag, with_flags
from radial_attn.cli.flags import DEVICE, SIZE
from radial_attn.cli.training import ATTENTION, FILES, MEMORY, TRAINING, defaults_of, print_result
from radial_attn.training.options import TrainingOptions

_FLAGS: dict[str, Flags] = {
    "Model and files": {
        "clips": Annotated[
            Path, Argument(metavar="CLIPS", help="The folder of videos and their captions.", show_default=False)
        ],
        **FILES,
    },
    "Size": {
        **SIZE,
        "frames": flag(int | None, "The number of frames to train on. Default: twice the model's own."),
        "fps": flag(float | None, "The frame rate to which clips are resampled. Default: the model's own."),
    },
    "Training": {
        **TRAINING,
        "flow_shift": flag(float | None, "The timestep shift. A larger one trains on noisier latents."),
    },
    "Attention": {
        **ATTENTION,
        "pattern": flag(str, "The mask. radial is the model's own.", metavar="radial|adaptive|dense|wan|hunyuan"),
        "decay_factor": flag(
            float | None, "Scales the radial mask's band width. Default: 1.0.", "--decay-factor", "--decay_factor"
        ),
    },
    "Device and memory": {**DEVICE, **MEMORY},
}


@with_flags(_FLAGS, defaults_of(TrainingOptions))
def finetune(**flags: Any) -> None:
    """Train a LoRA that lets Wan or HunyuanVideo make longer video.

    Each video in CLIPS has its caption in a .txt file of the same name, or in metadata.csv. After an interruption, the
    same command resumes from the last checkpoint.
    """
    print_result(training.finetune(**flags), "Held-out loss")
