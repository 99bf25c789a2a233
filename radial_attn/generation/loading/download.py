"""Fetching from the Hugging Face Hub: one named file, or only those files of a component that will be read."""

import glob
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import torch

from radial_attn.errors import InputError, one_line
from radial_attn.generation.loading.checkpoint import Checkpoint
from radial_attn.io.files import read_json

_VARIANTS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
_WEIGHTS = re.compile(r"[^.]+(?:\.(?P<variant>bf16|fp16|fp32))?(?:-\d+-of-\d+)?\.(?P<format>safetensors|bin)")
_INDEX = re.compile(r"[^.]+(?:\.(\w+))?\.(?P<format>safetensors|bin)\.index(?:\.(\w+))?\.json")
_SMALL_FILES = (".json", ".txt", ".model", ".jinja")
_STEMS = ("model.", "model-", "diffusion_pytorch_model.", "diffusion_pytorch_model-")  # the libraries read no others
_HUB_FILE = re.compile(r"hf://(?P<repository>[^/]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<name>.+)")
_HUB_PAGE = re.compile(r"https://huggingface\.co/([^/]+/[^/]+)/(?:blob|resolve)/([^?]+)(?:\?.*)?")


@dataclass(frozen=True)
class HubFile:
    repository: str
    revision: str | None
    name: str

    @classmethod
    def named(cls, source: str) -> "HubFile | None":
        """From `hf://OWNER/REPOSITORY/FILE`, or the address of the file's page. None for any other text."""
        if page := _HUB_PAGE.fullmatch(source):
            source = unquote(f"hf://{page[1]}@{page[2]}")
        return cls(**found.groupdict()) if (found := _HUB_FILE.fullmatch(source)) else None

    def download(self) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self.repository, self.name, revision=self.revision))
        except Exception as error:  # the Hub's client and its HTTP library share no base class
            raise InputError(
                f"{self.name} of {self.repository!r} could not be fetched from Hugging Face ({one_line(error)}); "
                "check the name, the connection and `hf auth login`"
            ) from error


def fetch_component(checkpoint: Checkpoint, name: str, dtype: torch.dtype) -> str | None:
    """Make sure that a component is in `checkpoint.folder`, and return the variant of its weights to load.

    That is the one stored in `dtype`, else the plain one, else any; what is on disk comes before a download.
    """
    on_disk = _on_disk(checkpoint, name)
    is_needed = not set(on_disk) - {"config.json"}
    on_hub = [] if checkpoint.is_local else _own(checkpoint, name, _listed(checkpoint, name, is_needed))
    wanted = _VARIANTS[dtype], None
    choices = (
        variant
        for files, variants in ((on_disk, wanted), (on_hub, wanted), (on_disk + on_hub, _VARIANTS.values()))
        for variant in variants
        if _weights(files, variant)
    )
    variant = next(choices, None)
    if on_hub:
        _download(checkpoint, name, [file for file in on_hub if file.endswith(_SMALL_FILES)])
        _download(checkpoint, name, _named_by_index(checkpoint, name, on_hub, variant))
    return variant


def safetensors_of(checkpoint: Checkpoint, name: str, variant: str | None) -> list[Path]:
    """The safetensors files that the component's library would read, once they have been fetched."""
    files = [file for file in _on_disk(checkpoint, name) if file.startswith(_STEMS)]
    named = sorted(_named_by_index(checkpoint, name, files, variant))
    return [checkpoint.folder / name / file for file in named if file.endswith(".safetensors")]


def _on_disk(checkpoint: Checkpoint, name: str) -> list[str]:
    return _own(checkpoint, name, (path.name for path in (checkpoint.folder / name).glob("*")))


def _own(checkpoint: Checkpoint, name: str, files: Iterable[str]) -> list[str]:
    """The folder of a transformers model may also hold a copy of it under diffusers' names."""
    return [file for file in files if checkpoint.index[name][0] != "transformers" or not file.startswith("diffusion_")]


def _weights(files: list[str], variant: str | None) -> list[str]:
    """The files of one variant, in the safetensors format if it is there."""
    found = [match for file in files if (match := _WEIGHTS.fullmatch(file)) and match["variant"] == variant]
    return [match[0] for match in found if match["format"] == "safetensors"] or [match[0] for match in found]


def _named_by_index(checkpoint: Checkpoint, name: str, files: list[str], variant: str | None) -> Iterable[str]:
    """Mochi's text encoder has a second set of shards, of 9.5 GB, that its index does not name."""
    weights = _weights(files, variant)
    for index in filter(None, map(_INDEX.fullmatch, files)):
        if (index[1] or index[3]) == variant and weights and weights[0].endswith(index["format"]):
            return set(read_json(checkpoint.folder / name / index[0])["weight_map"].values())
    return weights


def _listed(checkpoint: Checkpoint, name: str, is_needed: bool) -> list[str]:
    """The component's files on the Hub. If that is out of reach, what is on disk has to do."""
    from huggingface_hub import list_repo_files

    try:
        files = list_repo_files(checkpoint.source, revision=checkpoint.folder.name)
    except Exception as error:  # the Hub's client and its HTTP library share no base class
        if is_needed:
            raise _not_fetched(checkpoint, name, error) from error
        return []
    return [file.removeprefix(f"{name}/") for file in files if file.startswith(f"{name}/")]


def _download(checkpoint: Checkpoint, name: str, files: Iterable[str]) -> None:
    from huggingface_hub import snapshot_download

    if missing := [glob.escape(f"{name}/{file}") for file in files if not (checkpoint.folder / name / file).exists()]:
        try:
            snapshot_download(checkpoint.source, revision=checkpoint.folder.name, allow_patterns=missing)
        except Exception as error:
            raise _not_fetched(checkpoint, name, error) from error


def _not_fetched(checkpoint: Checkpoint, name: str, error: Exception) -> InputError:
    return InputError(
        f"the {name} of {checkpoint.source!r} could not be fetched from Hugging Face ({one_line(error)}); "
        "check the connection and the disk's room, and run the command again to carry on"
    )
