"""`Sampler`: picks the few calls in which a method without a tolerance has its error measured."""

from collections import Counter

from radial_attn.grid import ceil_div

_FIRST_SAMPLES = 4  # so that a short run has an error too
# A sample's work grows with the tokens and a call's with their square, so a long video can afford more samples.
_TOKENS_BETWEEN, _MOST_CALLS_BETWEEN = 2**20, 32


class Sampler:
    """Each call earns a fraction of a sample. A whole one goes to the next layer among those with the fewest."""

    def __init__(self) -> None:
        self._earned = float(_FIRST_SAMPLES)
        self._samples: Counter[str] = Counter()
        self._passed: set[str] = set()  # the layers that have let the waiting sample go by

    def picks(self, layer: str, tokens: int) -> bool:
        """Whether to measure this call."""
        self._earned += 1 / min(_MOST_CALLS_BETWEEN, ceil_div(_TOKENS_BETWEEN, tokens))
        own = self._samples.setdefault(layer, 0)
        if self._earned < 1:
            return False
        # If a layer comes round again, those with fewer samples no longer run, as happens to a model's first expert.
        if own > min(self._samples.values()) and layer not in self._passed:
            self._passed.add(layer)
            return False
        self._samples[layer] += 1
        self._earned, self._passed = self._earned - 1, set()
        return True
