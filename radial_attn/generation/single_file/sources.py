"""From `--transformer` and `--transformer-2` to files on disk."""

import re
import warnings
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from radial_attn.adapters.diffusers.model_tree import EXPERTS
from radial_attn.errors import InputError, one_line
from radial_attn.generation.checkpoint import Checkpoint
from radial_attn.generation.expert_names import warn_of_a_swap
from radial_attn.generation.options import Options
from radial_attn.generation.single_file.transformer import TransformerFile

_SUFFIXES = (".safetensors", ".gguf")
_ON_THE_HUB = re.compile(r"hf://(?P<repository>[^/]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<name>.+)")
_HUB_PAGE = re.compile(r"https://huggingface\.co/([^/]+/[^/]+)/(?:blob|resolve)/([^?]+)(?:\?.*)?")


def with_given_experts(checkpoint: Checkpoint, options: Options) -> Checkpoint:
    """An expert that comes as a file need not be in the checkpoint's folder."""
    given = _given(options)
    for expert in given:
        if not checkpoint.class_of(expert):
            fix = f"give the file as {_flag(checkpoint.experts[0])}"
            raise InputError(f"this model has no {expert}, so it takes no {_flag(expert)}; {fix}")
    if checkpoint.has_two_experts and len(given) == 1:
        (other,) = set(EXPERTS) - given.keys()
        warnings.warn(f"without {_flag(other)}, that expert is the checkpoint's own, at its full size", stacklevel=2)
    return replace(checkpoint, experts=tuple(name for name in EXPERTS if name in (*checkpoint.experts, *given)))


def given_transformers(options: Options, checkpoint: Checkpoint) -> tuple[TransformerFile, ...]:
    """The files, each checked against the model. One on the Hub is downloaded."""
    files = []
    for expert, source in _given(options).items():
        files.append(TransformerFile.checked(_find(_flag(expert), source), expert, checkpoint))
        if checkpoint.has_two_experts:
            warn_of_a_swap(files[-1].file, expert, "--transformer")
    return tuple(files)


def _given(options: Options) -> dict[str, str]:
    return {expert: source for expert in EXPERTS if (source := getattr(options, expert)) is not None}


def _flag(expert: str) -> str:
    return f"--{expert.replace('_', '-')}"


def _find(flag: str, source: str) -> Path:
    if page := _HUB_PAGE.fullmatch(source):
        source = unquote(f"hf://{page[1]}@{page[2]}")
    on_the_hub, path = _ON_THE_HUB.fullmatch(source), Path(source)
    if not on_the_hub and not path.is_file():
        cause = f"{source!r} is a folder" if source and path.is_dir() else f"there is no file {source!r}"
        raise InputError(f"{cause}; {flag} takes a {' or '.join(_SUFFIXES)} file, or hf://OWNER/REPOSITORY/FILE")
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{flag} takes a {' or '.join(_SUFFIXES)} file, not {source!r}; other formats can run code")
    return _download(**on_the_hub.groupdict()) if on_the_hub else path.absolute()


def _download(repository: str, revision: str | None, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # the Hub's client and its HTTP library share no base class
        raise InputError(
            f"{name} of {repository!r} could not be fetched from Hugging Face ({one_line(error)}); "
            "check the name, the connection and `hf auth login`"
        ) from error
