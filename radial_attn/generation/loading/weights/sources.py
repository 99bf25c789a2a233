"""Resolving `--transformer`, `--text-encoder`, `--vae` and the other single-file flags to files on disk."""

import warnings
from dataclasses import replace
from pathlib import Path

from radial_attn.adapters.diffusers.model_tree import EXPERTS
from radial_attn.errors import InputError
from radial_attn.generation.loading.checkpoint import Checkpoint
from radial_attn.generation.loading.expert_names import warn_of_a_swap
from radial_attn.generation.loading.hub import HubPath
from radial_attn.generation.loading.weights.model_file import ModelFile
from radial_attn.generation.options import COMPONENT_FILES, Options, flag_name

_SUFFIXES = (".safetensors", ".gguf", ".pth")
_KINDS = ".safetensors, .gguf or .pth"


def with_given_experts(checkpoint: Checkpoint, options: Options) -> Checkpoint:
    """Check that the model has each component that a file replaces, and count a given expert as present."""
    given = _given(options)
    for option in given:
        if not checkpoint.class_of(_component(option, checkpoint)):
            fix = f"give the file as {flag_name(checkpoint.experts[0])}" if option in EXPERTS else "leave it out"
            raise InputError(f"this model has no {option}, so it takes no {flag_name(option)}; {fix}")
    if checkpoint.has_two_experts and len(others := set(EXPERTS) - given.keys()) == 1:
        flag = flag_name(others.pop())
        warnings.warn(f"without {flag}, that expert is the checkpoint's own, at its full size", stacklevel=2)
    return replace(checkpoint, experts=tuple(name for name in EXPERTS if name in (*checkpoint.experts, *given)))


def given_files(options: Options, checkpoint: Checkpoint) -> tuple[ModelFile, ...]:
    """The given files, each checked against the model. Those on the Hub are downloaded."""
    paths: dict[str, tuple[Path, ...]] = {}
    for option, source in _given(options).items():
        component = _component(option, checkpoint)
        if component != option and component not in paths:
            raise InputError(
                f"this model's image encoder is a part of its text encoder; give {flag_name(component)} too"
            )
        paths[component] = (*paths.get(component, ()), find_file(flag_name(option), source))
    files = tuple(ModelFile.checked(component, own, checkpoint) for component, own in paths.items())
    for file in files:
        if checkpoint.has_two_experts and file.component in EXPERTS:
            warn_of_a_swap(file.paths[0], file.component, "--transformer")
        if unused := sorted(file.others.intersection(checkpoint.components) - paths.keys()):
            warnings.warn(
                f"{str(file.paths[0])!r} is given as {flag_name(file.component)}, so its {' and '.join(unused)} are "
                "not read; they come from --model",
                stacklevel=2,
            )
    return files


def _given(options: Options) -> dict[str, str]:
    return {option: source for option in COMPONENT_FILES if (source := getattr(options, option)) is not None}


def _component(option: str, checkpoint: Checkpoint) -> str:
    """HunyuanVideo's image-to-video model has its image encoder inside LLaVA, its text encoder."""
    is_in_llava = option == "image_encoder" and checkpoint.class_of("text_encoder") == "LlavaForConditionalGeneration"
    return "text_encoder" if is_in_llava else option


def find_file(flag: str, source: str) -> Path:
    """The file on disk. One on the Hub is downloaded."""
    on_hub = found if (found := HubPath.parse(source)) and found.file else None
    path = Path(on_hub.file if on_hub else source)
    if not on_hub and not path.is_file():
        cause = f"{source!r} is a folder" if source and path.is_dir() else f"there is no file {source!r}"
        raise InputError(f"{cause}; {flag} takes a {_KINDS} file, or hf://OWNER/REPOSITORY/FILE")
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{flag} takes a {_KINDS} file, not {source!r}; other formats can run code")
    return on_hub.download(on_hub.file) if on_hub else path.absolute()
