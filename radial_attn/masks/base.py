"""What every method is made of: a `Mask`, and the `Selector` that it prepares for one size of video."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from radial_attn.backends.base import Feature
from radial_attn.errors import InputError
from radial_attn.grid import TokenGrid
from radial_attn.layout.block_layout import BlockLayout, BlockSize
from radial_attn.layout.device_layout import DeviceLayout
from radial_attn.masks.checks import HeadChecks
from radial_attn.masks.support import EVERY_USE, Support, Use
from radial_attn.ops.attention import sparse_attention
from radial_attn.ops.dense_sample import DenseSample
from radial_attn.parallel.peers import Peers


@dataclass(frozen=True, match_args=False)
class MaskSettings(Protocol):
    """The settings of `apply` that concern a method."""

    pattern: Any
    quality: str | None
    tolerance: float | None
    density: float | None
    decay_factor: float | None
    block_size: int
    backend: str
    far_field: bool
    measure: bool
    min_recall: float | None
    calibration: str | os.PathLike[str] | None


class AttentionCall(NamedTuple):
    """One layer's self-attention.

    Attributes:
        q: The queries, `[batch, tokens, heads, head_dim]`.
        k: The keys, `[batch, tokens, kv_heads, head_dim]`.
        v: The values, shaped like `k`.
        kv_lengths: Each item's number of valid keys, `[batch]`, or None if there is no padding.
        scale: The factor of the scores.
        grid: Where the video lies among the tokens.
        settings: Those that the selector was prepared with.
        backend: The name of the backend that has been chosen for the selector's `needs`.
        use_kernels: Whether that backend runs GPU kernels, so that measuring may use some too.
        plan: The tensor that `Selector.plan` gave for this layer and step, on the device.
        sample: Under `measure`, dense attention on a sample of the queries.
        module: The layer's attention module, if the mask has `needs_layer`.
        hidden_states: Likewise, that module's input.
        peers: Under Ulysses, the ranks that hold the layer's other heads.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    kv_lengths: Tensor | None
    scale: float
    grid: TokenGrid
    settings: MaskSettings
    backend: str
    use_kernels: bool
    plan: Tensor | None = None
    sample: DenseSample | None = None
    module: Any = None
    hidden_states: Tensor | None = None
    peers: Peers | None = None


class Selection(NamedTuple):
    """The blocks of one call."""

    layout: BlockLayout | DeviceLayout


class Attended(NamedTuple):
    """A call's output, and what was measured on the way. The measurements stay on the device.

    Attributes:
        out: Shaped like the queries.
        density: The share of blocks that this call kept, as a scalar, if that differs from the selector's `density`.
        recall: `[heads, n]`, for `Selector.read`. By default n is 1, and it is the share of dense attention's weight
            that each head kept.
        checks: What a method that follows a `tolerance` chose for each head, and the error that it measured.
    """

    out: Tensor
    density: Tensor | None = None
    recall: Tensor | None = None
    checks: HeadChecks | None = None


class Plan(NamedTuple):
    """What a selector knows of a call beforehand: a tensor of its own, and the density that the call will have."""

    tensor: Tensor
    density: float


class Selector:
    """A method that has been prepared for one size of video. A subclass defines `select`, or else `attend`.

    torch.compile may trace `select`, `attend` and `observe`, so they must not read a tensor's values on the host. The
    other methods always run eagerly.

    Args:
        block_size: The side of its blocks, or a pair (queries, keys).
        density: The lowest share of blocks that it expects to keep. `backend="auto"` runs dense if that gains nothing.

    Attributes:
        layout: What `Handle.layout` shows. It is None if the blocks are chosen on the device.
        is_fixed: Whether every call gets the same blocks.
        observes: Whether `observe` is called for the calls that run dense.
    """

    layout: BlockLayout | None = None
    is_fixed = False
    observes = False

    def __init__(self, block_size: BlockSize, density: float) -> None:
        self.block_size, self.density = block_size, density

    @property
    def overrides_attend(self) -> bool:
        """Whether its output may be more than attention over its blocks."""
        return type(self).attend is not Selector.attend

    @property
    def usual_support(self) -> frozenset[Use]:
        """The uses that this kind of selector supports, for a mask that declares none."""
        uses = frozenset({Use.KEY_CACHE, Use.ULYSSES})
        return uses if self.overrides_attend else uses | {Use.GRADIENTS}

    def needs(self, settings: MaskSettings) -> set[Feature]:
        """The features that its backend must have. It raises `InputError` for a setting that it cannot follow."""
        if settings.far_field:
            raise InputError(f"{settings.pattern!r} chooses its blocks on the device, so leave out far_field")
        return {Feature.DEVICE_LAYOUT}

    def why_no_gain(self, device: torch.device) -> str | None:
        """The reason that the method cannot beat dense attention at this size, whatever the backend, or None."""
        return None

    @property
    def checked_tolerance(self) -> float | None:
        """The tolerance that every call measures itself against, if any. `backend="auto"` may then take `int8`."""
        return None

    def select(self, call: AttentionCall) -> Selection:
        """The blocks that the call attends to."""
        raise NotImplementedError(f"{type(self).__name__} must define select or attend")

    def attend(self, call: AttentionCall) -> Attended:
        """Make the call. By default that is attention over the blocks of `select`."""
        layout = self.select(call).layout
        inputs = call.q, call.k, call.v, layout, call.kv_lengths, call.scale, call.backend
        out, lse = sparse_attention(*inputs, return_lse=True)
        density = torch.as_tensor(layout.density)
        return Attended(out, density, None if call.sample is None else call.sample.recall(lse.detach()))

    def observe(self, call: AttentionCall) -> Tensor:
        """With `observes`: the `recall` of a call that runs dense."""
        raise NotImplementedError

    def plan(self, layer: str, step: int | None, total: int) -> Plan | None:
        """What it knows of the coming call from its layer and step alone."""
        return None

    def read(self, recall: Tensor, plan: Plan | None, density: float) -> tuple[list[float], list[float]]:
        """Each head's recall and density, from a call's `recall` once that is on the host."""
        return recall[:, 0].tolist(), [density] * len(recall)

    def why_unexpected(self, density: float, settings: MaskSettings) -> str | None:
        """A warning, if calls of this mean density are not what the settings led the user to expect."""
        return None

    def estimated_seconds(self, dense_seconds: float, head_tokens: int) -> float:
        """A call's time on an H200, given the backend's time for every block, and the tokens of all the heads."""
        return dense_seconds * self.density


