"""What the methods that a model was trained through have in common. Such a method is a part of the model."""

from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from radial_attn.backends import check_backend
from radial_attn.backends.base import Feature
from radial_attn.errors import InputError
from radial_attn.grid import TokenGrid
from radial_attn.layout.block_layout import BlockSize
from radial_attn.masks.base import AttentionCall, Mask, MaskSettings, Selector
from radial_attn.masks.support import Support, Use


class TrainedMask(Mask):
    """A method with a linear layer of its own in each attention module. It runs in every step and every layer.

    Attributes:
        name: Its name as a `pattern`.
        layer: The name of that linear layer, in the module and in checkpoints.
    """

    name: ClassVar[str]
    layer: ClassVar[str]
    supports: frozenset[Use]
    takes = ("density",)
    needs_layer = True

    @property
    def title(self) -> str:
        return self.name.upper()

    @abstractmethod
    def layer_width(self, heads: int, head_dim: int) -> int:
        """The number of inputs, and of outputs, of its linear layer."""

    def published_density(self, heads: int) -> float | None:
        """The density at which its authors run their model with this many heads."""
        return self.default_density

    def support(self, settings: MaskSettings, selector: object) -> list[Support]:
        return [Support(self.title, self.supports, "use a model that was trained with dense attention")]

    def check(self, settings: MaskSettings) -> None:
        if settings.measure:
            raise InputError(
                f"compare and measure take dense attention as the truth, and a model that was trained with "
                f"{self.title} does not imitate it; use generate without measure, and judge the video itself"
            )
        for name in ("quality", "far_field", "dense_steps", "dense_last_steps", "dense_layers", "quantize_dense"):
            if getattr(settings, name):
                raise InputError(
                    f"{name} does not apply to a model that was trained with {self.title} in every step and layer; "
                    "leave it out"
                )
        if settings.block_size != 128:
            raise InputError(f"{self.title} has the blocks that the model was trained with; leave out block_size")
        check_backend(settings.backend, Feature.DEVICE_LAYOUT)

    def check_grid(self, grid: TokenGrid) -> None:
        if grid.tokens != grid.video_tokens:
            raise InputError(f"{self.title} runs only on models whose self-attention sees the video alone, as Wan's")

    def layer_of(self, call: AttentionCall) -> torch.nn.Module:
        """The linear layer for a call. It refuses a call of a kind that the method was not trained on."""
        if call.kv_lengths is not None or call.k.shape != call.q.shape:
            raise InputError(f"{self.title} takes no padding and no grouped heads; give it keys shaped like q")
        if (layer := getattr(call.module, self.layer, None)) is None:
            raise InputError(f"{self.title} needs the trained layer {self.layer} in each attention module")
        return layer


class TrainedSelector(Selector):
    """It keeps `kept` of the `blocks` in each row."""

    def __init__(self, mask: TrainedMask, block_size: BlockSize, kept: int, blocks: int) -> None:
        super().__init__(block_size, kept / blocks)
        self.mask, self.kept = mask, kept


def top_blocks(scores: Tensor, count: int) -> Tensor:
    """A boolean mask of the `count` highest scores in each row."""
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, scores.topk(count, sorted=False).indices, True)


def at_least_float32(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)
