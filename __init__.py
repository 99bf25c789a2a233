"""ComfyUI loads this file when the repository lies in its `custom_nodes` folder. It is no part of the package.

The package is loaded from beside it, so nothing is installed, and nothing is added to `sys.path`.
"""

import sys
from importlib import import_module, util
from pathlib import Path

_SOURCE = Path(__file__).parent / "radial_attn" / "__init__.py"

# Python, too, loads this file if it runs beside a clone named radial_attn. The package then takes its place.
if "radial_attn" not in sys.modules or __name__ == "radial_attn":
    _spec = util.spec_from_file_location("radial_attn", _SOURCE)
    sys.modules["radial_attn"] = util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["radial_attn"])
elif not _SOURCE.samefile(_other := sys.modules["radial_attn"].__file__ or sys.modules["radial_attn"].__path__[0]):
    raise ImportError(f"another custom node has loaded a package named radial_attn from {_other}; remove one of them")

_nodes = import_module("radial_attn.adapters.comfyui")
NODE_CLASS_MAPPINGS = _nodes.NODE_CLASS_MAPPINGS
NODE_DISPLAY_NAME_MAPPINGS = _nodes.NODE_DISPLAY_NAME_MAPPINGS
WEB_DIRECTORY = "radial_attn/adapters/comfyui/web"
