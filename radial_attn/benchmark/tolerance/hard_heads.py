"""Synthetic attention heads, each of which is hard for sparse attention in a way of its own."""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

HEAD_DIM = 128
Sides = tuple[int, int, int]  # the frames, rows and columns of the tokens
Head = tuple[Tensor, Tensor, Tensor]  # Q, K and V, each `[tokens, HEAD_DIM]`

_ROTARY_PAIRS = 22, 21, 21  # for the frame, the row and the column, as in Wan
_SCENE_CHANNELS, _SCENE_SIDES = 12, (3, 6, 6)


class _Source:
    """The random tensors that heads are made of, for one size and seed."""

    def __init__(self, sides: Sides, seed: int, device: torch.device) -> None:
        self.sides, self.device, self.tokens = sides, device, sides[0] * sides[1] * sides[2]
        self.generator = torch.Generator(device).manual_seed(seed)

    def noise(self, rows: int | None = None, columns: int = HEAD_DIM) -> Tensor:
        return torch.randn(rows or self.tokens, columns, generator=self.generator, device=self.device)

    def shuffle(self) -> Tensor:
        return torch.randperm(self.tokens, generator=self.generator, device=self.device)

    def some(self, count: int) -> Tensor:
        """`[tokens, 1]`, and True for this many random tokens."""
        return (self.shuffle() < count)[:, None]

    def in_every_frame(self) -> Tensor:
        return self.noise(self.tokens // self.sides[0]).repeat(self.sides[0], 1)

    def scene(self) -> Tensor:
        """`[tokens, _SCENE_CHANNELS]`, changing smoothly in time and space."""
        coarse = self.noise(_SCENE_CHANNELS, torch.Size(_SCENE_SIDES).numel()).view(1, -1, *_SCENE_SIDES)
        fine = F.interpolate(coarse, size=self.sides, mode="trilinear")[0].flatten(1).T
        return fine / fine.std() / _SCENE_CHANNELS**0.5

    def rotate(self, x: Tensor) -> Tensor:
        """A 3-D rotary embedding."""
        places = torch.cartesian_prod(*(torch.arange(side, device=self.device) for side in self.sides)).float()
        speeds = (1e4 ** -(torch.arange(pairs, device=self.device) / pairs) for pairs in _ROTARY_PAIRS)
        angles = torch.cat([places[:, axis, None] * speed for axis, speed in enumerate(speeds)], 1)
        (even, odd), cos, sin = x.unflatten(1, (-1, 2)).unbind(2), angles.cos(), angles.sin()
        return torch.stack((even * cos - odd * sin, even * sin + odd * cos), 2).flatten(1)


def _unit(x: Tensor) -> Tensor:
    return F.rms_norm(x, (HEAD_DIM,))


def _clustered(source: _Source) -> Head:
    """Tokens attend to those that look like them. This is the easy one, and several others start from it."""
    scene = source.scene()
    look, content = (scene @ source.noise(_SCENE_CHANNELS) for _ in range(2))
    q, k = (0.9 * _unit(look + 0.3 * source.noise()) for _ in range(2))
    return q, k, content + 0.5 * source.noise()


def _four_sinks(source: _Source) -> Head:
    """Four keys with small values draw much of every query's weight."""
    q, k, v = _clustered(source)
    towards, sinks = F.normalize(source.noise(1)), source.some(4)
    return q + 6 * towards, torch.where(sinks, 26 * towards, k), torch.where(sinks, 0.05 * v, v)


def _retrieval(source: _Source) -> Head:
    """Each query wants one key, which may be anywhere."""
    k = _unit(source.noise())
    return 1.4 * k[source.shuffle()], k, source.noise()


def _same_place(source: _Source) -> Head:
    """Each query attends to its own place in every frame."""
    place = _unit(source.in_every_frame())
    q, k = (_unit(place + 0.3 * source.noise()) for _ in range(2))
    return 1.2 * q, k, source.in_every_frame() + 0.3 * source.noise()


def _itself(source: _Source) -> Head:
    """Each query attends to its own token, which is like no other."""
    own = source.rotate(1.1 * _unit(source.noise()))
    return own, own, source.noise()


def _noise(source: _Source) -> Head:
    """There is no structure to find."""
    return source.noise(), source.noise(), source.noise()


def _neighbours(source: _Source) -> Head:
    """Tokens differ in little but their rotary embedding, so the weight falls smoothly with distance."""
    shared = source.noise(1)
    q, k = (source.rotate(2 * _unit(shared + 0.1 * source.noise())) for _ in range(2))
    return q, k, _clustered(source)[2]


def _rare_retrieval(source: _Source) -> Head:
    """In a clustered head, 3% of the queries each want one far key. A probe seldom lands on one of them."""
    q, k, v = _clustered(source)
    rare, wanted = source.some(round(0.03 * source.tokens)), source.shuffle()
    tag = _unit(source.noise())
    return torch.where(rare, 4 * tag[wanted], q), k + 0.4 * tag, v


def _outlier_channel(source: _Source) -> Head:
    """One channel of K is huge, though Q ignores it, and so is one channel of V."""
    q, k, v = _clustered(source)
    q[:, 0], k[:, 0], v[:, 1] = 0, 40 * source.noise(columns=1)[:, 0], 40 * v[:, 1]
    return q, k, v


def _loud_values(source: _Source) -> Head:
    """One key in a thousand has a value 100 times as large, so that blocks of little weight still matter."""
    q, k, v = _clustered(source)
    return 0.7 * q, k, torch.where(source.some(1 + source.tokens // 1000), 100 * source.noise(), v)


def _large_mean(source: _Source) -> Head:
    """All values share a large mean, which makes the relative error small for any weights that sum to 1."""
    q, k, v = _clustered(source)
    return q, k, v + 10 * source.noise(1)


def _tiny_outputs(source: _Source) -> Head:
    """A clustered head whose squared errors are far below any constant that guards a division."""
    q, k, v = _clustered(source)
    return q, k, 1e-4 * v


KINDS: Mapping[str, Callable[[_Source], Head]] = {
    "clustered": _clustered,
    "four sinks": _four_sinks,
    "retrieval": _retrieval,
    "same place": _same_place,
    "itself": _itself,
    "noise": _noise,
    "neighbours": _neighbours,
    "rare retrieval": _rare_retrieval,
    "outlier channel": _outlier_channel,
    "loud values": _loud_values,
    "large mean": _large_mean,
    "tiny outputs": _tiny_outputs,
}


def hard_heads(
    kinds: Sequence[str],
    sides: Sides,
    seed: int = 0,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor, Tensor]:
    """Q, K and V as `[1, tokens, heads, HEAD_DIM]`, with a head of each of these `KINDS`.

    A head is the same alone as among others. A CPU and a GPU draw different numbers from one seed.
    """
    heads = [[x.to(dtype) for x in KINDS[kind](_Source(sides, seed, torch.device(device)))] for kind in kinds]
    q, k, v = (torch.stack(part, 1)[None] for part in zip(*heads, strict=True))
    return q, k, v
