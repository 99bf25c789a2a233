"""`TokenGrid`: where the video lies in the sequence that self-attention sees. It needs no torch."""

from dataclasses import dataclass, field

from radial_attn.errors import InputError, whole_number


@dataclass(frozen=True)
class TokenGrid:
    """Latent frames one after another, each in rows of tokens, and conditioning tokens around them.

    Attributes:
        frames: The number of latent frames, after any patching in time.
        tokens_per_frame: The number of tokens in one of them.
        text_tokens: Text, key frames or reference pictures, which see, and are seen by, every token.
        text_first: Those tokens come before the video, and not after it.
        leading_tokens: More such tokens at the very start, for a sequence that has them at both ends.
        columns: The number of tokens in a row of a frame, if it is known. The radial mask does not need it.
        query_frames: Only this many of the newest frames, and any tokens after them, have queries. The other keys come
            from a cache.
        causal: The tokens in a causal chunk, as in `sparse_attention`. Chunks count from the sequence's first token.

    Raises:
        InputError: A count is not a whole number, `columns` does not divide a frame, or the fields contradict.

    Example:
        >>> grid = TokenGrid(21, 30 * 52, text_tokens=256, columns=52)
        >>> grid.tokens, grid.rows
        (33016, 30)
    """

    frames: int
    tokens_per_frame: int
    text_tokens: int = 0
    text_first: bool = False
    leading_tokens: int = 0
    columns: int | None = field(default=None, compare=False)
    query_frames: int | None = None
    causal: int | None = None

    def __post_init__(self) -> None:
        for name, least in (("frames", 1), ("tokens_per_frame", 1), ("text_tokens", 0), ("leading_tokens", 0)):
            vars(self)[name] = whole_number(name, getattr(self, name), least)
        if self.columns is not None and self.tokens_per_frame % whole_number("columns", self.columns):
            raise InputError(
                f"{self.tokens_per_frame} tokens do not make whole rows of {self.columns}; correct columns"
            )
        if self.query_frames is not None:
            vars(self)["query_frames"] = check_query_frames(self.query_frames, self.frames)
        if self.causal is not None:
            vars(self)["causal"] = whole_number("causal", self.causal)
            if self.video_end < self.tokens:
                raise InputError("causal chunks would hide the text from the video; put it first, with text_first")

    @property
    def rows(self) -> int | None:
        """The number of rows of tokens in a frame, if `columns` is known."""
        return None if self.columns is None else self.tokens_per_frame // self.columns

    @property
    def video_tokens(self) -> int:
        """The number of tokens in all the frames."""
        return self.frames * self.tokens_per_frame

    @property
    def video_start(self) -> int:
        """The place of the video's first token in the sequence."""
        return self.leading_tokens + (self.text_tokens if self.text_first else 0)

    @property
    def video_end(self) -> int:
        """The place after the video's last token."""
        return self.video_start + self.video_tokens

    @property
    def tokens(self) -> int:
        """The length of the whole sequence."""
        return self.leading_tokens + self.video_tokens + self.text_tokens

    @property
    def query_tokens(self) -> int:
        """The number of queries, which belong to the last tokens of the sequence."""
        if self.query_frames is None:
            return self.tokens
        return self.query_frames * self.tokens_per_frame + self.tokens - self.video_end


def check_query_frames(query_frames: int, frames: int) -> int:
    if whole_number("query_frames", query_frames) > frames:
        raise InputError(f"query_frames={query_frames} is more than the {frames} frames; count the new ones in frames")
    return int(query_frames)


def hides_keys(tokens: int, kv_tokens: int, causal: int | None) -> bool:
    """Whether chunks of `causal` tokens hide any key, which they do unless all queries lie in the last one."""
    return causal is not None and (kv_tokens - tokens) // causal < (kv_tokens - 1) // causal


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b
