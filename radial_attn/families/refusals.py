"""The transformers of diffusers that sparse attention cannot serve, each with its reason. docs/models.md lists them."""

from collections.abc import Mapping
from types import MappingProxyType

_OWN_MASK = "which sparse attention cannot apply"
_NOT_SQUARE = "and sparse attention takes only calls whose queries and keys are the same tokens"
_PICTURES = "it edits pictures, and the frames of its latents are separate ones and not a video"

REFUSALS: Mapping[str, str] = MappingProxyType(
    {
        "AnyFlowFARTransformer3DModel": f"it runs FlexAttention under a causal mask of its own, {_OWN_MASK}",
        "Cosmos3OmniTransformer": f"its video attends to the text and the video in one call, {_NOT_SQUARE}",
        "JoyImageEditPlusTransformer3DModel": _PICTURES,
        "JoyImageEditTransformer3DModel": _PICTURES,
        "Kandinsky6SRTransformer3DModel": "it runs NABLA on FlexAttention, a sparse attention of its own",
        "LatteTransformer3DModel": "it attends within one frame, or along time at one place, with little to skip",
        "SanaVideoTransformer3DModel": "its self-attention is linear, so there is nothing to gain",
        "SanaWMLTX2RefinerTransformer3DModel": f"it attends from one chunk to a cache of earlier ones, {_NOT_SQUARE}",
        "SanaWMTransformer3DModel": "most of its self-attention is linear, and the rest has no processor to patch",
        "TransformerTemporalModel": "it attends along time at one place, so there is little to skip",
        "WanAnimate2Transformer3DModel": f"it runs FlexAttention under a mask for its reference video, {_OWN_MASK}",
    }
)
