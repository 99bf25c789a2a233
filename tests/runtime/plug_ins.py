"""A method and a backend of the tests' own."""

import torch

from radial_attn import DeviceLayout
from radial_attn.backends.reference import Reference
from radial_attn.masks import Mask, Selection, Selector


class Quantizing(Reference):
    name, exact, runs_dense_steps = "quantizing", False, True


class BestBlocks(Mask, Selector):
    """Each block of queries keeps the four blocks whose first key suits its first query best."""

    def __init__(self):
        super().__init__(64, 0.25)

    def prepare(self, grid, settings):
        return self

    def select(self, call):
        scores = torch.einsum("bqhd,bkhd->bhqk", call.q[:, ::64], call.k[:, ::64]).float()
        kept = torch.zeros_like(scores, dtype=torch.bool).scatter(-1, scores.topk(4).indices, True)
        return Selection(DeviceLayout(kept, call.q.shape[1], 64))
