"""The radial mask: from a video's token geometry and a pattern to a `BlockLayout`. docs/mask.md states the rule.

Blocks lie on the global token grid, so a block row is cut into *pieces* where frames begin. What one piece keeps of one
key frame is a single run of block columns, and only the run's two ends need a vote. The layout is the union of the
runs, so the work grows with the kept blocks and not with the square of the tokens.
"""

import bisect
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from radial_attn.errors import InputError, positive_number, share, true_or_false, whole_number
from radial_attn.grid import ceil_div, check_query_frames
from radial_attn.layout import BlockLayout
from radial_attn.layout.block_layout import check_kept_blocks, check_tokens, expand_runs, offsets

BLOCK_SIZES = (128, 64)
_RUNS_PER_CHUNK = 2**17
_EXACT_ROWS, _SAMPLED_ROWS = 1024, 61


@dataclass(frozen=True)
class RadialPattern:
    """The shape of a radial mask.

    Attributes:
        sink: Whether every frame sees the whole first frame.
        neighbour_window: How far a token sees into the two adjacent frames, as a share of a frame's tokens.
        decay_factor: Scales the band's width at frame distances of two and more.
        thinning_width: Where halving has made a band narrower than this many tokens, only every n-th distance is
            kept. A power of two, whatever the block size; larger is sparser.

    Raises:
        InputError: A field is out of range.

    Example:
        >>> layout = radial_layout(21, 1560, pattern=RadialPattern(sink=True, decay_factor=0.5))
    """

    sink: bool = False
    neighbour_window: float = 1.0
    decay_factor: float = 1.0
    thinning_width: int = 128

    def __post_init__(self) -> None:
        vars(self).update(  # plain Python values, whatever was passed, since a pattern is saved as JSON
            sink=true_or_false("sink", self.sink),
            decay_factor=positive_number("decay_factor", self.decay_factor),
            neighbour_window=share("neighbour_window", self.neighbour_window, "a share of a frame"),
            thinning_width=whole_number("thinning_width", self.thinning_width),
        )
        if self.thinning_width.bit_count() != 1:
            raise InputError(f"thinning_width must be a power of two, not {self.thinning_width!r}")


PATTERNS = {
    "wan": RadialPattern(sink=True, neighbour_window=0.5, decay_factor=0.2),
    "hunyuan": RadialPattern(sink=False, neighbour_window=1.0, decay_factor=0.95),
}


def resolve_pattern(pattern: object, decay_factor: float | None = None) -> RadialPattern:
    """The pattern that a name stands for, with its decay factor replaced if one is given."""
    found = PATTERNS.get(pattern) if isinstance(pattern, str) else pattern
    if not isinstance(found, RadialPattern):
        raise InputError(f"unknown pattern {pattern!r}; use {', '.join(map(repr, PATTERNS))} or a RadialPattern")
    return found if decay_factor is None else replace(found, decay_factor=decay_factor)


def check_block_size(block_size: int) -> int:
    if whole_number("block_size", block_size) not in BLOCK_SIZES:
        raise InputError(f"block_size must be 128 or 64, not {block_size!r}")
    return int(block_size)


def check_density(density: float, decay_factor: float | None) -> float:
    if decay_factor is not None:
        raise InputError("density chooses the decay factor, so give only one of the two")
    return share("density", density, "the share of blocks to keep")


