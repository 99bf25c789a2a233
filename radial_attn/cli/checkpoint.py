"""A saved pipeline's configuration files, which say what it is without loading any weights."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from radial_attn.adapters.families import FAMILIES
from radial_attn.adapters.presets import PRESETS, Preset, find_preset
from radial_attn.errors import InputError, one_line

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Checkpoint:
    """`source` is what `from_pretrained` takes; `index` and `scheduler` are the files of those names."""

    source: str
    index: dict[str, Any]
    scheduler: dict[str, Any]
    preset: Preset

    @property
    def pipeline_class(self) -> str:
        return str(self.index.get("_class_name"))

    @property
    def has_two_experts(self) -> bool:
        return _component_class(self.index, "transformer_2") is not None


def read_checkpoint(model: str) -> Checkpoint:
    """Read a folder, a Hugging Face id or a preset's name. Of a model on the Hub, only small files are fetched."""
    source = _source(model)
    index = _read_json(source, "model_index.json")
    transformer = _component_class(index, "transformer")
    if transformer is None or transformer not in FAMILIES:
        raise InputError(
            f"{model!r} is a {index.get('_class_name')} on {transformer or 'no transformer'}, which is not supported; "
            f"the supported transformers are {', '.join(FAMILIES)}"
        )
    preset = find_preset(transformer, _read_json(source, "transformer/config.json"), index)
    vae = _read_json(source, "vae/config.json")
    stride = (
        vae.get("scale_factor_temporal") or vae.get("temporal_compression_ratio") or preset.vae_stride[0],
        vae.get("scale_factor_spatial") or vae.get("spatial_compression_ratio") or preset.vae_stride[1],
    )
    scheduler = _read_json(source, "scheduler/scheduler_config.json")
    return Checkpoint(source, index, scheduler, replace(preset, vae_stride=stride))


def is_hub_id(name: str) -> bool:
    """Whether a name that is not on disk has the form of a repository id."""
    return bool(_HUB_ID.fullmatch(name)) and not name.endswith(".safetensors")


def _source(model: str) -> str:
    path = Path(model)
    try:
        if model and path.is_dir():
            return str(path.resolve())
        if path.is_file():
            raise InputError(f"the model {model!r} is a single file; give the folder that holds model_index.json")
    except OSError as error:
        raise InputError(f"cannot read the model {model!r}: {error.strerror}") from error
    if model in PRESETS:
        return PRESETS[model].checkpoint
    if not is_hub_id(model):
        raise InputError(
            f"there is no model {model!r}; give a folder, a Hugging Face id (owner/name) or one of {', '.join(PRESETS)}"
        )
    return model


def _read_json(source: str, name: str) -> dict[str, Any]:
    path = Path(source, name) if Path(source).is_absolute() else _download(source, name)
    try:
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it holds no JSON object")
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(
            f"cannot read {name} in {source!r} ({cause}); give a whole model in diffusers format"
        ) from error
    return content


def _download(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # the Hub's client and its HTTP library share no base class
        raise InputError(
            f"the model {repository!r} is not a folder, and its {name} could not be fetched from Hugging Face "
            f"({one_line(error)}); check the name, the connection and `hf auth login`; it must be in diffusers format"
        ) from error


def _component_class(index: dict[str, Any], name: str) -> str | None:
    entry = index.get(name)
    return entry[1] if isinstance(entry, list) and len(entry) == 2 else None
