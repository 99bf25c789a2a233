"""Telling the user which words of a prompt its text encoder never reads.

Each pipeline has a limit and a template of its own, and most cut a prompt in silence. So the limit and the full text
are taken from the pipeline's calls to its tokenizers.
"""

import re
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

_ENCODERS = {"tokenizer": "the text encoder", "tokenizer_2": "the second text encoder"}
_CJK = "\u2e80-\ud7ff"  # these scripts put no spaces between words
_WORD = re.compile(rf"[{_CJK}]|[^\s{_CJK}]{{1,40}}")
_SHOWN = 1000  # characters; if more are cut, the message leaves out their middle


@contextmanager
def saying_what_is_cut(pipe: Any, texts: Mapping[str, str]) -> Iterator[None]:
    """Warn once of each text that the pipeline cuts short. `texts` are by name, such as "the negative prompt"."""
    with ExitStack() as stack:
        for component, encoder in _ENCODERS.items():
            if (part := getattr(pipe, component, None)) is not None:
                tokenizer = getattr(part, "tokenizer", part)  # Kandinsky's is inside a processor
                stack.enter_context(_watched(tokenizer, _Cuts(encoder, texts, tokenizer.truncation_side)))
        yield


class _Cuts:
    """What one tokenizer cuts from the user's texts. `side` is where it cuts: "right", or "left" for the start."""

    def __init__(self, encoder: str, texts: Mapping[str, str], side: str) -> None:
        from diffusers.pipelines.wan.pipeline_wan import prompt_clean

        self.encoder, self.side = encoder, side
        # Wan and Kandinsky repair a text's punctuation and spacing before they tokenize it.
        forms = [(name, form) for name, text in texts.items() for form in (text.strip(), prompt_clean(text)) if form]
        self.forms = sorted(forms, key=lambda entry: -len(entry[1]))  # one text may be a part of another
        self.unchecked: list[str] = []
        self.said: set[str] = set()

    def see(self, inputs: list[str], limit: int | None, count_tokens: Callable[[str], int]) -> None:
        """Record a tokenizer call. Without a limit it waits for the next call's, as Kandinsky 5 truncates by itself."""
        self.unchecked += inputs
        while limit is not None and self.unchecked:
            self._check(self.unchecked.pop(0), limit, count_tokens)

    def _check(self, templated: str, limit: int, count_tokens: Callable[[str], int]) -> None:
        name, text = next((entry for entry in self.forms if entry[1] in templated), ("", ""))
        if not text or name in self.said or (tokens := count_tokens(templated)) <= limit:
            return
        start, words = templated.rfind(text), list(_WORD.finditer(text))
        edge = limit if self.side == "right" else tokens - limit
        before = bisect_right(words, edge, key=lambda word: count_tokens(templated[: start + word.end()]))
        if not (lost := words[before:] if self.side == "right" else words[:before]):  # only the template is cut
            return
        cut = text[lost[0].start() : lost[-1].end()]
        shown = cut if len(cut) <= _SHOWN else f"{cut[: _SHOWN // 2]} [...] {cut[-_SHOWN // 2 :]}"
        self.said.add(name)
        warnings.warn(
            f"{name} is too long for {self.encoder}, which takes {limit:,} tokens, so it reads only "
            f"{len(words) - len(lost):,} of {len(words):,} words. These were cut: {shown!r}",
            stacklevel=2,
        )


@contextmanager
def _watched(tokenizer: Any, cuts: _Cuts) -> Iterator[None]:
    """Show each of the tokenizer's calls to `cuts`. A tokenizer has no hooks, so its class is swapped temporarily."""
    kind = type(tokenizer)

    def call(self: Any, text: Any = None, *args: Any, **kwargs: Any) -> Any:
        def count_tokens(part: str) -> int:
            special = kwargs.get("add_special_tokens", True)
            return len(kind.__call__(self, part, add_special_tokens=special, verbose=False)["input_ids"])

        limit = (kwargs.get("max_length") or self.model_max_length) if kwargs.get("truncation") else None
        cuts.see([text] if isinstance(text, str) else list(text or ()), limit, count_tokens)
        return kind.__call__(self, text, *args, **kwargs)

    tokenizer.__class__ = type(kind.__name__, (kind,), {"__call__": call})
    try:
        yield
    finally:
        tokenizer.__class__ = kind
