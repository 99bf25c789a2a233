"""`Mask`: a rule that is prepared once for a size of video, and then selects the blocks of each attention call."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from radial_attn.errors import InputError
from radial_attn.grid import TokenGrid
from radial_attn.layout.block_layout import BlockLayout, BlockSize
from radial_attn.layout.device_layout import DeviceLayout


class MaskSettings(Protocol):
    """The settings of `apply` that a mask may read."""

    @property
    def pattern(self) -> Any: ...
    @property
    def block_size(self) -> int: ...
    @property
    def density(self) -> float | None: ...
    @property
    def decay_factor(self) -> float | None: ...
    @property
    def min_recall(self) -> float | None: ...
    @property
    def far_field(self) -> bool: ...
    @property
    def backend(self) -> str: ...


class AttentionCall(NamedTuple):
    """What a selector may look at.

    Attributes:
        q: The queries, `[batch, tokens, heads, head_dim]`.
        k: The keys, `[batch, tokens, kv_heads, head_dim]`.
        v: The values, shaped like `k`.
        kv_lengths: Each item's valid keys, `[batch]`, or None if there is no padding.
        scale: The factor of the scores.
        recall: Each head's recall under each head of the selector's layout, if that was measured.
        planned_choice: What `Selector.planned_choice` gave for this layer and step, on the device.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    kv_lengths: Tensor | None
    scale: float
    recall: Tensor | None
    planned_choice: Tensor | None


class Selection(NamedTuple):
    """The blocks of one call. With `choice`, integers `[heads]` on the device, head `h` runs layout `choice[h]`."""

    layout: BlockLayout | DeviceLayout | Any
    choice: Tensor | None = None


class Selector(ABC):
    """A mask that has been prepared for one size of video.

    Args:
        block_size: The side of its blocks, or a pair (queries, keys).
        density: The lowest share of blocks that it expects to keep. `backend="auto"` runs dense if that gains nothing.

    Attributes:
        layout: The `BlockLayout` that it selects from. Without one its blocks are made on the device, and then it
            takes no `far_field`.
        head_densities: The density of each head of `layout`.
        is_fixed: Whether every call gets the same blocks.
        needs_recall: Whether `select` reads `call.recall`. Dense calls are then measured too.
        patterns: What a calibration records of the heads of `layout`, if one can be saved.
    """

    layout: BlockLayout | None = None
    head_densities: tuple[float, ...] = ()
    is_fixed = False
    needs_recall = False
    patterns: tuple[Any, ...] | None = None

    def __init__(self, block_size: BlockSize, density: float) -> None:
        self.block_size, self.density = block_size, density

    @abstractmethod
    def select(self, call: AttentionCall) -> Selection:
        """The blocks of one call. torch.compile may trace this, so it must not read a tensor's values on the host."""

    def planned_choice(self, layer: str, step: int | None, total: int) -> Tensor | None:
        """Each head's choice of `layout`'s heads, if that is known before the call. This runs eagerly, on the host."""
        return None

    def choice_given(self, recall: Tensor) -> Tensor:
        """The head of `layout` that each head runs, given recall as `[heads, layout's heads]`."""
        return torch.arange(len(recall), device=recall.device) % recall.shape[1]


class FixedSelector(Selector):
    """Selects the same `BlockLayout` in every call."""

    layout: BlockLayout
    is_fixed = True

    def __init__(self, layout: BlockLayout) -> None:
        super().__init__(layout.block_size, layout.density)
        kept = layout.indptr[:: layout.rows].diff().tolist()
        self.layout, self.head_densities = layout, tuple(count / (layout.rows * layout.columns) for count in kept)

    def select(self, call: AttentionCall) -> Selection:
        return Selection(self.layout)


class Mask(ABC):
    """A rule for which blocks to compute. Pass one as `pattern`, or offer it by name in a module's `MASKS`.

    Attributes:
        takes: Those of `density`, `warmup_density`, `decay_factor` and `min_recall` that it heeds. The others are
            refused. For the warm-up it is prepared once more, with that as its `density`.
        default_density: The `density` that it gets if the user gives none.

    Example:
        >>> class OwnBlock(Mask):
        ...     def prepare(self, grid, settings):
        ...         kept = torch.eye(-(-grid.tokens // settings.block_size), dtype=torch.bool)
        ...         return FixedSelector(BlockLayout.from_dense(kept, grid.tokens, settings.block_size))
        >>> import radial_attn
        >>> runtime = radial_attn.Runtime(pattern=OwnBlock())
    """

    takes: tuple[str, ...] = ()
    default_density: float | None = None

    def check(self, settings: MaskSettings) -> None:  # noqa: B027 (most masks have nothing to add)
        """Raise `InputError` for any other setting that it cannot serve. This comes before a model is loaded."""

    @abstractmethod
    def prepare(self, grid: TokenGrid, settings: MaskSettings) -> Selector:
        """Do the work that depends on the size alone. Raise `InputError` for a size that the mask cannot serve."""

    def __repr__(self) -> str:
        """It stands for the mask in a report and in the hash of a batch's video, so it shows every attribute."""
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


@dataclass(frozen=True)
class FixedMask(Mask):
    """A user's own layout."""

    layout: BlockLayout

    def prepare(self, grid: TokenGrid, settings: MaskSettings) -> Selector:
        if (self.layout.q_tokens, self.layout.kv_tokens) != (grid.query_tokens, grid.tokens):
            raise InputError(
                f"the layout is for {self.layout.q_tokens} x {self.layout.kv_tokens} tokens, and this video has "
                f"{grid.query_tokens} x {grid.tokens}: {grid.frames} frames of {grid.tokens_per_frame} and "
                f"{grid.tokens - grid.video_tokens} others; "
                "build a layout for this size, or pass a Mask, which serves every size"
            )
        return FixedSelector(self.layout)
