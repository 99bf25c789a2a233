"""Choosing the files of a checkpoint's component that will be loaded, and downloading only those."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch

from radial_attn.errors import InputError
from radial_attn.generation.loading.checkpoint import Checkpoint
from radial_attn.generation.loading.hub import HubPath
from radial_attn.io.files import read_json

_VARIANTS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
_WEIGHTS = re.compile(r"[^.]+(?:\.(?P<variant>bf16|fp16|fp32))?(?:-\d+-of-\d+)?\.(?P<format>safetensors|bin)")
_INDEX = re.compile(r"[^.]+(?:\.(\w+))?\.(?P<format>safetensors|bin)\.index(?:\.(\w+))?\.json")
_SMALL_FILES = (".json", ".txt", ".model", ".jinja")
_STEMS = ("model.", "model-", "diffusion_pytorch_model.", "diffusion_pytorch_model-")  # the libraries read no others


def fetch_component(checkpoint: Checkpoint, name: str, dtype: torch.dtype) -> str | None:
    """Make sure that a component is in `checkpoint.folder`, and return the `variant` of its weights to load.

    The variant for `dtype` is preferred, then the default weights, then any other. Files on disk beat a download.
    """
    on_disk, on_hub = _on_disk(checkpoint, name), []
    if hub := HubPath.parse(checkpoint.source):
        hub = replace(hub, revision=checkpoint.folder.name)  # a snapshot's folder is named after its commit
        try:
            listed = [file for file in hub.list_files(f"the {name}") if file.startswith(f"{name}/")]
            on_hub = _own(checkpoint, name, (file.removeprefix(f"{name}/") for file in listed))
        except InputError:
            if not set(on_disk) - {"config.json"}:  # otherwise, work offline with what is on disk
                raise
    wanted = _VARIANTS[dtype], None
    choices = (
        variant
        for files, variants in ((on_disk, wanted), (on_hub, wanted), (on_disk + on_hub, _VARIANTS.values()))
        for variant in variants
        if _weights(files, variant)
    )
    variant = next(choices, None)
    if hub and on_hub:

        def download(files: Iterable[str]) -> None:
            paths = (f"{name}/{file}" for file in files)
            hub.download_all((path for path in paths if not (checkpoint.folder / path).exists()), f"the {name}")

        download(file for file in on_hub if file.endswith(_SMALL_FILES))  # the shard index is among these
        download(_named_by_index(checkpoint, name, on_hub, variant))
    return variant


def safetensors_of(checkpoint: Checkpoint, name: str, variant: str | None) -> list[Path]:
    """The safetensors files that the component's library would read, once they have been fetched."""
    files = [file for file in _on_disk(checkpoint, name) if file.startswith(_STEMS)]
    named = sorted(_named_by_index(checkpoint, name, files, variant))
    return [checkpoint.folder / name / file for file in named if file.endswith(".safetensors")]


def _on_disk(checkpoint: Checkpoint, name: str) -> list[str]:
    return _own(checkpoint, name, (path.name for path in (checkpoint.folder / name).glob("*")))


def _own(checkpoint: Checkpoint, name: str, files: Iterable[str]) -> list[str]:
    """Drop the `diffusion_*` files in a transformers model's folder, which are a second copy of its weights."""
    return [file for file in files if checkpoint.index[name][0] != "transformers" or not file.startswith("diffusion_")]


def _weights(files: list[str], variant: str | None) -> list[str]:
    """The files of one variant, in the safetensors format if it is there."""
    found = [match for file in files if (match := _WEIGHTS.fullmatch(file)) and match["variant"] == variant]
    return [match[0] for match in found if match["format"] == "safetensors"] or [match[0] for match in found]


def _named_by_index(checkpoint: Checkpoint, name: str, files: list[str], variant: str | None) -> Iterable[str]:
    """The shards that the index lists. Mochi's text encoder has 9.5 GB of other shards, which are never read."""
    weights = _weights(files, variant)
    for index in filter(None, map(_INDEX.fullmatch, files)):
        if (index[1] or index[3]) == variant and weights and weights[0].endswith(index["format"]):
            return set(read_json(checkpoint.folder / name / index[0])["weight_map"].values())
    return weights