def radial_layout(
    frames: int,
    tokens_per_frame: int,
    text_tokens: int = 0,
    pattern: str | RadialPattern = "wan",
    decay_factor: float | None = None,
    block_size: int = 128,
    *,
    text_first: bool = False,
    density: float | None = None,
    leading_tokens: int = 0,
    query_frames: int | None = None,
) -> BlockLayout:
    """The radial mask for a video's tokens, in frame-major order. The 16 latest layouts are cached.

    Args:
        frames: Latent frames.
        tokens_per_frame: Tokens in one latent frame.
        text_tokens: Tokens that see, and are seen by, everything. They follow the video.
        pattern: `"wan"`, `"hunyuan"` or a `RadialPattern`.
        decay_factor: Replaces the pattern's own (0.2 for `"wan"`, 0.95 for `"hunyuan"`). Smaller is sparser.
        block_size: 128 or 64.
        text_first: The text comes before the video, as in CogVideoX.
        density: In place of `decay_factor`, the largest share of blocks to keep. The pattern is widened or thinned to
            come as near as it can from below.
        leading_tokens: More tokens like the text, at the very start, for a sequence that has them at both ends.
        query_frames: Give rows only to this many of the newest frames, and to any text after them. The columns are
            still the whole sequence, as in a key cache.

    Returns:
        A layout over `leading_tokens + frames * tokens_per_frame + text_tokens` keys, and by default as many queries.

    Raises:
        InputError: An argument is out of range, the density is out of reach, or the layout is too large to hold.

    Example:
        >>> round(radial_layout(21, 1560).density, 3)
        0.328
    """
    grid = BlockGrid(
        whole_number("frames", frames),
        whole_number("tokens_per_frame", tokens_per_frame),
        whole_number("text_tokens", text_tokens, minimum=0),
        check_block_size(block_size),
        bool(text_first),
        whole_number("leading_tokens", leading_tokens, minimum=0),
    )
    check_tokens(grid.tokens)
    if query_frames is not None:
        cached_frames = grid.frames - check_query_frames(query_frames, grid.frames)
        grid = replace(grid, first_query=grid.video_start + cached_frames * grid.frame)
    pattern = resolve_pattern(pattern, decay_factor)
    if density is not None:
        pattern = _fit(grid, pattern, check_density(density, decay_factor))
    return _cached_layout(grid, pattern)


@dataclass(frozen=True)
class BlockGrid:
    """A sequence of tokens, in blocks."""

    frames: int
    frame: int  # tokens in a frame
    text: int
    block: int
    text_first: bool
    leading: int = 0
    first_query: int = 0  # the block rows start at this token

    @property
    def tokens(self) -> int:
        return self.leading + self.frames * self.frame + self.text

    @property
    def side(self) -> int:
        return ceil_div(self.tokens, self.block)

    @property
    def rows(self) -> int:
        return ceil_div(self.tokens - self.first_query, self.block)

    @property
    def video_start(self) -> int:
        return self.leading + (self.text if self.text_first else 0)

    @property
    def video_blocks(self) -> tuple[int, int]:
        """The range of block rows and columns outside which all are fully on."""
        end = self.side if self.text_first else (self.video_start + self.frames * self.frame) // self.block
        return min(ceil_div(self.video_start, self.block), end), end

    @property
    def video_rows(self) -> tuple[int, int]:
        """The same for the rows. Over a cache, a short last row is not on for being short: it would read every key."""
        if not self.first_query:
            return self.video_blocks
        if self.text_first or not self.text:
            return 0, self.rows
        return 0, (self.tokens - self.text - self.first_query) // self.block


