"""`Checkpoint`: what a saved pipeline's config files say about it. No weights are loaded."""

import hashlib
import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from radial_attn import demo
from radial_attn.adapters.diffusers.model_tree import EXPERTS
from radial_attn.errors import InputError
from radial_attn.families import FAMILIES, PRESETS, Preset
from radial_attn.families.family import Family
from radial_attn.families.preset import transformer_size
from radial_attn.generation.loading.hub import HubPath
from radial_attn.generation.options import Scheduler
from radial_attn.io.files import read_json

_SMALL_FILE = 2**24
_INDEXES = ("model_index.json", "modular_model_index.json")  # a modular pipeline saves only the second
# FastVideo's classes, each with the pipeline of diffusers and the sampler that together do the same.
_DISTILLED = {
    "WanDMDPipeline": ("WanPipeline", Scheduler.dmd),
    "TurboDiffusionPipeline": ("WanPipeline", Scheduler.rcm),
    "TurboDiffusionI2VPipeline": ("WanImageToVideoPipeline", Scheduler.rcm),
}
SAMPLER_CLASSES = {Scheduler.dmd: "DMDScheduler", Scheduler.rcm: "RCMScheduler"}  # in `samplers.py`


@dataclass(frozen=True)
class Checkpoint:
    """A pipeline saved in diffusers format.

    Attributes:
        source: An absolute path, or the `HubPath.source` of a model on the Hub.
        folder: The folder with its files. For a model on the Hub, this is its snapshot in the cache, perhaps partial.
        index: The content of `model_index.json`.
        scheduler: The content of the scheduler's config.
        experts: The names of its transformers. Wan 2.2 has two.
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
    def stock_pipeline(self) -> str:
        """The class of diffusers that runs it, if it names another project's."""
        return _DISTILLED[self.pipeline_class][0] if self.pipeline_class in _DISTILLED else self.pipeline_class

    @property
    def sampler(self) -> Scheduler | None:
        """The sampler that it was distilled for, if its index says so."""
        if self.pipeline_class in _DISTILLED:
            return _DISTILLED[self.pipeline_class][1]
        return next((name for name, kind in SAMPLER_CLASSES.items() if kind == self.class_of("scheduler")), None)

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
        """The index, and those of the components' files that are on disk."""
        parts = (path for name in self.components for path in (self.folder / name).glob("[!.]*"))
        return [self.folder / _index_name(self.source), *sorted(path for path in parts if path.is_file())]

    def fingerprint(self) -> str:
        """A hash that changes with the weights. For speed, it reads only one row of each tensor in a large file."""
        digest = hashlib.sha256()
        for path in self.files():
            digest.update(f"{path.relative_to(self.folder).as_posix()} {path.stat().st_size}".encode(errors="replace"))
            if path.suffix != ".safetensors" or path.stat().st_size < _SMALL_FILE:
                with path.open("rb") as file:
                    digest.update(file.read(_SMALL_FILE))
                continue
            with suppress(SafetensorError), safe_open(path, "pt") as tensors:  # loading reports damaged files
                for part in map(tensors.get_slice, sorted(tensors.keys())):
                    if shape := part.get_shape():
                        digest.update(part[-1 if shape[1:] else 0 :].reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()[:16]


def read_checkpoint(model: str) -> Checkpoint:
    """Read a folder, a Hugging Face id or a preset's name. From the Hub, only config files are downloaded."""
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
    """Build a diffusers or transformers model with its parameters on the meta device. Its buffers are real."""
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False):
        if hasattr(kind, "config_class"):
            return kind(kind.config_class.from_dict(dict(config)))
        return kind(**{name: config[name] for name in config.keys() & inspect.signature(kind.__init__).parameters})


def _in_common_terms(config: Mapping[str, Any]) -> dict[str, int]:
    """Kandinsky's layer and head counts, under the config keys that the other transformers use."""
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
    if (on_hub := HubPath.parse(model)) is None or on_hub.file:
        raise InputError(
            f"there is no model {model!r}; give a folder, a Hugging Face id (owner/name) or one of {', '.join(PRESETS)}"
        )
    return on_hub.source


def _index_name(source: str) -> str:
    return next((name for name in _INDEXES if Path(source, name).is_file()), _INDEXES[0])


def _path_of(source: str, name: str) -> Path:
    if on_hub := HubPath.parse(source):
        return on_hub.download(name, f"; {source!r} is not a folder, and a model must be in diffusers format")
    return Path(source, name)


def _read_json(source: str, name: str) -> dict[str, Any]:
    path = _path_of(source, name)
    try:
        return read_json(path)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(
            f"cannot read {name} in {source!r} ({cause}); give a whole model in diffusers format"
        ) from error


def _class_of(index: dict[str, Any], name: str) -> str | None:
    entry = index.get(name)
    return entry[1] if isinstance(entry, list) and len(entry) in (2, 3) and not name.startswith("_") else None
