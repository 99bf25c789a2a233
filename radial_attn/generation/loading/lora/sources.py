"""Resolving the LoRA flags to files, each with its strength and its expert."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from radial_attn.adapters.diffusers.model_tree import EXPERTS
from radial_attn.errors import InputError
from radial_attn.generation.loading.checkpoint import Checkpoint
from radial_attn.generation.loading.expert_names import warn_of_a_swap
from radial_attn.generation.loading.hub import HubPath
from radial_attn.generation.loading.lora.adapter import Lora
from radial_attn.generation.loading.lora.scales import CONFIG_FILES
from radial_attn.generation.options import Options

_SUFFIX = ".safetensors"
FLAGS = dict(zip(EXPERTS, ("--lora", "--lora-2"), strict=True))


def given_loras(options: Options, checkpoint: Checkpoint) -> list[Lora]:
    """The `--lora` files in order, then the `--lora-2` files. Those on the Hub are downloaded."""
    first = _files("--lora", options.lora, options.lora_name)
    second = _files("--lora-2", options.lora_2, options.lora_2_name)
    scales = options.lora_scale[-1:] if len(first) + len(second) < 2 else options.lora_scale  # the last flag wins
    loras = _with_scales("transformer", first, scales if first else (), "--lora-scale")
    loras += _with_scales("transformer_2", second, options.lora_2_scale or (scales if second else ()), "--lora-2-scale")

    for lora in list(loras):
        named = {update.expert for update in lora.content.updates} - {None}
        if len(named) == 2 and checkpoint.has_two_experts and not second:  # one file for both
            loras.append(replace(lora, expert="transformer_2", is_second_half=True))
        elif named and lora.expert not in named:
            raise InputError(
                f"the LoRA {str(lora.file)!r} is for the other expert; give it as {FLAGS[str(named.pop())]}"
            )
        elif checkpoint.has_two_experts:
            warn_of_a_swap(lora.file, lora.expert, "--lora")
    for lora in loras:
        if lora.expert not in checkpoint.experts:
            fix = f"give it as {FLAGS[checkpoint.experts[0]]}"
            raise InputError(f"this model has no {lora.expert}, so it takes no {FLAGS[lora.expert]}; {fix}")
    return loras


def _with_scales(expert: str, files: list[Path], scales: Sequence[float], flag: str) -> list[Lora]:
    if scales and not files:
        raise InputError(f"{flag} is the strength of {FLAGS[expert]}; give that too")
    if len(scales) not in (1, len(files)):
        raise InputError(
            f"there are {len(scales)} strengths for {len(files)} files of {FLAGS[expert]}; give --lora-scale once for "
            "all or once for each --lora, and --lora-2-scale likewise for --lora-2"
        )
    if not all(map(math.isfinite, scales)):
        raise InputError(f"{flag} must be a finite number, not {', '.join(map(str, scales))}")
    return [Lora(file, scales[number % len(scales)], expert) for number, file in enumerate(files)]


def _files(flag: str, sources: Sequence[str], names: Sequence[str]) -> list[Path]:
    """Pair each `--lora-name` with a folder or repository, in order. If there is only one, it gets all the names."""
    if names and not sources:
        raise InputError(f"{flag}-name picks a file within {flag}; give that too")
    places = [source for source in sources if Path(source).is_dir() or _is_repository(source)]
    if names and len(places) not in (1, len(names)):
        raise InputError(
            f"{flag}-name picks a file from a folder or a repository, and there are {len(names)} names for "
            f"{len(places)} of those; give one for each, or give each file's path as {flag}"
        )
    files, waiting = [], list(names)
    for source in sources:
        count = (len(names) if len(places) == 1 else 1) if source in places else 0
        own, waiting = waiting[:count], waiting[count:]
        files += [_find(flag, source, name) for name in own] or [_find(flag, source, None)]
    return files


def _is_repository(source: str) -> bool:
    on_hub = HubPath.parse(source)
    return on_hub is not None and not on_hub.file and not Path(source).exists()


def _find(flag: str, source: str, name: str | None) -> Path:
    path = Path(source)
    if source and path.is_dir():
        path /= name or _only_lora(flag, [file.name for file in path.iterdir()], source)
    elif not path.exists() and (on_hub := HubPath.parse(source)):
        offline = f"; {source!r} is not on disk, and offline, {flag}-name is needed too"
        path = _download(
            on_hub, on_hub.file or name or _only_lora(flag, on_hub.list_files("the LoRA", offline), source)
        )
    if not path.is_file():
        raise InputError(f"there is no LoRA file {str(path)!r}; give a {_SUFFIX} file, a folder or a Hugging Face id")
    if path.suffix != _SUFFIX:
        raise InputError(
            f"the LoRA {str(path)!r} is not a {_SUFFIX} file; convert it, since other formats can run code"
        )
    return path.absolute()


def _only_lora(flag: str, names: list[str], source: str) -> str:
    found = sorted(name for name in names if name.endswith(_SUFFIX) and not name.startswith("."))
    if len(found) != 1:
        fix = f"choose with {flag}-name, as in {found[0]!r}" if found else "give a LoRA's folder"
        raise InputError(f"{source!r} holds {len(found)} {_SUFFIX} files; {fix}")
    return found[0]


def _download(on_hub: HubPath, file: str) -> Path:
    """Download the LoRA, and any config file in the same folder."""
    from huggingface_hub.errors import EntryNotFoundError

    path = on_hub.download(file)
    for config in CONFIG_FILES:
        try:
            on_hub.download(PurePosixPath(file).with_name(config).as_posix())
        except InputError as error:
            if not isinstance(error.__cause__, EntryNotFoundError):
                raise
    return path
