"""The torch operators, and the checked calls in front of them."""

import torch

# ComfyUI, and an install of the core alone, bring their own torch, which no installer has checked.
if torch.__version__ < "2.8.0.dev0":
    raise ImportError(f"radial_attn needs torch 2.8 or later, not {torch.__version__}; upgrade torch")