class Mask(ABC):
    """A method of sparse attention. Pass one as `pattern`, or offer it by name in a module's `MASKS`.

    Attributes:
        takes: Those of `tolerance`, `density`, `warmup_density`, `decay_factor` and `min_recall` that it follows. The
            others are refused. For the warm-up it is prepared once more, with `warmup_density` as its `density` and a
            tighter `tolerance`.
        default_density: The `density` that it gets if the user gives none.
        supports: The uses that it supports. With None, they follow from the kind of selector that it prepares.
        needs_frames: Whether it must know the video's frames. Without that, `apply` can run it on an unknown model.
        needs_layer: Whether its calls come with the layer's `module` and `hidden_states`.

    Example:
        >>> from radial_attn.masks import FixedSelector
        >>> class OwnBlock(Mask):
        ...     def prepare(self, grid, settings):
        ...         kept = torch.eye(-(-grid.tokens // settings.block_size), dtype=torch.bool)
        ...         return FixedSelector(BlockLayout.from_dense(kept, grid.tokens, settings.block_size))
        >>> import radial_attn
        >>> runtime = radial_attn.Runtime(pattern=OwnBlock())
    """

    takes: tuple[str, ...] = ()
    default_density: float | None = None
    supports: frozenset[Use] | None = None
    needs_frames = True
    needs_layer = False

    @abstractmethod
    def prepare(self, grid: TokenGrid, settings: MaskSettings) -> Selector:
        """Do the work that depends on the size alone. Raise `InputError` for a size that the mask cannot handle."""

    def support(self, settings: MaskSettings, selector: Selector | None) -> list[Support]:
        """What it supports with these settings. There is no selector yet when a command checks its options."""
        uses = self.supports if self.supports is not None else selector.usual_support if selector else EVERY_USE
        declared = Support(f"the pattern {settings.pattern!r}", uses, "use another pattern")
        if selector is None or not (selector.overrides_attend or selector.layout is None):
            return [declared]
        # Ring attention runs the layout by itself, so no declaration can make it run anything else.
        cause = "overrides attend" if selector.overrides_attend else "has no fixed layout"
        subject = f"{declared.subject}, whose selector {cause},"
        return [declared, declared._replace(subject=subject, uses=EVERY_USE - {Use.RING})]

    def check(self, settings: MaskSettings) -> None:  # noqa: B027
        """Raise `InputError` for any other setting that it cannot follow. This comes before a model is loaded."""

    def loaded(self, settings: MaskSettings) -> "Mask":
        """This mask, with the contents of any file that the settings name for it."""
        return self

    def check_model(  # noqa: B027
        self, heads: Mapping[str, int], sparse_layers: Iterable[str], may_be_absent: Callable[[str], bool]
    ) -> None:
        """Raise `InputError` unless it fits a model with these numbers of heads, by the name of the layer."""

    def build_kernels(self, noise: Callable[[], Tensor], grid: TokenGrid, settings: MaskSettings) -> None:  # noqa: B027
        """Compile what the first call would wait for. `noise` makes a tensor like that call's queries."""

    def __repr__(self) -> str:
        """It stands for the mask in a report and in the hash of a batch's video, so it shows every attribute."""
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"
