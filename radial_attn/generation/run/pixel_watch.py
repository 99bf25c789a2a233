"""`PixelWatch`: what one pixel attends to exactly under adaptive attention, over the steps after the warm-up."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from radial_attn.backends import choose_backend
from radial_attn.backends.machine import working_on
from radial_attn.errors import InputError
from radial_attn.generation.request.job import Job
from radial_attn.generation.request.sizes import token_of
from radial_attn.grid import TokenGrid
from radial_attn.masks.adaptive.arrangement import problem_of
from radial_attn.masks.adaptive.attention import arrangements
from radial_attn.masks.adaptive.mask import AdaptiveMask, AdaptiveSelector
from radial_attn.masks.adaptive.rule import AdaptiveRule
from radial_attn.masks.base import Attended, AttentionCall, Mask, MaskSettings, Selector


class PixelWatch(Mask):
    """It stands in for the adaptive mask, and arranges each call a second time to see the blocks."""

    takes, supports = AdaptiveMask.takes, AdaptiveMask.supports

    def __init__(self, pixel: tuple[int, int, int], job: Job, processes: int) -> None:
        """`pixel` is its x, y and frame."""
        settings, given = job.settings, job.arguments
        if settings.pattern != "adaptive":
            raise InputError("--query draws the blocks of adaptive attention; for a fixed mask, use mask --query")
        if settings.compile or processes > 1:
            raise InputError("--query watches uncompiled calls in one process; leave out --compile and torchrun")
        if "height" not in given:
            raise InputError("this pipeline chooses the video's size itself, so --query has no pixel; leave it out")
        frames = given.get("num_frames") or len(job.media["video"])
        preset = replace(job.checkpoint.preset, height=given["height"], width=given["width"], frames=frames)
        token_of(pixel, preset, preset.grid())  # refuses a pixel outside the video
        self.pixel, self.preset, self.settings = pixel, preset, settings
        self.watched: _Watcher | None = None

    def prepare(self, grid: TokenGrid, settings: MaskSettings) -> Selector:
        selector = AdaptiveMask().prepare(grid, settings)
        if (settings.tolerance, settings.density) != (self.settings.tolerance, self.settings.density):  # the warm-up
            return selector
        frame, row, column = token_of(self.pixel, self.preset, grid)
        token = frame * grid.tokens_per_frame + row * (self.preset.width // self.preset.size_step) + column
        self.watched = self.watched or _Watcher(selector.rule, grid, grid.video_start + token)
        return self.watched

    def draw(self, frames: np.ndarray, path: Path) -> bool:
        """Write the picture over the video's `frames`, unless no call ran sparse."""
        from radial_attn.plotting import figures

        if (watched := self.watched) is None or not watched.heads:
            return False
        grid, (x, y, own) = watched.grid, self.pixel
        shares = (watched.times_exact[grid.video_start : grid.video_end] / watched.heads).cpu().numpy()
        shares = shares.reshape(grid.frames, -1, self.preset.width // self.preset.size_step)
        latent = {frame: token_of((x, y, frame), self.preset, grid)[0] for frame in (*range(len(frames)), own)}
        shown = {**{index: frame for frame, index in latent.items()}, latent[own]: own}
        rule = watched.rule
        aim = f"density {rule.density:g}" if rule.tolerance is None else f"tolerance {rule.tolerance:g}"
        title = f"What the pixel at x,y,frame = {x},{y},{own} attended to exactly, at {aim}"
        panels = {frame: shares[index] for index, frame in shown.items()}
        figures.save_picture(figures.draw_over_frames(frames, panels, self.pixel, title), path)
        return True


class _Watcher(AdaptiveSelector):
    def __init__(self, rule: AdaptiveRule, grid: TokenGrid, token: int) -> None:
        super().__init__(rule, grid)
        self.grid, self.token = grid, token
        self.times_exact, self.heads = torch.zeros(grid.tokens), 0  # summed over layers, steps and batch items

    def attend(self, call: AttentionCall) -> Attended:
        with working_on(call.q.device):
            for exact in self._exact_keys(call):
                self.times_exact, self.heads = self.times_exact.to(exact.device) + exact.sum(0), self.heads + len(exact)
        return super().attend(call)

    def _exact_keys(self, call: AttentionCall) -> Iterator[Tensor]:
        """Boolean `[heads, keys]`, for a few of the call's heads at a time."""
        q, k = call.q, call.k
        if self.rule.is_dense(q.shape[1], k.shape[1]):
            yield q.new_ones((len(q) * q.shape[2], k.shape[1]), dtype=torch.bool)
            return
        backend = choose_backend(call.backend, problem_of(q))
        for part in arrangements(q, k, call.v, call.kv_lengths, self.rule, call.scale, backend):
            yield part.exact_keys(self.token)
