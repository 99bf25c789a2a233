"""The flags of `radial-attn finetune`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from radial_attn.backends import BACKENDS, DifferentiableBackend
from radial_attn.cli.options import Dtype, Pattern
from radial_attn.errors import InputError, positive_number, whole_number

_TRAINING_BACKENDS = [name for name, backend in BACKENDS.items() if isinstance(backend, DifferentiableBackend)]


@dataclass(frozen=True)
class Options:
    """The command line as it was typed. None leaves a value to the model's preset."""

    clips: Annotated[Path, Argument(metavar="CLIPS", show_default=False)]
    model: Annotated[str | None, Option(help="A folder, a Hugging Face id or a preset's name. [default: built in]")] = (
        None
    )
    output: Annotated[Path, Option("--output", "-o", help="The folder for the LoRA and its checkpoint.")] = Path("lora")
    cache: Annotated[Path | None, Option(help="The folder for encoded clips. [default: OUTPUT/cache]")] = None
    expert: Annotated[int | None, Option(metavar="1|2", help="Which of Wan 2.2's two experts to train.")] = None

    height: Annotated[int | None, Option(help="In pixels.")] = None
    width: Annotated[int | None, Option(help="In pixels.")] = None
    frames: Annotated[int | None, Option(help="The length to learn. [default: twice the model's own]")] = None
    fps: Annotated[float | None, Option(help="The rate at which clips are read. [default: the model's own]")] = None

    steps: Annotated[int, Option(help="Updates of the LoRA. Raise it to train further.")] = 1000
    batch_size: Annotated[int | None, Option(help="Clips in an update. [default: one for each process]")] = None
    learning_rate: Annotated[float, Option(help="AdamW's.")] = 1e-4
    rank: Annotated[int, Option(help="The LoRA's.")] = 32
    flow_shift: Annotated[float | None, Option(help="Larger trains on noisier latents.")] = None
    seed: Annotated[int, Option(help="Chooses the first weights, the order of clips and the noise.")] = 0
    held_out: Annotated[
        int | None, Option(help="Clips that only measure the loss. [default: a tenth of them, from 1 to 4]")
    ] = None
    save_every: Annotated[int, Option(help="Steps between checkpoints.")] = 25

    pattern: Annotated[Pattern, Option(help="radial is the model's own mask; wan and hunyuan name one.")] = (
        Pattern.radial
    )
    dense_layers: Annotated[int, Option(help="First layers that stay dense.")] = 2
    decay_factor: Annotated[float, Option(help="Scales the band's width. Smaller is sparser.")] = 1.0
    block_size: Annotated[int, Option(metavar="128|64", help="Tokens along a block's side.")] = 128
    backend: Annotated[str, Option(metavar="NAME", help=f"One of auto, {', '.join(_TRAINING_BACKENDS)}.")] = "auto"
    compile: Annotated[bool, Option("--compile", help="Compile the transformer's blocks with torch.compile.")] = False

    device: Annotated[str | None, Option(help="Such as cuda:1 or cpu. [default: cuda if there is one]")] = None
    dtype: Annotated[
        Dtype | None, Option(metavar="bfloat16|float32", help="[default: bfloat16, or float32 on a CPU]")
    ] = None
    gradient_checkpointing: Annotated[bool, Option(help="Save memory by running each block twice.")] = True
    tile_vae: Annotated[
        bool | None, Option("--tile-vae/--no-tile-vae", help="Encode in tiles. [default: for HunyuanVideo]")
    ] = None
    deterministic: Annotated[
        bool, Option("--deterministic", help="On a GPU, repeat to the last bit, at some cost in speed.")
    ] = False

    def __post_init__(self) -> None:
        def given(*names: str) -> list[tuple[str, object]]:
            values = ((f"--{name.replace('_', '-')}", getattr(self, name)) for name in names)
            return [(flag, value) for flag, value in values if value is not None]

        for flag, value in given("height", "width", "frames", "steps", "batch_size", "rank", "save_every"):
            whole_number(flag, value)
        for flag, value in given("seed", "held_out"):
            whole_number(flag, value, minimum=0)
        for flag, value in given("fps", "learning_rate", "flow_shift"):
            positive_number(flag, value)
        for name, most in (("fps", 1000), ("rank", 1024), ("learning_rate", 1), ("flow_shift", 1000)):
            if (getattr(self, name) or 0) > most:
                raise InputError(f"--{name.replace('_', '-')} must be at most {most}, not {getattr(self, name)}")
