"""A layer's costs on this machine, timed in a few gigabytes.

All of a block but its self-attention grows in step with the tokens, so it is timed on a short clip. Self-attention
grows in step with the heads, so it is timed at full length on as many as fit.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from radial_attn.adapters.diffusers.compiling import compile_block
from radial_attn.adapters.diffusers.model_tree import find_modules
from radial_attn.adapters.linears.api import quantize_linears
from radial_attn.backends import Problem, choose_backend
from radial_attn.backends.base import Backend
from radial_attn.benchmark.denoising import random_inputs, random_transformer
from radial_attn.benchmark.environment import describe_system
from radial_attn.benchmark.estimate.workload import Workload
from radial_attn.benchmark.timing import interleaved_medians
from radial_attn.errors import InputError, one_line
from radial_attn.masks import RADIAL
from radial_attn.masks.adaptive.precision import int8_works
from radial_attn.masks.base import Selector
from radial_attn.runtime import Runtime
from radial_attn.runtime.settings import Settings

_BLOCK_NUMBERS = 2**26  # in the hidden states of the short clip. An eager block holds about 70 bytes for each.
_ATTENTION_NUMBERS = 2**28  # in Q. A call holds about 12 bytes for each.


class MeasuredCosts:
    """`dense_backend` is one of diffusers' attention backends, and each part runs for about `seconds`."""

    def __init__(
        self, work: Workload, device: torch.device, dtype: torch.dtype, dense_backend: str, seconds: float
    ) -> None:
        self.work, self.device, self.dtype = work, device, dtype
        self.dense_backend, self.seconds = dense_backend, seconds
        self.source = f"timed on {describe_system(device)['device']}, against {dense_backend} attention"
        self._rest, self._stock, self._dense = cache(self._time_rest), cache(self._time_stock), cache(self._time_dense)

    def backend(self, name: str) -> Backend:
        return choose_backend(name, Problem(self.device, self.dtype, self.work.head_dim))

    def has_int8(self, problem: Problem) -> bool:
        return int8_works(replace(problem, dtype=self.dtype))

    def rest(self, compiled: bool, linears: str | None) -> float:
        return self._rest(compiled, linears)

    def stock(self) -> float:
        return self._stock(self.work.grid.tokens)

    def dense(self, backend: str) -> float:
        return self._dense(backend)

    def sparse(self, settings: Settings, selector: Selector) -> float:
        names = "pattern", "decay_factor", "density", "tolerance", "block_size"
        mask = {name: getattr(settings, name) for name in names}
        return self._time_runtime(**mask, backend=settings.backend, dense_steps=0, dense_layers=0)

    def _time_dense(self, backend: str) -> float:
        is_quantized = not self.backend(backend).exact
        return self._time_runtime(pattern=RADIAL, backend=backend, dense_steps=1.0, quantize_dense=is_quantized)

    def _time_runtime(self, **settings: Any) -> float:
        grid = self.work.grid
        lengths = torch.full((1,), grid.tokens, device=self.device) if self.work.is_padded else None
        attend = partial(Runtime(**settings).attention, layer=0, grid=grid, kv_lengths=lengths)
        return self._time_attention(attend, grid.tokens)

    def _time_stock(self, tokens: int) -> float:
        from diffusers.models.attention_dispatch import dispatch_attention_fn

        mask = torch.ones((1, 1, 1, tokens), dtype=torch.bool, device=self.device) if self.work.is_padded else None
        with self._chosen_backend():
            return self._time_attention(partial(dispatch_attention_fn, attn_mask=mask), tokens)

    def _time_attention(self, attend: Callable[..., Tensor], tokens: int) -> float:
        work = self.work
        heads = max(1, min(work.heads, _ATTENTION_NUMBERS // (tokens * work.head_dim)))
        q, k, v = torch.randn(3, 1, tokens, heads, work.head_dim, device=self.device, dtype=self.dtype)
        return self._time(partial(attend, q, k, v)) * work.heads / heads

    def _time_rest(self, compiled: bool, linears: str | None) -> float:
        """The mean over all the model's blocks, from one of each kind."""
        work, preset = self.work, self.work.preset
        frames = max(1, min(work.grid.frames, _BLOCK_NUMBERS // (work.width * work.grid.tokens_per_frame)))
        one_each = {name: 1 for name in ("num_layers", "num_single_layers") if name in preset.config}
        short = replace(preset, config={**preset.config, **one_each}, frames=(frames - 1) * preset.vae_stride[0] + 1)
        tokens, attention = short.grid().tokens, self._stock(short.grid().tokens)

        model = random_transformer(short, self.device, self.dtype)
        if linears:
            quantize_linears(model, linears)
        inputs, total = random_inputs(short, model.config, self.device, self.dtype), 0.0
        with self._chosen_backend():
            for path, count in zip(work.family.block_paths, one_each, strict=True):
                (block,) = find_modules(model, path)
                call = _call_of(block, partial(model, **inputs))
                if compiled:
                    compile_block(block)
                total += preset.config[count] * max(0, self._time(call) - attention)
        return total / len(work.depths) * work.grid.tokens / tokens

    def _time(self, call: Callable[[], object]) -> float:
        call()  # compiles and plans
        return interleaved_medians({"call": call}, self.device, self.seconds)["call"] / 1e3

    def _chosen_backend(self) -> ExitStack:
        from diffusers import attention_backend

        stack = ExitStack()
        try:
            stack.enter_context(attention_backend(self.dense_backend))
        except (ValueError, RuntimeError) as error:
            raise InputError(
                f"diffusers cannot run the attention backend {self.dense_backend!r} ({one_line(error)}); give "
                "--dense-backend the name that your script gives to set_attention_backend"
            ) from error
        return stack


def _call_of(block: nn.Module, forward: Callable[[], object]) -> Callable[[], object]:
    """The block, with the arguments that it gets in this forward of its model."""
    calls: list[Callable[[], object]] = []
    with block.register_forward_pre_hook(lambda _, a, k: calls.append(partial(block, *a, **k)), with_kwargs=True):
        forward()
    return calls[0]