def estimated_density(grid: BlockGrid, pattern: RadialPattern) -> float:
    """The density of a layout without building it: exact up to 1,024 block rows, and beyond that from a sample."""
    rows = torch.arange(grid.rows, device="cpu")
    if grid.rows > _EXACT_ROWS:
        rows = rows[grid.rows // (2 * _SAMPLED_ROWS) :: grid.rows // _SAMPLED_ROWS]
    return sum(int(lengths.sum()) for _, lengths in _runs_by_chunk(grid, pattern, rows)) / (len(rows) * grid.side)


@functools.lru_cache(maxsize=16)
def _fit(grid: BlockGrid, pattern: RadialPattern, density: float) -> RadialPattern:
    """The pattern that comes nearest to `density` from below."""

    @functools.cache
    def density_of(candidate: RadialPattern) -> float:
        try:
            return build_layout(grid, candidate).density
        except InputError:  # too large to hold
            return math.inf

    candidates = ever_sparser(grid.frames, grid.frame, grid.block, pattern)
    if (lowest := build_layout(grid, candidates[-1]).density) > density:
        raise InputError(
            f"density {density:g} is out of reach for {grid.frames} frames of {grid.frame} tokens: each token keeps "
            f"its own frame{', the first frame' * pattern.sink}{', the text' * bool(grid.text)} and a few blocks of "
            f"others, so the lowest is {math.ceil(lowest * 1000) / 1000:g}; ask for that or more"
        )
    fits: list[RadialPattern] = []
    while True:
        first = bisect.bisect_left(candidates, True, key=lambda candidate: density_of(candidate) <= density)
        fits += candidates[first : first + 1]
        if first > 0 or pattern.thinning_width == 1:
            return max(fits, key=density_of)
        # Even the widest bands fall short, so keep more of the distant frames, and all of the adjacent ones.
        pattern = replace(pattern, neighbour_window=1.0, thinning_width=pattern.thinning_width // 2)
        candidates = ever_sparser(grid.frames, grid.frame, grid.block, pattern)


def ever_sparser(frames: int, frame: int, block: int, pattern: RadialPattern) -> list[RadialPattern]:
    """Ever sparser patterns. Bands narrow to a block, then distant frames thin out, then the adjacent frames narrow."""
    widest = 2 ** frame.bit_length()
    candidates = [replace(pattern, decay_factor=2.0 * frames)]  # every band spans its frame
    while widest / 4 * candidates[-1].decay_factor > block:
        candidates.append(replace(candidates[-1], decay_factor=candidates[-1].decay_factor * 0.95))
    while candidates[-1].thinning_width < widest // 2:  # one step more would drop the adjacent frames
        candidates.append(replace(candidates[-1], thinning_width=candidates[-1].thinning_width * 2))
    while frame * candidates[-1].neighbour_window > block:
        candidates.append(replace(candidates[-1], neighbour_window=candidates[-1].neighbour_window * 0.9))
    return candidates


def build_layout(grid: BlockGrid, pattern: RadialPattern) -> BlockLayout:
    if grid.side > 2**13:  # refuse from a sample, before any real work
        check_kept_blocks(round(estimated_density(grid, pattern) * grid.rows * grid.side))
    rows = torch.arange(grid.rows, device="cpu")
    counts, indices, total = torch.zeros_like(rows), [], 0
    for starts, lengths in _runs_by_chunk(grid, pattern, rows):
        total += int(lengths.sum())
        check_kept_blocks(total)
        counts.index_add_(0, starts // (grid.side + 1), lengths)
        indices.append(expand_runs(starts % (grid.side + 1), lengths).int())
    queries = grid.tokens - grid.first_query
    return BlockLayout(offsets(counts), torch.cat(indices), queries, grid.block, kv_tokens=grid.tokens)


_cached_layout = functools.lru_cache(maxsize=16)(build_layout)


def _runs_by_chunk(grid: BlockGrid, pattern: RadialPattern, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    shifts, widths = _bands(grid, pattern)
    runs_per_row = (grid.block // grid.frame + 2) * (len(shifts) + 3)
    for chunk in rows.split(max(1, _RUNS_PER_CHUNK // runs_per_row)):
        yield _kept_runs(grid, pattern, chunk, shifts, widths)


def _bands(grid: BlockGrid, pattern: RadialPattern) -> tuple[Tensor, Tensor]:
    """The signed, non-zero frame distances that survive thinning, and the band's half-width at each."""
    shifts, widths = [], []
    for bits in range(1, (grid.frames - 1).bit_length() + 1):
        base = 2.0 ** (grid.frame.bit_length() - bits)
        step = max(1, int(pattern.thinning_width / base))
        if bits == 1:
            width = int(grid.frame * pattern.neighbour_window)
        else:  # the published masks round to float32 here
            exact = min(max(base * pattern.decay_factor, grid.block), grid.frame)
            width = int(torch.tensor(exact, dtype=torch.float32, device="cpu"))
        for distance in range(ceil_div(2 ** (bits - 1), step) * step, min(2**bits, grid.frames), step):
            shifts += [-distance, distance]
            widths += [width, width]
    table = torch.tensor([shifts, widths], dtype=torch.int32, device="cpu")
    return table[0], table[1]


def _kept_runs(
    grid: BlockGrid, pattern: RadialPattern, rows: Tensor, shifts: Tensor, widths: Tensor
) -> tuple[Tensor, Tensor]:
    """The disjoint runs that block `rows` keep: starts, as `row * (side + 1) + column`, and lengths."""
    block, (video_start, video_end) = grid.block, grid.video_blocks
    is_text = (rows < grid.video_rows[0]) | (rows >= grid.video_rows[1])
    row, frame, a, b = _pieces(grid, rows[~is_text])
    origin = grid.video_start + frame * grid.frame

    # Each entry is (row, first column, end column); the parts broadcast.
    runs: list[tuple[Tensor, Tensor | int, Tensor | int]] = [
        (rows[is_text], 0, grid.side),
        (rows, 0, video_start),
        (rows, video_end, grid.side),
        (row, origin // block, (origin + grid.frame - 1) // block + 1),
    ]
    if pattern.sink:
        runs.append((rows, grid.video_start // block, ceil_div(grid.video_start + grid.frame, block)))
    key_frame = frame[:, None] + shifts
    piece, band = ((key_frame >= 0) & (key_frame < grid.frames)).nonzero(as_tuple=True)
    key_origin = origin[piece] + shifts[band] * grid.frame
    runs.append((row[piece], *_band_run(grid, key_origin, key_origin + a[piece], key_origin + b[piece], widths[band])))

    starts = torch.cat([r * (grid.side + 1) + first for r, first, _ in runs])
    ends = torch.cat([r * (grid.side + 1) + end for r, _, end in runs])
    return _union(starts, ends)


def _pieces(grid: BlockGrid, rows: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Cut block rows at frame borders: each piece's block row, frame, and positions [a, b) in that frame."""
    start = rows * grid.block + grid.first_query - grid.video_start
    end = (start + grid.block).clamp(max=grid.frames * grid.frame)
    counts = (end - 1) // grid.frame - start // grid.frame + 1
    frame = expand_runs(start // grid.frame, counts)
    row, start, end = (column.repeat_interleave(counts) for column in (rows, start, end))
    a, b = (start - frame * grid.frame).clamp(min=0), (end - frame * grid.frame).clamp(max=grid.frame)
    return row, frame.int(), a.int(), b.int()


def _band_run(grid: BlockGrid, origin: Tensor, a: Tensor, b: Tensor, width: Tensor) -> tuple[Tensor, Tensor]:
    """The block columns that queries keep in the key frame at token `origin`, where their own positions are [a, b)."""
    block, heavy_count = grid.block, grid.block // 3 + 1
    frame_end = origin + grid.frame
    used_start, used_end = torch.maximum(a - width, origin), torch.minimum(b + width, frame_end)
    reach = width - heavy_count + 1
    heavy_start, heavy_end = torch.maximum(a - reach, origin), torch.minimum(b + reach, frame_end)

    def loses_vote(column: Tensor) -> Tensor:
        left, right = column * block, (column + 1) * block
        used = torch.minimum(right, used_end) - torch.maximum(left, used_start)
        heavy = torch.minimum(right, heavy_end) - torch.maximum(left, heavy_start)
        return (5 * heavy <= 3 * used).int()

    first, last = heavy_start // block, (heavy_end - 1) // block
    own_first, own_last = a // block, (b - 1) // block
    votes = (b - a >= heavy_count) & (reach > 0)  # otherwise no heavy column lies outside [a, b)
    first = torch.where(votes, torch.minimum(first + loses_vote(first), own_first), own_first)
    last = torch.where(votes, torch.maximum(last - loses_vote(last), own_last), own_last)
    return first, last + 1


def _union(starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Merge the intervals [start, end) into disjoint ones, as starts and lengths."""
    starts, order = starts.sort()
    reached = ends[order].cummax(0).values
    gap = starts[1:] > reached[:-1]
    merged_starts = torch.cat([starts[:1], starts[1:][gap]])
    return merged_starts, torch.cat([reached[:-1][gap], reached[-1:]]) - merged_starts
