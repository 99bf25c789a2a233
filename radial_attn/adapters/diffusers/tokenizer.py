"""Warning about a broken tokenizer, whose bad videos users would otherwise blame on sparse attention."""

import warnings
from typing import Any


def warn_if_spaces_are_lost(pipe: Any) -> None:
    """transformers 5 loads HunyuanVideo's byte-level vocabulary with a tokenizer class that drops all spaces."""
    tokenizer = getattr(pipe, "tokenizer", None)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if tokenizer is None or backend is None or backend.token_to_id("Ġ") is None:  # a byte-level vocabulary's space
        return
    if "".join(token for token in tokenizer.tokenize("a b") if token != tokenizer.unk_token) == "ab":
        warnings.warn(
            f"radial_attn: this pipeline's {type(tokenizer).__name__} drops every space of a prompt, with or without "
            "the patch; set pipe.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(MODEL, "
            "subfolder='tokenizer')",
            stacklevel=3,
        )
