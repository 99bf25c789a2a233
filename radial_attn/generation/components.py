"""Loading a checkpoint's parts, so that no weight is left random and no tokenizer differs from its file."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from radial_attn.errors import InputError, one_line
from radial_attn.generation.checkpoint import Checkpoint
from radial_attn.generation.download import fetch_component
from radial_attn.generation.failures import explain

_PROBE = "A cat's  café,\n\nat 5 o'clock: 一只猫 🐈 ᚠ"


def load_components(
    checkpoint: Checkpoint,
    kind: Any,
    dtypes: Mapping[str, torch.dtype],
    left_out: Iterable[str] = (),
    loaded: Mapping[str, Any] | None = None,
) -> Any:
    """The pipeline of class `kind`. `dtypes` is by component, with a `"default"`; `loaded` replaces components."""
    given: dict[str, Any] = {name: None for name in (*left_out, *checkpoint.absent_experts) if name in checkpoint.index}
    given |= loaded or {}
    needed = {name: dtypes.get(name, dtypes["default"]) for name in checkpoint.components if name not in given}
    variants = {name: fetch_component(checkpoint, name, dtype) for name, dtype in needed.items()}
    for name, dtype in needed.items():
        if _model_class(checkpoint, name) is not None:
            given[name] = _load(checkpoint, name, dtype, variants[name])
    with _refusing(checkpoint, "tokenizer, scheduler or processor"):
        pipe = kind.from_pretrained(checkpoint.folder, **given)
        for name in ("tokenizer", "tokenizer_2"):
            if (tokenizer := getattr(pipe, name, None)) is not None:
                pipe.register_modules(**{name: _true_to_its_file(tokenizer)})
    return pipe


def load_model(checkpoint: Checkpoint, name: str, dtype: torch.dtype) -> Any:
    """One component that has weights."""
    return _load(checkpoint, name, dtype, fetch_component(checkpoint, name, dtype))


def _load(checkpoint: Checkpoint, name: str, dtype: torch.dtype, variant: str | None) -> Any:
    kind = _model_class(checkpoint, name)
    precision = {"dtype" if checkpoint.index[name][0] == "transformers" else "torch_dtype": dtype}
    with _refusing(checkpoint, name):
        model, found = kind.from_pretrained(
            checkpoint.folder / name, variant=variant, output_loading_info=True, **precision
        )
    if missing := sorted(found["missing_keys"]):
        others = f" and {len(missing) - 1} more" if missing[1:] else ""
        raise InputError(
            f"the {name} of {checkpoint.source!r} would run with random weights: nothing was loaded for "
            f"{missing[0]}{others}; check that its download is whole, and upgrade {checkpoint.index[name][0]}"
        )
    return model


def _model_class(checkpoint: Checkpoint, name: str) -> Any:
    """The class of a component, or None unless it is a model of diffusers or transformers."""
    library, class_name = checkpoint.index[name]
    if library not in ("diffusers", "transformers") or name.startswith(("tokenizer", "image_processor")):
        return None
    with _refusing(checkpoint, name):
        kind = getattr(import_module(library), class_name)
    return kind if issubclass(kind, torch.nn.Module) else None


def _true_to_its_file(tokenizer: Any) -> Any:
    """The tokenizer, or one made from its `tokenizer.json` if the two differ.

    transformers 5 rebuilds a tokenizer by the rules of the class that a folder names. HunyuanVideo names Llama 2's for
    a byte-level vocabulary, and that loses every space.
    """
    import tokenizers
    import transformers

    file = Path(tokenizer.name_or_path, "tokenizer.json")
    if not file.is_file():
        return tokenizer
    saved = tokenizers.Tokenizer.from_file(str(file))
    saved.no_padding()
    saved.no_truncation()
    if tokenizer(_PROBE, verbose=False).input_ids == saved.encode(_PROBE).ids:
        return tokenizer
    kept = ("padding_side", "truncation_side", "model_max_length", "model_input_names", "chat_template", "name_or_path")
    special = {name: token for name, token in tokenizer.special_tokens_map.items() if name.endswith("_token")}
    settings = {name: getattr(tokenizer, name) for name in kept}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=saved, **settings, **special)


@contextmanager
def _refusing(checkpoint: Checkpoint, part: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            # Newer releases of diffusers prefer `dtype`, which older ones would ignore.
            warnings.filterwarnings("ignore", message=".*torch_dtype", category=FutureWarning)
            yield
    except Exception as error:  # a missing or damaged file surfaces in many classes, from three libraries
        if explain(error):
            raise
        raise InputError(
            f"cannot load the model {checkpoint.source!r}: its {part} gives {one_line(error)}; "
            "check that its download is whole"
        ) from error
