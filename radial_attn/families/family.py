"""`Family`: everything specific to one transformer architecture. It imports no torch, so `--help` stays fast."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from radial_attn.errors import InputError
from radial_attn.families.preset import Preset, patch_shape
from radial_attn.grid import TokenGrid

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Config = Mapping[str, Any]
_TEXT_PADDINGS = (None, "masked", "squared", "trimmed")


@dataclass(frozen=True)
class Shard:
    """A tensor that sequence parallelism splits along its video tokens.

    Attributes:
        modules: A path in the transformer, with `*` for a block's number.
        argument: The argument of those modules that is split, or None for their output.
        dim: The axis of the tokens.
    """

    modules: str
    argument: str | None
    dim: int = 1


@dataclass(frozen=True)
class Loading:
    """How the commands load and call a family's checkpoints.

    Attributes:
        float32: The components that stay in float32, whatever the dtype.
        tile_vae: Whether the VAE must be tiled, because no GPU holds the whole clip at the default size.
        min_steps: The smallest number of denoising steps that its scheduler supports.
        pipeline: Takes the checkpoint's `model_index.json` and the kind of input (`"text"`, `"image"` or `"video"`).
            Returns the name of the pipeline class to load, or None for the one that the index names.
        last_image: Takes the transformer's config and the index. Returns whether a last frame is `"needed"`,
            `"optional"` or unsupported (None). It applies only if the pipeline accepts a last frame.
        after_loading: Takes the loaded pipeline and its preset, and corrects the pipeline in place.
    """

    float32: tuple[str, ...] = ()
    tile_vae: bool = False
    min_steps: int = 1
    pipeline: Callable[[Config, str], str | None] | None = None
    last_image: Callable[[Config, Config], str | None] | None = None
    after_loading: Callable[[Any, Preset], None] | None = None


@dataclass(frozen=True)
class Training:
    """How `finetune` and `distill` train a family's text-to-video model, which must be a rectified flow.

    From `(1 - sigma) * latents + sigma * noise`, such a model predicts `noise - latents`.

    Attributes:
        pipeline: The class of the pipeline whose checkpoints can be trained.
        layers: A regular expression for the names of the attention projections that get the LoRA.
        conditions: Takes a pipeline, a caption and a device. Returns the transformer's conditioning arguments.
        normalize: Takes the VAE's config and its latents. Returns the latents scaled as the transformer expects.
        feed_forward: Like `layers`, for any feed-forward layers that `distill` trains too.
    """

    pipeline: str
    layers: str
    conditions: Callable[[Any, str, torch.device], dict[str, Tensor]]
    normalize: Callable[[Any, Tensor], Tensor]
    feed_forward: str = ""


@dataclass(frozen=True)
class Benchmark:
    """How `bench --model` runs a family's transformer on random inputs.

    Attributes:
        forwards_per_step: Two if classifier-free guidance runs the prompt and the negative prompt separately.
        conditions: Takes a preset, the model's config and `noise(*shape)`, which makes a random batch of one. Returns
            the transformer's conditioning arguments.
    """

    forwards_per_step: int
    conditions: Callable[[Preset, Any, Callable[..., Tensor]], dict[str, Any]]


@dataclass(frozen=True)
class Family:
    """A description of a transformer, for `apply(pipe, family=...)`. Only the first three fields are needed.

    Attributes:
        name: Shown in reports and errors.
        attention: Paths of the self-attention modules, in running order, with `*` for a block's number:
            `("blocks.*.attn1",)`. Each module has a diffusers `processor`.
        grid: Takes the transformer's config and the arguments of its `forward`, by name, and returns the `TokenGrid`.
        side_attention: Like `attention`, for a control branch, in which `dense_layers` counts from 0 again.
        text_padding: How the processor keeps padded text out of attention, if it does. `"masked"`: it passes on a
            boolean key mask. `"squared"`: it expands its `[batch, text]` keyword `attention_mask` to tokens x tokens.
            `"trimmed"`: it cuts the padding off and attends one sample at a time.
        transformer_class: For a built-in family, the name of its transformer's class in diffusers.
        presets: Its known checkpoints. Without any, the settings default to `CAUTIOUS`.
        choose_preset: Picks a preset from the transformer's config and `model_index.json`. Defaults to the first.
        shard_plan: What sequence parallelism splits. Without it, `parallelize` refuses the family.
        loading: How the commands load it. `training` is for `finetune`, and `benchmark` for `bench --model`.
        unpadded_text: Whether the sequence length varies with the prompt. Blocks then compile with dynamic shapes.
        skipped_layers: Takes the arguments of `grid`. Returns the layers that skip attention on purpose.
        why_dense: Takes the arguments of `grid`. Returns a warning if this forward must run dense, or None.
        dtype_module: For a model that casts its latents, the path of a module whose `weight` has attention's dtype.
        can_chunk: Whether `chunk_blocks` lowers its peak memory.
        token_arguments: If that takes running the block's own code on chunks, its arguments that may be
            `[batch, tokens, ...]`. Those that it passes on to self-attention alone are left out.

    Raises:
        InputError: A path has no `*`, or `grid` is not a function.

    Example:
        >>> def grid(config, inputs):
        ...     frames, rows, columns = inputs["hidden_states"].shape[2:]
        ...     return TokenGrid(frames, rows * columns, columns=columns)
        >>> family = Family("My model", ("blocks.*.attn1",), grid)
    """

    name: str
    attention: tuple[str, ...]
    grid: Callable[[Any, Mapping[str, Any]], TokenGrid]
    side_attention: tuple[str, ...] = ()
    text_padding: Literal["masked", "squared", "trimmed"] | None = None
    transformer_class: str | None = None
    presets: tuple[Preset, ...] = field(default=(), compare=False, repr=False)
    choose_preset: Callable[[Config, Config], Preset] | None = None
    shard_plan: tuple[Shard, ...] = ()
    loading: Loading = Loading()
    training: Training | None = None
    benchmark: Benchmark | None = None
    unpadded_text: bool = False
    skipped_layers: Callable[[Any, Mapping[str, Any]], Collection[int]] | None = None
    why_dense: Callable[[Any, Mapping[str, Any]], str | None] | None = None
    dtype_module: str | None = None
    can_chunk: bool = False
    token_arguments: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for paths in (self.attention, self.side_attention):
            if not isinstance(paths, tuple | list) or not all(isinstance(p, str) and ".*." in p for p in paths):
                raise InputError(f"attention modules are named by a tuple such as ('blocks.*.attn1',), not {paths!r}")
        if not callable(self.grid):
            raise InputError(f"grid must be a function of (config, inputs) that returns a TokenGrid, not {self.grid!r}")
        if self.text_padding not in _TEXT_PADDINGS:
            raise InputError(f"text_padding must be one of {_TEXT_PADDINGS}, not {self.text_padding!r}")

    @property
    def block_paths(self) -> list[str]:
        """The paths of the repeated blocks, each of which ends in `*`."""
        return [path[: path.rindex("*") + 1] for path in (*self.attention, *self.side_attention)]

    def preset_for(self, config: Config, model_index: Config | None = None) -> Preset | None:
        """The preset nearest to a model, with the model's own `config` in it. None if the family has none.

        Wan 2.2's experts have the config of Wan 2.1 14B, so only the pipeline's `model_index.json` tells them apart.
        """
        if not self.presets:
            return None
        preset = self.choose_preset(config, model_index or {}) if self.choose_preset else self.presets[0]
        own = {name: value for name, value in config.items() if not name.startswith("_")}
        return replace(preset, config={**preset.config, **own})


def patch_grid(config: Config, inputs: Mapping[str, Any], text: tuple[str, ...] = ()) -> TokenGrid:
    """The grid of `[batch, channels, frames, height, width]` latents, followed by the named conditioning inputs."""
    grid = grid_of_latents(config, inputs["hidden_states"].shape[2:])
    return replace(grid, text_tokens=sum(inputs[name].shape[1] for name in text))


def video_then_text(config: Config, inputs: Mapping[str, Any]) -> TokenGrid:
    return patch_grid(config, inputs, ("encoder_hidden_states",))


def grid_of_latents(config: Config, size: Sequence[int]) -> TokenGrid:
    """The grid of latents with these frames, height and width."""
    frames, rows, columns = (n // p for n, p in zip(size, patch_shape(config), strict=True))
    return TokenGrid(frames, rows * columns, columns=columns)


def grid_within(tokens: int, start: int, frames: int, frame: int, columns: int | None) -> TokenGrid:
    """The grid of a sequence of `tokens` in which the video begins at `start`, with `frame` tokens in each frame."""
    grid = TokenGrid(frames, frame, columns=None if columns is None or frame % columns else columns)
    if after := tokens - start - grid.video_tokens:
        return replace(grid, text_tokens=after, leading_tokens=start)
    return replace(grid, text_tokens=start, text_first=start > 0)


def grid_of_positions(tokens: int, start: int, times: Tensor, columns: Tensor, argument: str) -> TokenGrid:
    """Like `grid_within`, from each video token's time and column. Errors name the model's `argument`."""
    counts = times.unique_consecutive(return_counts=True)[1]
    if (counts != counts[0]).any():
        raise InputError(f"{argument} must list the video frame by frame, with as many tokens in each frame")
    frame = int(counts[0])
    return grid_within(tokens, start, len(counts), frame, len(columns[:frame].unique()))


def with_exact_frames(grid: TokenGrid, first: int = 0, last: int = 0) -> TokenGrid:
    """Mark a video-only grid's `first` and `last` frames as dense conditioning, unless that would leave no video."""
    if first + last >= grid.frames:
        return grid
    frame = grid.tokens_per_frame
    return grid_within(grid.tokens, first * frame, grid.frames - first - last, frame, grid.columns)


def leading_true(flags: Tensor) -> int:
    """The number of True values at the start of a 1-D tensor."""
    return int(flags.bool().cumprod(0).sum())
