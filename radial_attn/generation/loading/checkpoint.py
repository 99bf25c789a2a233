"""A saved pipeline's configuration files, which say what it is without loading any weights."""

import hashlib
import inspect
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from radial_attn import demo
from radial_attn.adapters.diffusers.model_tree import EXPERTS
from radial_attn.errors import InputError, one_line
from radial_attn.families import FAMILIES, PRESETS, Preset
from radial_attn.families.family import Family
from radial_attn.families.preset import transformer_size
from radial_attn.io.files import read_json

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_SMALL_FILE = 2**24
_INDEXES = ("model_index.json", "modular_model_index.json")  # a modular pipeline saves only the second


@dataclass(frozen=True)
class Checkpoint:
    """A pipeline as it is saved.

    Attributes:
        source: What `from_pretrained` takes.
        folder: Where its files lie. For a model on the Hub, that is the part of the cache that has been downloaded.
        index: The content of `model_index.json`, as `scheduler` is that of the scheduler's config.
        experts: The names of the transformers that it has.
    """

    source: str
    folder: Path
    index: dict[str, Any]
    scheduler: dict[str, Any]
    experts: tuple[str, ...]
    preset: Preset

    @property
    def family(self) -> Family:
        return FAMILIES[self.preset.transformer_class]

    @property
    def is_local(self) -> bool:
        return Path(self.source).is_absolute()

    @property
    def pipeline_class(self) -> str:
        return str(self.index.get("_class_name"))

    @property
    def components(self) -> list[str]:
        return [name for name in self.index if self.class_of(name)]

    @property
    def has_two_experts(self) -> bool:
        return len(self.experts) == 2

    @property
    def absent_experts(self) -> list[str]:
        return [name for name in EXPERTS if name not in self.experts]

    @property
    def shift_key(self) -> str:
        """The entry of the scheduler's config that holds its flow shift, if it has one."""
        return "flow_shift" if self.scheduler.get("use_flow_sigmas") else "shift"

    def class_of(self, component: str) -> str | None:
        return _class_of(self.index, component)

    def config_of(self, component: str) -> dict[str, Any]:
        return _read_json(self.source, f"{component}/config.json")

    def empty_transformer(self) -> Any:
        import diffusers

        return without_weights(getattr(diffusers, self.preset.transformer_class), self.preset.config)

    def files(self) -> list[Path]:
        """The index and the components' files, as far as they are on disk."""
        parts = (path for name in self.components for path in (self.folder / name).glob("[!.]*"))
        return [self.folder / _index_name(self.source), *sorted(path for path in parts if path.is_file())]

    def fingerprint(self) -> str:
        """Changes when other weights are saved in the folder. Of a large file it reads one row of each tensor."""
        digest = hashlib.sha256()
        for path in self.files():
            digest.update(f"{path.relative_to(self.folder).as_posix()} {path.stat().st_size}".encode(errors="replace"))
            if path.suffix != ".safetensors" or path.stat().st_size < _SMALL_FILE:
                with path.open("rb") as file:
                    digest.update(file.read(_SMALL_FILE))
                continue
            with suppress(SafetensorError), safe_open(path, "pt") as tensors:  # loading names a damaged file
                for part in map(tensors.get_slice, sorted(tensors.keys())):
                    if shape := part.get_shape():
                        digest.update(part[-1 if shape[1:] else 0 :].reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()[:16]


def read_checkpoint(model: str) -> Checkpoint:
    """Read a folder, a Hugging Face id or a preset's name. Of a model on the Hub, only small files are fetched."""
    source = _source(model)
    index, folder = _read_json(source, _index_name(source)), _path_of(source, _index_name(source)).parent
    experts = [name for name in EXPERTS if _class_of(index, name)]
    if Path(source).is_absolute():  # people download only the expert that they use
        experts = [name for name in experts if (folder / name).is_dir()] or experts
    transformer = _class_of(index, experts[0]) if experts else None
    if transformer is None or transformer not in FAMILIES:
        raise InputError(
            f"{model!r} is a {index.get('_class_name')} on {transformer or 'no transformer'}, which is not supported; "
            f"the supported transformers are {', '.join(FAMILIES)}"
        )
    preset = FAMILIES[transformer].preset_for(_read_json(source, f"{experts[0]}/config.json"), index)
    if preset is None:
        raise InputError(f"{transformer} has no preset with its sizes and defaults; use radial_attn.apply in Python")
    vae = _read_json(source, "vae/config.json")
    stride = (
        vae.get("scale_factor_temporal") or vae.get("temporal_compression_ratio") or preset.vae_stride[0],
        vae.get("scale_factor_spatial") or vae.get("spatial_compression_ratio") or preset.vae_stride[1],
    )
    scheduler = _read_json(source, "scheduler/scheduler_config.json")
    checkpoint = Checkpoint(source, folder, index, scheduler, tuple(experts), preset)
    own = scheduler.get(checkpoint.shift_key)
    shift = preset.shift if preset.shift is None or own in (None, preset.published_shift) else own
    config = {**_in_common_terms(preset.config), **preset.config}
    return replace(checkpoint, preset=replace(preset, config=config, vae_stride=stride, shift=shift))


def open_model(model: str | None) -> Checkpoint:
    """The checkpoint that `--model` names, or the built-in one."""
    if model is not None:
        return read_checkpoint(model)
    checkpoint = read_checkpoint(str(demo.FOLDER))
    return replace(checkpoint, preset=replace(checkpoint.preset, **demo.DEFAULTS))


def without_weights(kind: Any, config: Mapping[str, Any]) -> Any:
    """A model of diffusers or transformers with no weights, but with the buffers that it computes for itself."""
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False):
        if hasattr(kind, "config_class"):
            return kind(kind.config_class.from_dict(dict(config)))
        return kind(**{name: config[name] for name in config.keys() & inspect.signature(kind.__init__).parameters})


