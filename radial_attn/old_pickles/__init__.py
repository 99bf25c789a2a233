"""Loading pickles from earlier releases, which name classes and functions by modules that no longer exist.

Importing `radial_attn` imports this module, so it must not import torch.
"""

import pkgutil
import sys
from functools import partial
from types import ModuleType
from typing import Any

_ADAPTER, _VERSION_1 = "adapters.diffusers", "old_pickles.version1"
_DISCARDED = f"{_VERSION_1}:Discarded"
_GRIDS = ("_patches", "_patches_then_text", "_hunyuan15_grid", "_cogvideox_grid", "_ltx_grid")

# For each old module, the present `module:attribute` of each name in it. All paths are relative to `radial_attn`.
MOVED = {
    # From commit f7a5772, which wrote version 1.
    "mask": {"RadialPattern": "masks.radial.rule:RadialPattern"},
    "ladder": {"Ladder": _DISCARDED},
    "adapters.calibration": {"Calibration": "masks.radial.calibration:Calibration"},
    "adapters.checkpointing": {"RouteKeeper": f"{_ADAPTER}.gradient_checkpointing:RouteKeeper"},
    "adapters.families": dict.fromkeys(_GRIDS, f"{_VERSION_1}:built_in_grid"),
    "adapters.family": {"Family": "families:Family", "TokenGrid": "grid:TokenGrid"},
    "adapters.meter": {"Meter": _DISCARDED, "_Heads": _DISCARDED},
    "adapters.patch": {"Patch": f"{_VERSION_1}:Patch1", "_Site": _DISCARDED, "_Forward": _DISCARDED},
    "adapters.plan": {"Plan": _DISCARDED},
    "adapters.processor": {"_blank": f"{_ADAPTER}.processor:_blank"},
    "adapters.progress": {"Watcher": f"{_ADAPTER}.progress:ProgressWatcher"},
    "adapters.recall_map": {"RecallMap": "runtime:RecallMap"},
    "adapters.report": {"Report": "runtime:Report"},
    "adapters.route": {"Layer": f"{_ADAPTER}.redirect:Layer", "Route": _DISCARDED, "Probe": _DISCARDED},
    "adapters.run": {"Run": f"{_VERSION_1}:Run1"},
    "adapters.settings": {"Settings": "runtime:Settings"},
    "adapters.sharding": {
        "Sharding": f"{_ADAPTER}.sharding:Sharding",
        "_Cutter": f"{_ADAPTER}.sharding:_ShardHook",
        "_Cut": "families:Shard",
    },
    # From commit d786f8c, which wrote version 2.
    "generation.stopwatch": {"Seconds": "generation.run.stopwatch:Seconds"},
    "masks.calibration": {"Calibration": "masks.radial.calibration:Calibration"},
    "masks.radial_rule": {"RadialPattern": "masks.radial.rule:RadialPattern"},
    "runtime.layer_errors": {"LayerErrors": "runtime:LayerErrors"},
    "runtime.recall_map": {"RecallMap": "runtime:RecallMap"},
}


def register_modules() -> None:
    """Put a stand-in for each old module into `sys.modules`, where pickle looks for it."""
    for old in MOVED:
        module = sys.modules[f"radial_attn.{old}"] = ModuleType(f"radial_attn.{old}")
        vars(module)["__getattr__"] = partial(_find, old)


def _find(old: str, name: str) -> Any:
    if name not in MOVED[old]:
        raise AttributeError(f"module 'radial_attn.{old}' has no attribute {name!r}")
    return pkgutil.resolve_name(f"radial_attn.{MOVED[old][name]}")
