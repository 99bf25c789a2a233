"""A layer's costs on an H200, calculated from its FLOPs and the rates that were measured on one."""

from dataclasses import dataclass

import torch

from radial_attn.adapters.linears.fusing import FUSED_FAMILIES
from radial_attn.backends import BACKENDS
from radial_attn.backends.base import Backend, Problem
from radial_attn.benchmark.estimate.workload import Workload
from radial_attn.errors import InputError
from radial_attn.masks.base import Selector
from radial_attn.runtime.settings import Settings

_TERA = 1e12
# TFLOP/s. Those of the backends are on the kept blocks.
_ATTENTION = {"hopper": 680, "int8": 890, "triton": 520, "flashinfer": 500, "sage": 570}
_CHECKED_INT8 = 1e-9  # seconds for each token of each head, in which `int8` rounds K and V and makes its second pass
_STOCK, _STOCK_WITH_MASK = 570, 390
_LINEARS = {None: 685, "fp8": 1270, "int8": 1320}  # with the rounding of their inputs
# Seconds for each number of the hidden states, in the norms, the rotary embedding and the activations of a block.
_POINTWISE, _POINTWISE_COMPILED = 9e-11, 3e-11
_PROMPT_TOKENS = 512


@dataclass(frozen=True)
class CalculatedCosts:
    work: Workload
    device = torch.device("cuda")
    dense_backend = "native"
    source = "calculated for an H200"

    def backend(self, name: str) -> Backend:
        if name != "auto" and name not in _ATTENTION:
            raise InputError(f"there is no measured rate for {name}; choose from auto, {', '.join(_ATTENTION)}")
        return BACKENDS["hopper" if name == "auto" else name]

    def has_int8(self, problem: Problem) -> bool:
        return True

    def rest(self, compiled: bool, linears: str | None) -> float:
        work, config = self.work, self.work.preset.config
        hidden = config.get("ffn_dim") or config.get("ff_dim") or 4 * work.width
        has_cross_attention = not work.grid.text_tokens
        columns = 4 * work.width + 2 * hidden + has_cross_attention * 2 * (work.width + _PROMPT_TOKENS)
        each = 2 * columns / (_LINEARS[linears] * _TERA)
        is_fused = compiled or (linears is not None and work.family.name in FUSED_FAMILIES)
        return work.grid.tokens * work.width * (each + (_POINTWISE_COMPILED if is_fused else _POINTWISE))

    def stock(self) -> float:
        return self._attention(_STOCK_WITH_MASK if self.work.is_padded else _STOCK)

    def dense(self, backend: str) -> float:
        return self._attention(_ATTENTION[backend])

    def sparse(self, settings: Settings, selector: Selector) -> float:
        name, head_tokens = self.backend(settings.backend).name, self.work.grid.tokens * self.work.heads
        rounding = _CHECKED_INT8 * head_tokens if name == "int8" and settings.tolerance else 0
        return selector.estimated_seconds(self._attention(_ATTENTION[name]), head_tokens) + rounding

    def _attention(self, rate: float) -> float:
        return 4 * self.work.width * self.work.grid.tokens**2 / (rate * _TERA)
