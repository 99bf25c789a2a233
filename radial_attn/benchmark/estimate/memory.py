"""The GPU memory that `generate` allocates at its peak, calculated with no weights and no GPU."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import nn

from radial_attn.adapters.diffusers.chunking import chunk_blocks
from radial_attn.adapters.diffusers.model_tree import find_modules
from radial_attn.benchmark.denoising import random_inputs, random_transformer
from radial_attn.benchmark.estimate.tracing import Activations, trace
from radial_attn.benchmark.estimate.workload import Workload
from radial_attn.runtime.settings import Settings

GIB = 2**30
_META = torch.device("meta")
# A call's extra memory as a share of Q, K and V: the highest that was measured on a GPU.
_UNDER_TOLERANCE, _ADAPTIVE, _EXACT, _BACKENDS = 0.92, 0.45, 0.007, {"int8": 0.34, "flashinfer": 0.37, "sage": 2.26}


class _Parts(NamedTuple):
    """What a published pipeline has beside its transformers.

    Attributes:
        text_encoders: Their parameters, and `vae` likewise.
        decoder: By the bytes of the VAE's dtype, its GiB at 720p in diffusers and in `generate`, if they are measured.
        timestep_by_token: Whether the pipeline gives each token a timestep.
    """

    text_encoders: float
    vae: float
    decoder: dict[int, tuple[float, float]] | None = None
    timestep_by_token: bool = False


_WAN_DECODER = {4: (21.0, 16.2), 2: (9.0, 8.1)}
_PARTS = {  # by the family and its VAE's spatial stride
    ("Wan", 8): _Parts(5.68e9, 0.127e9, _WAN_DECODER),
    ("Wan", 16): _Parts(5.68e9, 0.705e9, timestep_by_token=True),
    ("HunyuanVideo", 8): _Parts(7.63e9, 0.246e9),
}


@dataclass(frozen=True)
class Memory:
    """GiB on the GPU.

    Attributes:
        weights: Those that are there during denoising.
        activations: The most that a forward holds at once, apart from `attention`.
        attention: The extra memory of one call. A forward holds less than `activations` while that runs.
        denoising: The peak of those three together.
        decoding: The weights that are there then, and the decoder's tensors. None where those are not known.
        peak: The highest of the stages, text encoding included.
    """

    weights: float
    activations: float
    attention: float
    denoising: float
    decoding: float | None
    peak: float


class MemoryModel:
    """`offload` and `vae_dtype` are as in `generate`. `weight_bits` is the size of a block's linear weights."""

    def __init__(
        self,
        work: Workload,
        offload: str = "none",
        weight_bits: float | None = None,
        vae_dtype: torch.dtype | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        self.work, self.offload, self.dtype = work, offload, dtype
        self._parts = _PARTS[work.family.name, work.preset.vae_stride[1]]
        self.vae_dtype = vae_dtype or (torch.float32 if "vae" in work.family.loading.float32 else dtype)
        # Blocks of one kind have the same size and the same peak, so the model has one of each.
        config = work.preset.config
        self._counts = {name: config[name] for name in ("num_layers", "num_single_layers") if name in config}
        short = replace(work.preset, config={**config, **dict.fromkeys(self._counts, 1)})
        self._model = random_transformer(short, _META, dtype)
        self.transformer = self._resident_bytes(weight_bits or 8 * dtype.itemsize)
        self.activations = cache(self._trace)

    @staticmethod
    def covers(work: Workload) -> bool:
        return (work.family.name, work.preset.vae_stride[1]) in _PARTS

    def of(self, settings: Settings | None) -> Memory:
        """With these settings in `generate`, or with None in stock diffusers."""
        is_compiled = settings is not None and settings.compile
        traced = self.activations(settings is not None and not is_compiled and self.work.family.can_chunk)
        activations = traced.in_attention if is_compiled else traced.peak  # the compiler fuses what lies above that
        preset = self.work.preset
        attention = traced.qkv * (0 if settings is None else _extra_share(settings.filled_from(preset.settings)))
        for_encoding, for_denoising, for_decoding = self._weights()
        denoising = for_denoising + max(activations, traced.in_attention + attention)
        decoding = None
        if self._parts.decoder is not None:
            stock, ours = self._parts.decoder[self.vae_dtype.itemsize]
            at_720p = (stock if settings is None else ours) * GIB
            decoding = for_decoding + at_720p * preset.height * preset.width / (720 * 1280)
        return Memory(
            for_denoising / GIB,
            activations / GIB,
            attention / GIB,
            denoising / GIB,
            decoding and decoding / GIB,
            max(for_encoding, denoising, decoding or 0) / GIB,
        )

    def _weights(self) -> tuple[float, float, float]:
        """The bytes that are on the GPU during text encoding, denoising and decoding."""
        text, vae = self._parts.text_encoders * self.dtype.itemsize, self._parts.vae * self.vae_dtype.itemsize
        if self.offload == "none":
            everything = text + vae + self.transformer * (1 if self.work.preset.guidance_2 is None else 2)
            return everything, everything, everything
        if self.offload == "model":
            return text, self.transformer, vae
        kept = vae if self.offload == "group" else 0
        return kept, kept + self.transformer, kept

    def _resident_bytes(self, bits: float) -> float:
        """Those of one transformer's weights that are on the GPU while it runs."""
        blocks = [block for path in self.work.family.block_paths for block in find_modules(self._model, path)]
        sizes: dict[torch.Tensor, float] = {weight: weight.nbytes for weight in self._model.parameters()}
        for name, layer in (named for block in blocks for named in block.named_modules()):
            if isinstance(layer, nn.Linear) and "norm" not in name:  # modulation keeps its precision
                sizes[layer.weight] = layer.weight.numel() * bits / 8
        if self.offload == "sequential":
            return max(sizes.values())
        each = [sum(sizes[weight] for weight in block.parameters()) for block in blocks]
        outside = sum(sizes.values()) - sum(each)
        if self.offload == "group":
            return outside + 2 * max(each)  # the next block arrives while one runs
        return outside + sum(size * count for size, count in zip(each, self._counts.values(), strict=True))

    def _trace(self, is_chunked: bool) -> Activations:
        model = self._model
        inputs = random_inputs(self.work.preset, model.config, _META, self.dtype)
        if self._parts.timestep_by_token:
            inputs["timestep"] = inputs["timestep"].expand(1, self.work.grid.tokens)
        with chunk_blocks(model) if is_chunked else nullcontext():
            return trace(lambda: model(**inputs))


def _extra_share(settings: Settings) -> float:
    if settings.tolerance is not None:
        return _UNDER_TOLERANCE
    return _ADAPTIVE if settings.pattern == "adaptive" else _BACKENDS.get(settings.backend, _EXACT)
