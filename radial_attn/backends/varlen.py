"""How the tiled backends run causal and packed calls.

The fully visible blocks of a long sequence run on the backend's main kernel. One launch of the varlen kernel then
merges all the remaining tiles into that result.
"""

import math
from dataclasses import replace

from torch import Tensor

from radial_attn.backends.base import Backend, Gradients, Outcome, VarlenPlan, no_keys_yet
from radial_attn.backends.machine import upload
from radial_attn.kernels.common.launch import Tiles, VarlenTiles
from radial_attn.layout.varlen import VarlenLayout, split_at_chunks

MAX_HEAD_DIM = 128  # of the backends' own kernels
MAX_PACKED_HEAD_DIM = 256


class TiledVarlenPlan(VarlenPlan):
    """Among several sequences, those with at least `long` queries get a launch of their own."""

    def __init__(
        self, backend: Backend[Tiles], layout: VarlenLayout, q: Tensor, v: Tensor, gradients: bool, long: int
    ) -> None:
        rest, wide = list(layout.layouts), max(q.shape[3], v.shape[3]) > MAX_HEAD_DIM
        self.backend, self.own = backend, []
        for number, queries, keys in () if wide or q.shape[3] != v.shape[3] else layout.sequences():
            if len(rest) == 1 or queries.stop - queries.start >= long:
                whole, rest[number] = split_at_chunks(layout.layout_of(number), layout.causal)
                backward = backend.plan_backward(whole, q, v, 1.0) if gradients else ()
                self.own.append((queries, keys, backend.plan(whole, q, v, 1.0), backward))
        side = math.gcd(32 if wide else 64, *(size for one in rest if one for size in (one.q_block, one.kv_block)))
        key_ends = upload(layout.key_ends().int(), q.device)
        self.by_query, self.by_key = (
            VarlenTiles.of([upload(array.int(), q.device) for array in rows], key_ends, side, layout.causal is not None)
            for rows in replace(layout, layouts=tuple(rest)).tiles(side)
        )

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensor]:
        from radial_attn.kernels.portable import varlen

        result = None
        for queries, keys, plan, _ in self.own:
            out, lse = self.backend.forward(plan, q[:, queries], k[:, keys], v[:, keys], kv_lengths, scale)
            assert lse is not None
            if out.shape == q.shape:
                result = out, lse
            else:
                result = result or no_keys_yet(q, v)
                result[0][:, queries], result[1][..., queries] = out, lse
        result = result or no_keys_yet(q, v)
        varlen.extend(q, k, v, self.by_query, kv_lengths, scale, *result)
        return result

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor | None, scale: float, outcome: Outcome
    ) -> Gradients:
        from radial_attn.kernels.portable import softmax_terms, varlen

        terms = softmax_terms.compute(*outcome, scale)
        totals = varlen.gradients(q, k, v, outcome.out_grad, terms, self.by_query, self.by_key, kv_lengths, scale)
        for queries, keys, _, plan in self.own:
            inputs = q[:, queries], k[:, keys], v[:, keys]
            shares = self.backend.backward(plan, *inputs, kv_lengths, scale, outcome.of_queries(queries))
            for total, tokens, share in zip(totals, (queries, keys, keys), shares, strict=True):
                total[:, tokens] += share
        return totals
