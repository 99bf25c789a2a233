"""Workarounds for transformers: tokenizers that disagree with `tokenizer.json`, and Qwen's need for torchvision."""

from pathlib import Path
from typing import Any

QWEN_PROCESSORS = ("Qwen2VLProcessor", "Qwen2_5_VLProcessor", "Qwen3VLProcessor")
_PROBE = "A cat's  café,\n\nat 5 o'clock: 一只猫 🐈 ᚠ"


def true_to_its_file(tokenizer: Any) -> Any:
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


def load_qwen_processor(class_name: str, folder: Path, with_pictures: bool) -> Any:
    """Load the processor without its video processor, which is unused here and would need torchvision."""
    import transformers

    kind: Any = getattr(transformers, class_name)

    class WithoutVideos(kind):
        def check_argument_for_proper_class(self, argument_name: str, argument: Any) -> Any:
            return None if argument is None else super().check_argument_for_proper_class(argument_name, argument)

    pictures = transformers.Qwen2VLImageProcessor.from_pretrained(folder) if with_pictures else None
    return WithoutVideos(pictures, true_to_its_file(transformers.Qwen2TokenizerFast.from_pretrained(folder)), None)
