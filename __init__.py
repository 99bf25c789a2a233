"""ComfyUI loads this file when the repository lies in its `custom_nodes` folder. It is not part of the package.

It loads the package from the folder next to it, so it needs no installation and does not change `sys.path`.
"""

import sys
from importlib import import_module, util
from pathlib import Path

_SOURCE = Path(__file__).parent / "radial_attn" / "__init__.py"

# `import radial_attn` also finds this file if the working directory holds a clone named radial_attn.
# The real package then replaces this module.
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
