"""How close one video is to another, frame by frame."""

import math
from dataclasses import dataclass

import numpy as np

_WINDOW = 7  # the side of SSIM's square window, in pixels
_C1, _C2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2  # SSIM's stabilising constants


@dataclass(frozen=True)
class Similarity:
    """PSNR is in dB, and is infinite for identical frames. `psnr` comes from the whole video's mean squared error."""

    psnr: float
    ssim: float
    psnr_by_frame: list[float]
    ssim_by_frame: list[float]


def similarity(reference: np.ndarray, other: np.ndarray) -> Similarity:
    """PSNR and SSIM of one video against another. Both are uint8 `[frames, height, width, 3]`.

    Raises:
        ValueError: Their shapes differ, or a frame is smaller than SSIM's 7x7 window.

    Example:
        >>> black = np.zeros((2, 16, 16, 3), np.uint8)
        >>> round(similarity(black, black + 1).psnr, 1)
        48.1
    """
    if np.shape(reference) != np.shape(other):
        raise ValueError(f"the two videos must have the same shape, not {np.shape(reference)} and {np.shape(other)}")
    if min(np.shape(reference)[1:3]) < _WINDOW:
        raise ValueError(f"SSIM needs frames of at least {_WINDOW}x{_WINDOW} pixels")
    psnr, ssim = list(map(_psnr, reference, other)), list(map(_ssim, reference, other))
    error = np.mean([10 ** (-value / 10) for value in psnr])
    return Similarity(-10 * math.log10(error) if error else math.inf, float(np.mean(ssim)), psnr, ssim)


def _psnr(a: np.ndarray, b: np.ndarray) -> float:
    error = np.mean((a.astype(float) - b) ** 2)
    return float(10 * np.log10(255**2 / error)) if error else math.inf


def _ssim(a: np.ndarray, b: np.ndarray) -> float:
    """SSIM with scikit-image's defaults: a uniform window, sample covariances, and the mean over channels."""
    from scipy.ndimage import uniform_filter

    unbiased, edge, scores = _WINDOW**2 / (_WINDOW**2 - 1), _WINDOW // 2, []
    for channel in range(a.shape[-1]):
        x, y = a[..., channel].astype(float), b[..., channel].astype(float)
        mx, my, mxx, myy, mxy = (uniform_filter(term, _WINDOW) for term in (x, y, x * x, y * y, x * y))
        vx, vy, vxy = unbiased * (mxx - mx * mx), unbiased * (myy - my * my), unbiased * (mxy - mx * my)
        local = (2 * mx * my + _C1) * (2 * vxy + _C2) / ((mx**2 + my**2 + _C1) * (vx + vy + _C2))
        scores.append(local[edge:-edge, edge:-edge].mean())
    return float(np.mean(scores))
