"""`Workload`: the sizes that decide how long a transformer takes, and `Costs`: the times of its parts."""

from dataclasses import dataclass
from typing import Protocol

import torch

from radial_attn.adapters.diffusers.patch import Patch
from radial_attn.adapters.diffusers.pipeline_runtime import PipelineRuntime
from radial_attn.backends.base import Backend, Problem
from radial_attn.benchmark.denoising import random_transformer
from radial_attn.families import FAMILIES, Family, Preset
from radial_attn.grid import TokenGrid
from radial_attn.masks.base import Selector
from radial_attn.runtime.settings import Settings


@dataclass(frozen=True)
class Workload:
    """One forward of a preset's transformer. `depths` has each self-attention layer's place in its stack."""

    preset: Preset
    family: Family
    grid: TokenGrid
    depths: tuple[int, ...]
    heads: int
    head_dim: int

    @classmethod
    def of(cls, preset: Preset) -> "Workload":
        grid, family = preset.grid(), FAMILIES[preset.transformer_class]
        model = random_transformer(preset, torch.device("meta"), torch.bfloat16)
        patch = Patch(model, family, PipelineRuntime(preset.name, Settings()))
        return cls(preset, family, grid, tuple(site.depth for site in patch.sites), patch.heads, patch.head_dim)

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def is_padded(self) -> bool:
        """Whether stock attention gets a mask, which keeps torch off its fastest kernels."""
        return self.family.text_padding in ("masked", "squared")


class Costs(Protocol):
    """The seconds that the parts of one layer take."""

    device: torch.device
    dense_backend: str  # the attention backend of diffusers that stock runs
    source: str  # where the times come from, in words

    def backend(self, name: str) -> Backend:
        """The backend that this setting would take."""

    def has_int8(self, problem: Problem) -> bool:
        """Whether `int8` runs on the GPU."""

    def rest(self, compiled: bool, linears: str | None) -> float:
        """All of a block but its self-attention. `linears` is a format of `quantize_linears`."""

    def stock(self) -> float:
        """Self-attention without the patch."""

    def dense(self, backend: str) -> float:
        """Self-attention over every block, on one of our backends."""

    def sparse(self, settings: Settings, selector: Selector) -> float:
        """Self-attention over the blocks of a selector that was prepared with these settings.

        A tolerance runs at its ceiling.
        """
