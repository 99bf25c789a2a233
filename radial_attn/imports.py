"""What lets the package load lazily and still serve programs and pickles of earlier releases.

`radial-attn --help` must not wait for torch, so importing the package imports nothing heavy.
"""

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_ADAPTER, _DISCARDED = "adapters.diffusers", "adapters.diffusers.version1.Discarded"
_GRIDS = ("_patches", "_patches_then_text", "_hunyuan15_grid", "_cogvideox_grid", "_ltx_grid")

# The modules that version 1 pickles name, and where each of their symbols lies now.
_MOVED = {
    "mask": {"RadialPattern": "masks.radial.rule.RadialPattern"},
    "ladder": {"Ladder": _DISCARDED},
    "masks.radial_rule": {"RadialPattern": "masks.radial.rule.RadialPattern"},
    "masks.calibration": {"Calibration": "masks.radial.calibration.Calibration"},
    "runtime.recall_map": {"RecallMap": "runtime.RecallMap"},
    "runtime.layer_errors": {"LayerErrors": "runtime.LayerErrors"},
    "adapters.calibration": {"Calibration": "masks.radial.calibration.Calibration"},
    "adapters.checkpointing": {"RouteKeeper": f"{_ADAPTER}.gradient_checkpointing.RouteKeeper"},
    "adapters.families": dict.fromkeys(_GRIDS, f"{_ADAPTER}.version1.built_in_grid"),
    "adapters.family": {"Family": "families.Family", "TokenGrid": "grid.TokenGrid"},
    "adapters.meter": {"Meter": _DISCARDED, "_Heads": _DISCARDED},
    "adapters.patch": {"Patch": f"{_ADAPTER}.version1.Patch1", "_Site": _DISCARDED, "_Forward": _DISCARDED},
    "adapters.plan": {"Plan": _DISCARDED},
    "adapters.processor": {"_blank": f"{_ADAPTER}.processor._blank"},
    "adapters.progress": {"Watcher": f"{_ADAPTER}.progress.ProgressWatcher"},
    "adapters.recall_map": {"RecallMap": "runtime.RecallMap"},
    "adapters.report": {"Report": "runtime.Report"},
    "adapters.route": {"Layer": f"{_ADAPTER}.redirect.Layer", "Route": _DISCARDED, "Probe": _DISCARDED},
    "adapters.run": {"Run": f"{_ADAPTER}.version1.Run1"},
    "adapters.settings": {"Settings": "runtime.Settings"},
    "adapters.sharding": {
        "Sharding": f"{_ADAPTER}.sharding.Sharding",
        "_Cutter": f"{_ADAPTER}.sharding._ShardHook",
        "_Cut": "families.Shard",
    },
}


def lazy_names(module: str, places: Mapping[str, str]) -> Callable[[str], Any]:
    """A module's `__getattr__`, which imports each name on first use from its dotted place within the package."""

    def find(name: str) -> Any:
        if name not in places:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        home, _, attribute = f"radial_attn.{places[name]}".rpartition(".")
        found = getattr(import_module(home), attribute)
        if sys.modules.get("torch") is not None and not _is_loading():  # that import may have been torch's first
            _register_operators()
            setattr(sys.modules[module], name, found)  # later uses, such as one in each attention call, skip all this
        return found

    return find


class _Finder:
    """Serves the moved modules, and registers our operators as soon as torch is there."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.startswith("radial_attn.") and name.removeprefix("radial_attn.") in _MOVED:
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        if name == "torch" and not _is_loading() and (spec := PathFinder.find_spec(name)) and spec.loader:
            load = spec.loader.exec_module

            def load_then_register(module: ModuleType) -> None:
                load(module)
                _register_operators()

            vars(spec.loader)["exec_module"] = load_then_register
            return spec
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lazy_names(module.__name__, _MOVED[module.__name__.removeprefix("radial_attn.")])


def install() -> None:
    sys.meta_path.insert(0, _Finder())
    if sys.modules.get("torch") is not None:
        _register_operators()


def _register_operators() -> None:
    """A program that loads an exported graph needs `torch.ops.radial_attn`, and may use no name of ours."""
    import_module("radial_attn.ops.operators")
    import_module("radial_attn.ops.recall")


def _is_loading() -> bool:
    """Whether one of our own modules is importing torch, in which case the operators would meet it half made."""
    ours = (module for name, module in list(sys.modules.items()) if name.startswith("radial_attn."))
    return any(getattr(module.__spec__, "_initializing", False) for module in ours)
