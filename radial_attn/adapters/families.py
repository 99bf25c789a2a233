"""The built-in families, by the name of their transformer class in diffusers."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from torch import Tensor

from radial_attn.adapters.family import Family, TokenGrid
from radial_attn.errors import InputError
from radial_attn.layout import ceil_div

Inputs = Mapping[str, Any]


def patch_shape(config: Mapping[str, Any]) -> tuple[int, int, int]:
    """The latent frames, rows and columns that make one token."""
    size = config["patch_size"]
    return (config.get("patch_size_t") or 1, size, size) if isinstance(size, int) else (size[0], size[1], size[2])


def _patches(config: Any, inputs: Inputs, text: tuple[str, ...] = ()) -> TokenGrid:
    """The grid of `[batch, channels, frames, height, width]` latents, followed by the named conditioning inputs."""
    frames, height, width = (
        n // p for n, p in zip(inputs["hidden_states"].shape[2:], patch_shape(config), strict=True)
    )
    return TokenGrid(frames, height * width, sum(inputs[name].shape[1] for name in text))


def _patches_then_text(config: Any, inputs: Inputs) -> TokenGrid:
    return _patches(config, inputs, ("encoder_hidden_states",))


def _hunyuan15_grid(config: Any, inputs: Inputs) -> TokenGrid:
    return _patches(config, inputs, ("encoder_hidden_states", "encoder_hidden_states_2", "image_embeds"))


def _cogvideox_grid(config: Any, inputs: Inputs) -> TokenGrid:
    _, frames, _, height, width = inputs["hidden_states"].shape
    depth, side, _ = patch_shape(config)
    text = inputs["encoder_hidden_states"].shape[1]
    return TokenGrid(ceil_div(frames, depth), (height // side) * (width // side), text, text_first=True)


def _ltx_grid(config: Any, inputs: Inputs) -> TokenGrid:
    if inputs.get("video_coords") is not None:
        return _grid_of_coordinates(inputs["video_coords"][0].cpu())
    return TokenGrid(inputs["num_frames"], inputs["height"] * inputs["width"])


def _grid_of_coordinates(coordinates: Tensor) -> TokenGrid:
    """From each token's (time, row, column). Key frames come first, and like text they are seen by everything."""
    time = coordinates[0]
    restarts = (time.diff() < 0).nonzero()
    start = int(restarts[-1]) + 1 if len(restarts) else 0
    counts = time[start:].unique_consecutive(return_counts=True)[1]
    if (counts != counts[0]).any():
        raise InputError("video_coords must list the video frame by frame, with as many tokens in each frame")
    return TokenGrid(len(counts), int(counts[0]), start, text_first=start > 0)


WAN = Family("Wan", ("blocks.*.attn1",), _patches)
WAN_VACE = Family("Wan VACE", ("blocks.*.attn1",), _patches, side_attention=("vace_blocks.*.attn1",))
HUNYUAN = Family(
    "HunyuanVideo",
    ("transformer_blocks.*.attn", "single_transformer_blocks.*.attn"),
    _patches_then_text,
    text_padding="masked",
)
HUNYUAN15 = Family("HunyuanVideo 1.5", ("transformer_blocks.*.attn",), _hunyuan15_grid, text_padding="squared")
MOCHI = Family("Mochi", ("transformer_blocks.*.attn1",), _patches_then_text, text_padding="trimmed")
COGVIDEOX = Family("CogVideoX", ("transformer_blocks.*.attn1",), _cogvideox_grid)
LTX = Family("LTX-Video", ("transformer_blocks.*.attn1",), _ltx_grid)

FAMILIES = MappingProxyType(
    {
        "WanTransformer3DModel": WAN,
        "WanVACETransformer3DModel": WAN_VACE,
        "HunyuanVideoTransformer3DModel": HUNYUAN,
        "HunyuanVideo15Transformer3DModel": HUNYUAN15,
        "MochiTransformer3DModel": MOCHI,
        "CogVideoXTransformer3DModel": COGVIDEOX,
        "LTXVideoTransformer3DModel": LTX,
    }
)


def unsupported(name: str) -> InputError:
    return InputError(
        f"{name} is not a supported model; the supported transformers are {', '.join(FAMILIES)}. "
        "For another one, pass family=radial_attn.Family(...) to apply"
    )
