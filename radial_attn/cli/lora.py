"""Finding a LoRA, checking it against a model that is not yet loaded, and loading it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from radial_attn.adapters.presets import Preset
from radial_attn.cli.checkpoint import is_hub_id
from radial_attn.errors import InputError, one_line
from radial_attn.files import file_sha256

_SUFFIX = ".safetensors"


@dataclass(frozen=True)
class Lora:
    file: Path
    scale: float
    expert: str = "transformer"

    def check(self, pipeline_class: Any, preset: Preset) -> None:
        """Compare its shapes with an empty transformer's. diffusers only logs that a LoRA matched nothing."""
        import diffusers
        from accelerate import init_empty_weights

        try:
            weights = pipeline_class.lora_state_dict(str(self.file.parent), **self._file_keywords())
        except Exception as error:  # each format's converter fails in its own way
            raise InputError(
                f"cannot read the LoRA {str(self.file)!r} ({one_line(error)}); give one made for {preset.name}"
            ) from error
        with init_empty_weights():
            model = getattr(diffusers, preset.transformer_class).from_config(dict(preset.config))
        shapes = {f"transformer.{name}": weight.shape for name, weight in model.named_parameters()}
        fits = [
            weight.shape[axis] == shape[axis]
            for name, weight in weights.items()
            for half, axis in ((".lora_A.", 1), (".lora_B.", 0))
            if half in name and (shape := shapes.get(name.replace(half, "."))) and weight.dim() > axis
        ]
        if not fits or not all(fits):
            cause = "its layers have other sizes" if fits else "it names none of the model's layers"
            raise InputError(f"the LoRA {str(self.file)!r} does not fit: {cause}; give one made for this model")

    def load(self, pipe: Any) -> None:
        second = {"load_into_transformer_2": True} if self.expert == "transformer_2" else {}
        try:
            pipe.load_lora_weights(str(self.file.parent), adapter_name=self.expert, **self._file_keywords(), **second)
        except (ValueError, KeyError, RuntimeError) as error:
            raise InputError(f"cannot load the LoRA {str(self.file)!r} ({one_line(error)})") from error
        getattr(pipe, self.expert).set_adapters(self.expert, self.scale)

    def to_dict(self) -> dict[str, Any]:
        return {"file": self.file.name, "sha256": file_sha256(self.file), "scale": self.scale, "expert": self.expert}

    def _file_keywords(self) -> dict[str, Any]:
        return {"weight_name": self.file.name, "use_safetensors": True}


def find_lora(source: str, name: str | None = None) -> Path:
    """The file that a path or a Hugging Face id stands for. `name` picks one from a folder or a repository."""
    path = Path(source)
    if source and path.is_dir():
        path /= name or _only_lora([file.name for file in path.iterdir()], source)
    elif not path.exists() and is_hub_id(source):
        path = _download(source, name)
    elif name is not None:
        raise InputError(f"--lora-name picks a file from a folder or a repository, and {source!r} is neither")
    if not path.is_file():
        raise InputError(f"there is no LoRA file {str(path)!r}; give a {_SUFFIX} file, a folder or a Hugging Face id")
    if path.suffix != _SUFFIX:
        raise InputError(
            f"the LoRA {str(path)!r} is not a {_SUFFIX} file; convert it, since other formats can run code"
        )
    return path.absolute()


def _only_lora(names: list[str], source: str) -> str:
    found = sorted(name for name in names if name.endswith(_SUFFIX))
    if len(found) != 1:
        fix = f"choose with --lora-name, as in {found[0]!r}" if found else "give a LoRA's folder"
        raise InputError(f"{source!r} holds {len(found)} {_SUFFIX} files; {fix}")
    return found[0]


def _download(repository: str, name: str | None) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files

    try:
        return Path(hf_hub_download(repository, name or _only_lora(list_repo_files(repository), repository)))
    except InputError:
        raise
    except Exception as error:  # the Hub's client and its HTTP library share no base class
        raise InputError(
            f"the LoRA {repository!r} is not on disk, and could not be fetched from Hugging Face ({one_line(error)}); "
            "check the name and the connection; offline, --lora-name is needed too"
        ) from error
