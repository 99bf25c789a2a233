"""Files that hold several components of a pipeline, as ComfyUI and Lightricks save them."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from radial_attn.generation.loading.weights.weight import FileFault

# The prefix of each component's tensor names. The first match wins.
_PREFIXES = {
    "transformer": r"(model\.)?diffusion_model\.|model\.model\.",
    "vae": r"vae\.|first_stage_model\.",
    "text_encoder_2": r"text_encoders\.(clip_l|byt5_small)\.",
    "text_encoder": r"text_encoders\.(\w+\.)?",
    "audio_vae": r"audio_vae\.",
    "vocoder": r"vocoder\.",
    "duration_head": r"duration_head\.",
}
_NOISE_LEVELS = "model_sampling."  # ComfyUI saves these with a model, and computes them anew when it loads one

# Lightricks' files embed a config. These entries change the output but no tensor's shape, so they are compared with
# the model's config. Each maps Lightricks' name to diffusers'.
_SETTINGS = {
    "transformer": {
        "num_attention_heads": "num_attention_heads",
        "norm_eps": "norm_eps",
        "rope_type": "rope_type",
        "positional_embedding_theta": "rope_theta",
        "timestep_scale_multiplier": "timestep_scale_multiplier",
        "av_ca_timestep_scale_multiplier": "cross_attn_timestep_scale_multiplier",
    },
    "vae": {"timestep_conditioning": "timestep_conditioning"},  # it tells LTX-Video 0.9 from later versions
}


@dataclass
class Selection:
    """Picks one component's tensors. `others` collects the components whose tensors it skipped."""

    component: str
    others: set[str] = field(default_factory=set)

    def __call__(self, name: str) -> str | None:
        for component, prefix in _PREFIXES.items():
            if found := re.match(prefix, name):
                if component == self.component:
                    return name[found.end() :]
                self.others.add(component)
                return None
        return None if name.startswith(_NOISE_LEVELS) else name


def check_settings(metadata: Mapping[str, str], component: str, config: Mapping[str, Any]) -> None:
    """Raise if the file's own config, for this component, differs from the model's."""
    stated: dict[str, Any] = {}
    with suppress(ValueError, TypeError, KeyError):  # other tools use the same entry for notes of their own
        stated |= json.loads(metadata["config"])[component]
    for theirs, ours in _SETTINGS[component].items():
        if theirs in stated and ours in config and stated[theirs] != config[ours]:
            raise FileFault(
                f"its metadata sets the {component}'s {theirs} to {stated[theirs]!r}, and this model has "
                f"{config[ours]!r}; give the --model that it was made from"
            )
