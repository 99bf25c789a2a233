"""The training clips: one shaded shape that circles clockwise on a dark ground, drawn from a few numbers."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

SIDE, FRAMES, FPS = 256, 129, 24
FRAME_STRIDE, PIXEL_STRIDE, LATENT_STD = 4, 8, 0.5
GROUND = (-0.85, -0.82, -0.7)  # colours run from -1 to 1
COLOURS = {
    "red": (1.0, -0.7, -0.7),
    "green": (-0.7, 0.8, -0.5),
    "blue": (-0.6, 0.0, 1.0),
    "yellow": (1.0, 0.8, -0.7),
    "purple": (0.5, -0.5, 1.0),
    "white": (0.8, 0.8, 0.8),
}
SHAPES = ("ball", "square", "ring")
_RADIUS, _ORBIT, _PERIOD = 46.0, 40.0, 80.0  # pixels, pixels, frames


@dataclass(frozen=True)
class Scenes:
    """A batch: indices into `COLOURS` and `SHAPES`, the orbit's centre (y, x) in pixels, and the first angle."""

    colour: Tensor
    shape: Tensor
    centre: Tensor
    phase: Tensor

    @classmethod
    def random(cls, count: int, device: torch.device | str = "cpu") -> "Scenes":
        return cls(
            torch.randint(len(COLOURS), (count,), device=device),
            torch.randint(len(SHAPES) + 1, (count,), device=device) % len(SHAPES),  # half are balls
            SIDE / 2 + (SIDE - 2 * (_RADIUS + _ORBIT)) * (torch.rand(count, 2, device=device) - 0.5),
            2 * math.pi * torch.rand(count, device=device),
        )

    def caption(self, index: int) -> str:
        return f"a {list(COLOURS)[self.colour[index]]} {SHAPES[self.shape[index]]}"

    def position(self, frames: Tensor) -> Tensor:
        """`[batch, frames, (y, x)]`, in pixels."""
        angle = self.phase[:, None] + 2 * math.pi / _PERIOD * frames
        return self.centre[:, None] + _ORBIT * torch.stack([angle.sin(), angle.cos()], -1)

    def draw(self, frames: Tensor, side: int = SIDE, pixel: int = 1) -> Tensor:
        """`[batch, 3, frames, y, x]` of the top left `side` pixels, sampled at every `pixel`-th."""
        axis = torch.arange(pixel / 2, side, pixel, device=frames.device)
        y, x = (axis - self.position(frames)[..., None]).unbind(2)
        y, x = y[:, None, :, :, None] / _RADIUS, x[:, None, :, None, :] / _RADIUS
        radius, shape = torch.hypot(y, x), self.shape.view(-1, 1, 1, 1, 1)
        square, ring = torch.maximum(y.abs(), x.abs()) - 0.85, (radius - 0.76).abs() - 0.24
        outside = torch.where(shape == 0, radius - 1, torch.where(shape == 1, square, ring))
        cover = (0.5 - outside * _RADIUS / max(pixel, 2)).clamp(0, 1)

        palette = torch.tensor([GROUND, *COLOURS.values()]).to(frames.device, non_blocking=True)[..., None, None, None]
        from_light = (y + 0.35) ** 2 + (x + 0.35) ** 2
        lit = (palette[self.colour + 1] + 1) * (1 - 0.22 * from_light) - 1
        lit = lit + (1 - lit) * (shape == 0) * 0.7 * torch.exp(-from_light / 0.07)
        return palette[0] + cover * (lit - palette[0])

    def thumbnails(self, count: int) -> Tensor:
        """What the VAE makes of the clips: every fourth frame at an eighth of the size."""
        frames = FRAME_STRIDE * torch.arange(count, device=self.phase.device)
        return torch.nn.functional.avg_pool3d(self.draw(frames, pixel=PIXEL_STRIDE // 4), (1, 4, 4))
