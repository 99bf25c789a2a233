"""`Preset`: one checkpoint's mask settings, generation defaults and size. Nothing here loads a model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

from radial_attn.errors import InputError, whole_number
from radial_attn.grid import TokenGrid, ceil_div

# Our defaults for models without published settings: a dense first frame, wide bands and a longer dense warm-up.
CAUTIOUS = MappingProxyType({"dense_steps": 0.3, "dense_layers": 1, "decay_factor": 1.0, "pattern": "wan"})


@dataclass(frozen=True)
class Preset:
    """One checkpoint's architecture, default attention settings and default generation arguments.

    Attributes:
        checkpoint: Its id on the Hugging Face Hub.
        transformer_class: The name of its transformer's class in diffusers.
        config: Keywords that make that class build the full-size transformer.
        settings: The defaults of `apply`, as its keywords.
        frames: The number of video frames, before the VAE compresses them.
        guidance_2: The second expert's guidance, if there are two.
        shift: The scheduler's flow shift; None leaves the checkpoint's scheduler as it is.
        published_shift: The flow shift in the published checkpoint's scheduler. A checkpoint with a different one,
            such as a distilled model, keeps its own.
        vae_stride: The VAE's temporal and spatial compression factors.
        text_tokens: Conditioning tokens that join self-attention, at the pipeline's default prompt length.
        vae_clip: For a VAE that encodes a video in clips, the frames per clip and the number of latent frames that it
            drops from the end of the video.
    """

    name: str
    checkpoint: str
    transformer_class: str
    config: Mapping[str, Any]
    settings: Mapping[str, Any]
    height: int
    width: int
    frames: int
    steps: int
    guidance: float
    fps: int
    shift: float | None = None
    guidance_2: float | None = None
    vae_stride: tuple[int, int] = (4, 8)
    text_tokens: int = 0
    text_first: bool = False
    published_shift: float | None = None
    vae_clip: tuple[int, int] | None = None

    @property
    def size_step(self) -> int:
        """The pixels along one side of a token. Height and width are multiples of it."""
        return self.vae_stride[1] * patch_shape(self.config)[1]

    def grid(self, height: int | None = None, width: int | None = None, frames: int | None = None) -> TokenGrid:
        """The tokens of a video of this size, by default the preset's. Frames are rounded to whole latent ones."""
        height = whole_number("height", self.height if height is None else height)
        width = whole_number("width", self.width if width is None else width)
        frames = whole_number("frames", self.frames if frames is None else frames)
        step = self.size_step
        if height % step or width % step:
            nearest = "x".join(str(max(1, round(side / step)) * step) for side in (height, width))
            raise InputError(
                f"{self.name} needs height and width in multiples of {step}, not {height}x{width}; try {nearest}"
            )
        latent_frames = ceil_div(self._latent_frames(frames), patch_shape(self.config)[0])
        rows, columns = height // step, width // step
        return TokenGrid(latent_frames, rows * columns, self.text_tokens, self.text_first, columns=columns)

    def whole_frames(self, frames: int) -> int:
        """`frames`, rounded as the pipeline rounds it to a length that the VAE can produce."""
        stride = self.vae_stride[0]
        if self.vae_clip is None:
            return frames if (frames - 1) % stride == 0 else frames // stride * stride + 1
        clip, dropped = self.vae_clip
        return frames + (-dropped * stride - frames) % clip

    def _latent_frames(self, frames: int) -> int:
        if self.vae_clip is None:
            return (frames - 1) // self.vae_stride[0] + 1
        clip, dropped = self.vae_clip
        return ceil_div(self.whole_frames(frames), clip) * ceil_div(clip, self.vae_stride[0]) - dropped

    def variant(self, name: str, checkpoint: str, config: Mapping[str, Any], **changes: Any) -> "Preset":
        """A copy for a related checkpoint, with these config entries and fields replaced."""
        return replace(self, name=name, checkpoint=checkpoint, config={**self.config, **config}, **changes)


def transformer_size(layers: int, heads: int, head_dim: int = 128, **more: Any) -> dict[str, Any]:
    """A transformer's config, under the names that diffusers' video models share."""
    return {"num_layers": layers, "num_attention_heads": heads, "attention_head_dim": head_dim, **more}


def patch_shape(config: Mapping[str, Any]) -> tuple[int, int, int]:
    """The latent frames, rows and columns that make one token."""
    size = config["patch_size"]
    return (config.get("patch_size_t") or 1, size, size) if isinstance(size, int) else (size[0], size[1], size[2])
