"""The built-in model families and presets. Each module in this folder declares its own in a tuple, `FAMILIES`."""

from collections.abc import Mapping
from types import MappingProxyType

from radial_attn.discovery import declared
from radial_attn.errors import InputError
from radial_attn.families.family import Benchmark, Family, Loading, Shard, Training
from radial_attn.families.preset import CAUTIOUS, Preset
from radial_attn.families.refusals import REFUSALS

__all__ = ["CAUTIOUS", "FAMILIES", "PRESETS", "Benchmark", "Family", "Loading", "Preset", "Shard", "Training"]

# By the name of the transformer's class.
FAMILIES: Mapping[str, Family] = MappingProxyType(
    {family.transformer_class: family for group in declared(__name__, "FAMILIES") for family in group}
)
PRESETS: Mapping[str, Preset] = MappingProxyType(
    {preset.name: preset for family in FAMILIES.values() for preset in family.presets}
)


def named_preset(name: str) -> Preset:
    if not isinstance(name, str) or name not in PRESETS:
        raise InputError(f"unknown preset {name!r}; choose from {', '.join(PRESETS)}")
    return PRESETS[name]


def built_in_family(transformer: object) -> Family | None:
    """The family of a transformer's class or of a base class, or None. It raises for a class in `REFUSALS`."""
    for name in (base.__name__ for base in type(transformer).__mro__):
        if name in FAMILIES:
            return FAMILIES[name]
        if name in REFUSALS:
            raise InputError(f"{name} is not a supported model: {REFUSALS[name]}; run it without radial_attn")
    return None


def family_of(transformer: object) -> Family:
    if (family := built_in_family(transformer)) is None:
        raise InputError(unsupported(type(transformer).__name__))
    return family


def unsupported(name: str) -> str:
    return f"{name} is not a supported model; the supported transformers are {', '.join(FAMILIES)}"
