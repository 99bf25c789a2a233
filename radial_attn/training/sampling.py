"""The random choices of training. Each depends only on the seed and an index, so no RNG state is saved."""

import hashlib
import math
from dataclasses import dataclass
from statistics import NormalDist

import torch


def seeded(*key: object) -> torch.Generator:
    return torch.Generator().manual_seed(int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8], "big"))


def example_for(seed: int, sample: int, examples: int) -> int:
    """The index of the example for a training sample. The examples are reshuffled in each epoch."""
    epoch, place = divmod(sample, examples)
    return int(torch.randperm(examples, generator=seeded("order", seed, epoch))[place])


@dataclass(frozen=True)
class NoiseLevels:
    """A logit-normal distribution of sigma, shifted as the sampler's is, and truncated to an expert's range."""

    shift: float
    low: float = 0.0
    high: float = 1.0

    def sigma(self, quantile: float) -> float:
        logits = NormalDist(math.log(self.shift))
        low, high = (
            logits.cdf(math.log(edge / (1 - edge))) if 0 < edge < 1 else edge for edge in (self.low, self.high)
        )
        share = min(max(low + quantile * (high - low), 1e-9), 1 - 1e-9)
        return 1 / (1 + math.exp(-logits.inv_cdf(share)))
