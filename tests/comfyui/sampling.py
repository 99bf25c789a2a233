"""A model that the node has patched, and the sizes that it is sampled at."""

from radial_attn.adapters.comfyui import NODE_CLASS_MAPPINGS

Node = NODE_CLASS_MAPPINGS["RadialAttention"]
SHAPE, FRAMES, FRAME = (1, 4, 8, 16, 32), 8, 128
VIDEO = FRAMES * FRAME
RADIAL = {"pattern": "hunyuan", "backend": "reference"}


def patched(model, quality="balanced", **settings):
    return Node().patch(model, quality, **settings)[0]