def is_hub_id(name: str) -> bool:
    """Whether a name that is not on disk has the form of a repository id."""
    return bool(_HUB_ID.fullmatch(name)) and not name.endswith(".safetensors")


def _in_common_terms(config: Mapping[str, Any]) -> dict[str, int]:
    """Kandinsky's size, under the names that the other transformers give it."""
    if "axes_dims" not in config:
        return {}
    head_dim = sum(config["axes_dims"])
    return transformer_size(config["num_visual_blocks"], config["model_dim"] // head_dim, head_dim)


def _source(model: str) -> str:
    path = Path(model)
    try:
        if model and path.is_dir():
            return str(path.resolve())
        if path.is_file():
            raise InputError(
                f"the model {model!r} is a single file; give the folder that holds model_index.json, or give a "
                "transformer's file as --transformer, and as --model the checkpoint that it was made from"
            )
    except OSError as error:
        raise InputError(f"cannot read the model {model!r}: {error.strerror}") from error
    if model in PRESETS:
        return PRESETS[model].checkpoint
    if not is_hub_id(model):
        raise InputError(
            f"there is no model {model!r}; give a folder, a Hugging Face id (owner/name) or one of {', '.join(PRESETS)}"
        )
    return model


def _index_name(source: str) -> str:
    return next((name for name in _INDEXES if Path(source, name).is_file()), _INDEXES[0])


def _path_of(source: str, name: str) -> Path:
    return Path(source, name) if Path(source).is_absolute() else _download(source, name)


def _read_json(source: str, name: str) -> dict[str, Any]:
    path = _path_of(source, name)
    try:
        return read_json(path)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(
            f"cannot read {name} in {source!r} ({cause}); give a whole model in diffusers format"
        ) from error


def _download(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # the Hub's client and its HTTP library share no base class
        raise InputError(
            f"the model {repository!r} is not a folder, and its {name} could not be fetched from Hugging Face "
            f"({one_line(error)}); check the name, the connection and `hf auth login`; it must be in diffusers format"
        ) from error


def _class_of(index: dict[str, Any], name: str) -> str | None:
    entry = index.get(name)
    return entry[1] if isinstance(entry, list) and len(entry) in (2, 3) and not name.startswith("_") else None
