"""The ComfyUI node. ComfyUI reads these two tables through the `__init__.py` at the repository's root."""

from radial_attn.adapters.comfyui.node import RadialAttention

NODE_CLASS_MAPPINGS = {"RadialAttention": RadialAttention}
NODE_DISPLAY_NAME_MAPPINGS = {"RadialAttention": "Radial Attention"}
