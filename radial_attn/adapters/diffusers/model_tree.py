"""Finding a pipeline's transformers, and modules within them. A pipeline may have two, and either may be absent."""

from typing import Any

from torch import nn

EXPERTS = ("transformer", "transformer_2")  # Wan 2.2's high-noise and low-noise experts
_COMPONENTS = (*EXPERTS, "transformer_ref")  # MiniMax-H3 uses `transformer_ref` for reference-conditioned runs


def layer_prefix(expert: str) -> str:
    """The prefix of an expert's layer names in reports and calibration files."""
    return "" if expert == EXPERTS[0] else f"{expert}."


def expert_of_layer(name: str) -> str:
    return next((other for other in _COMPONENTS[1:] if name.startswith(layer_prefix(other))), EXPERTS[0])


def experts_of(target: Any) -> dict[str, Any]:
    """A pipeline's current transformers, by component name. A bare transformer counts as the first expert."""
    if isinstance(target, nn.Module):
        return {EXPERTS[0]: uncompiled(target)}
    found: dict[str, Any] = {}
    for name in _COMPONENTS:
        if isinstance(model := uncompiled(getattr(target, name, None)), nn.Module) and model not in found.values():
            found[name] = model
    return found


def transformers_of(target: Any) -> list[Any]:
    return list(experts_of(target).values())


def find_modules(root: nn.Module, path: str) -> list[nn.Module]:
    """The modules at a dotted path, in which `*` stands for every child."""
    found = [root]
    for part in filter(None, path.split(".")):
        found = [
            child for module in found for name, child in uncompiled(module).named_children() if part in ("*", name)
        ]
    return [uncompiled(module) for module in found]


def uncompiled(module: Any) -> Any:
    """The module inside what `torch.compile` returned, or the module itself."""
    return getattr(module, "_orig_mod", module)
