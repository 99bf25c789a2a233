"""ComfyUI's video models, and where the video lies in the sequence that the self-attention of each one sees."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from radial_attn.errors import InputError
from radial_attn.grid import TokenGrid, ceil_div

Conditions = Mapping[str, Any]  # the keywords of ComfyUI's `apply_model`


@dataclass(frozen=True)
class VideoModel:
    """One class of diffusion model.

    Attributes:
        blocks: The names of the network's block lists whose self-attention includes the video tokens.
        video_last: Whether text and references come before the video. Otherwise they follow it.
        refine: Corrects the grid of the latents, given the network and the conditions of one forward.
    """

    name: str
    blocks: tuple[str, ...] = ("blocks",)
    video_last: bool = False
    refine: Callable[[TokenGrid, Any, Conditions], TokenGrid] | None = None

    def layers(self, network: Any) -> int:
        return sum(len(getattr(network, name)) for name in self.blocks)

    def video(self, network: Any, latent_shape: tuple[int, ...], conditions: Conditions) -> TokenGrid:
        """The grid of the video tokens in one forward, with any reference tokens that are known to precede them."""
        patch = getattr(network, "patch_size", (1, 1, 1))  # LTX has a token for each latent
        frames, rows, columns = map(ceil_div, latent_shape[2:], patch)
        grid = TokenGrid(frames, rows * columns, columns=columns)
        return grid if self.refine is None else self.refine(grid, network, conditions)

    def grid(self, video: TokenGrid, tokens: int) -> TokenGrid:
        """The grid of the whole sequence. Its length, `tokens`, is only known at the attention call."""
        return replace(video, text_tokens=tokens - video.tokens, text_first=self.video_last)


def _after_reference_image(grid: TokenGrid, network: Any, conditions: Conditions) -> TokenGrid:
    if network.ref_conv is None or (reference := conditions.get("reference_latent")) is None:
        return grid
    rows, columns = (size // patch for size, patch in zip(reference.shape[-2:], network.patch_size[1:], strict=True))
    return replace(grid, leading_tokens=rows * columns)


def _after_reference_frames(grid: TokenGrid, network: Any, conditions: Conditions) -> TokenGrid:
    reference = conditions.get("reference_latent")
    return grid if reference is None else replace(grid, leading_tokens=reference.shape[2] * grid.tokens_per_frame)


def _without_guides(grid: TokenGrid, network: Any, conditions: Conditions) -> TokenGrid:
    """LTX's key frames and IC-LoRA references are the last frames of its latents."""
    guides = conditions.get("keyframe_idxs")
    return grid if guides is None else replace(grid, frames=grid.frames - guides.shape[2] // grid.tokens_per_frame)


# By the exact name of the class, since a subclass may order its tokens in another way.
MODELS = {
    "WanModel": VideoModel("Wan", refine=_after_reference_image),
    "VaceWanModel": VideoModel("Wan VACE"),
    "CameraWanModel": VideoModel("Wan Camera"),
    "AnimateWanModel": VideoModel("Wan Animate", refine=_after_reference_image),
    "WanModel_S2V": VideoModel("Wan S2V"),
    "HumoWanModel": VideoModel("Wan HuMo"),
    "SCAILWanModel": VideoModel("Wan SCAIL", refine=_after_reference_frames),
    "HunyuanVideo": VideoModel("HunyuanVideo", ("double_blocks", "single_blocks"), video_last=True),
    "LTXVModel": VideoModel("LTX-Video", ("transformer_blocks",), refine=_without_guides),
    "LTXAVModel": VideoModel("LTX-2", ("transformer_blocks",), refine=_without_guides),
    "Kandinsky5": VideoModel("Kandinsky 5", ("visual_transformer_blocks",)),
    "MiniMaxH3Model": VideoModel("MiniMax-H3", video_last=True),
}


def model_of(network: Any) -> VideoModel:
    """The `VideoModel` for a diffusion model, even if another node has wrapped that in `torch.compile`."""
    name = type(getattr(network, "_orig_mod", network)).__name__
    if name not in MODELS:
        raise InputError(
            f"Radial Attention does not know where the video lies among the tokens of {name}; bypass the node for "
            f"this model. The supported models are {', '.join(model.name for model in MODELS.values())}"
        )
    return MODELS[name]
