"""The scale of each of a LoRA's layers: alpha over rank, from wherever its trainer put alpha."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from radial_attn.generation.loading.weights.weight import FileFault
from radial_attn.io.files import read_json

CONFIG_FILES = ("adapter_config.json", "lora_config.json", "config_lora.json")  # PEFT's, the method's, Kandinsky's
_EMBEDDED_CONFIGS = ("lora_adapter_metadata", "lora_config")  # diffusers', and finetrainers'
_ALPHAS = ("lora_alpha", "alpha", "network_alpha")
_BARE_ENTRY = re.compile(rf"(\w+\.)?({'|'.join(_ALPHAS)}|use_rslora)")
_MOCHI_LAYERS = {"qkv_proj_lora_alpha": "qkv_[xy]", "out_proj_lora_alpha": "proj_[xy]"}
_STARTS_THAT_CHANGE_THE_MODEL = ("pissa", "olora", "corda", "loftq")


def read_config(path: Path, metadata: Mapping[str, str], alphas: list[bool]) -> tuple[dict[str, Any], Path | None]:
    """The LoRA's config in PEFT's terms, and the file beside it if it comes from one.

    Args:
        path: The LoRA's file.
        metadata: Its safetensors metadata. musubi's `ss_network_alpha` is ignored, because its converter folds alpha
            into the weights and leaves that entry behind.
        alphas: For each of its low-rank layers, whether it has an alpha of its own.
    """
    if embedded := next((metadata[key] for key in _EMBEDDED_CONFIGS if key in metadata), None):
        return json.loads(embedded), None
    if "lora_alpha" in metadata.get("kwargs", ""):  # Mochi's trainer
        given = json.loads(metadata["kwargs"])
        return {"alpha_pattern": {layers: given[key] for key, layers in _MOCHI_LAYERS.items() if key in given}}, None
    # As in diffusers, a bare alpha counts only where no layer has its own, since a converter may have left it behind.
    if not any(alphas) and (bare := list(filter(_BARE_ENTRY.fullmatch, metadata))):
        return {key: metadata[key].lower() == "true" if "rslora" in key else metadata[key] for key in bare}, None
    beside = config_beside(path)
    if beside is None or "radial_attn" in metadata or all(alphas):
        return {}, None
    config = read_json(beside)
    return config.get("lora_params", config), beside


def config_beside(path: Path) -> Path | None:
    return next((file for name in CONFIG_FILES if (file := path.with_name(name)).is_file()), None)


def configured_scale(config: Mapping[str, Any], component: str, layer: str, rank: int) -> float:
    """A config may have entries for each component, such as `transformer.r` and `text_encoder.r`."""
    own = {key.removeprefix(f"{component}."): value for key, value in config.items()}

    def setting(patterns: str, *names: str) -> Any:
        by_layer = (
            value for key, value in (own.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({key})", layer)
        )
        return next(by_layer, next((own[name] for name in names if name in own), rank))

    if (start := str(own.get("init_lora_weights")).lower()).startswith(_STARTS_THAT_CHANGE_THE_MODEL):
        raise FileFault(
            f"its config has init_lora_weights {start!r}, which also changes the model's own weights; "
            "convert it to a plain LoRA with PEFT"
        )
    if (stated := setting("rank_pattern", "r", "lora_rank", "rank")) != rank:
        raise ValueError(f"it states a rank of {stated}, and {layer} has {rank}")
    return float(setting("alpha_pattern", *_ALPHAS)) / (math.sqrt(rank) if own.get("use_rslora") else rank)
