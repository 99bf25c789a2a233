"""`Fit`: the match between a file's tensors and a model's weights, and the error if they differ."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from radial_attn.adapters.diffusers.trained_layers import method_of
from radial_attn.generation.loading.weights.finder import WeightFinder, is_unused
from radial_attn.generation.loading.weights.head_by_head import restacked
from radial_attn.generation.loading.weights.weight import Weight

_TRAINED_SPARSE = (
    "it was trained with {}, which runs here only as a whole Wan transformer, and not as a LoRA, another family or a "
    "folder of .bin files; run it with {}"
)
_KNOWN_CAUSES = {
    r"\.int8_weight$": "it is quantised for TurboDiffusion's own kernels; give the file without -quant in its name",
    r"gate_compress": _TRAINED_SPARSE.format("VSA (video sparse attention)", "FastVideo"),
    r"proj_l(\.|$)": _TRAINED_SPARSE.format("SLA (sparse-linear attention)", "TurboDiffusion or LightX2V"),
    r"adaln_t_table": "it is a pruned MiniMax-H3, which diffusers cannot run; give a file that is not pruned",
}
_LORA = re.compile(r"[._]lora[._](A|B|down|up)\b|\.diff(_b)?$")


@dataclass
class Fit:
    """Where a file's tensors go.

    Attributes:
        finder: The model's `WeightFinder`.
        weights: The file's weights, keyed by the model's names.
        spare: The file's names for the tensors that the model has no place for.
        clashes: A message for each tensor that has the wrong shape or is a duplicate.
        is_translated: Whether a tensor needs renaming, reshaping or dequantising, or is one that diffusers would drop.
            `from_pretrained` then cannot load the file.
    """

    finder: WeightFinder
    weights: dict[str, Weight] = field(default_factory=dict)
    spare: list[str] = field(default_factory=list)
    clashes: list[str] = field(default_factory=list)
    is_translated: bool = False

    @classmethod
    def of(cls, stored: Mapping[str, Weight], finder: WeightFinder) -> "Fit":
        fit = cls(finder, is_translated=method_of(finder.model) is not None)
        for key, weight in restacked(stored, finder.model.config).items():
            fit._place(key, weight)
        return fit

    @property
    def missing(self) -> list[str]:
        tied = getattr(self.finder.model, "_tied_weights_keys", None) or ()
        absent = (name for name in self.finder.weights if name not in self.weights and name not in tied)
        return [name for name in absent if not is_unused(self.finder.model, name)]

    def fault(self, fix: str) -> str | None:
        """Why the file does not match the model, or None. `fix` is the advice if there is none more specific."""
        if cause := known_cause(self.spare):
            return cause
        if any(map(_LORA.search, self.spare)):
            return "it is a LoRA; give it as --lora"
        if self.spare and not self.weights and not self.clashes:
            kind = type(self.finder.model).__name__
            return f"it is no {kind}, or its names, such as {self.spare[0]}, are in an unknown layout; {fix}"
        return f"{self.clashes[0]}; {fix}" if self.clashes else misfit(self.missing, self.spare, fix)

    def _place(self, key: str, weight: Weight) -> None:
        if not (targets := self.finder.find(key)):
            self.spare += [] if is_unused(self.finder.model, key) else [key]
            return
        self.is_translated |= not (weight.is_plain and self.finder.is_own_name(key))
        first = self.finder.shapes[next(iter(targets))]
        shape = (sum(map(len, targets.values())), *first[1:])
        weight = weight.without_padding(shape)
        # TurboDiffusion keeps the convolution that embeds the patches as a linear layer.
        is_flat = key.endswith("patch_embedding.weight") and weight.shape == (shape[0], math.prod(shape[1:]))
        self.is_translated |= is_flat
        # GGUF may drop an axis of one, and a convolution of size one may stand for a linear layer.
        if not is_flat and [n for n in weight.shape if n != 1] != [n for n in shape if n != 1]:
            self.clashes.append(f"its {key} is {list(weight.shape)}, where the model's is {list(shape)}")
        elif twice := targets.keys() & self.weights.keys():
            self.clashes.append(f"it holds {min(twice)} twice, once as {key}")
        else:
            for name, rows in targets.items():
                is_whole = len(targets) == 1 and bool((rows.diff() == 1).all())
                self.weights[name] = weight if is_whole else weight.take(rows)


def known_cause(spare: Collection[str]) -> str | None:
    """The error for unexpected tensors that mark a known unsupported kind of model, or None."""
    for pattern, cause in _KNOWN_CAUSES.items():
        if names := [name for name in spare if re.search(pattern, name)]:
            return f"it holds {len(names)} tensors such as {min(names)}, so {cause}"
    return None


def misfit(missing: Collection[str], spare: Collection[str], fix: str) -> str | None:
    """The error for these missing and unexpected (`spare`) tensors, or None if there are none."""
    if cause := known_cause(spare):
        return cause
    faults = []
    if missing:
        faults.append(
            f"it lacks {len(missing)} of the model's weights, such as {min(missing)}, and would run with random weights"
        )
    if spare:
        faults.append(f"the model has no place for {len(spare)} of its tensors, such as {min(spare)}")
    return f"{'; '.join(faults)}; {fix}" if faults else None
