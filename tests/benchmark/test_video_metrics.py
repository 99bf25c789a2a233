import math

import numpy as np
import pytest
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from radial_attn.benchmark import similarity


@pytest.mark.parametrize("size", [(7, 7), (16, 33), (240, 416)])
@pytest.mark.parametrize("noise", [1, 20, 255])
def test_the_scores_equal_scikit_images_bit_for_bit(size, noise):
    random = np.random.default_rng(0)
    video = random.integers(0, 256, (2, *size, 3), np.uint8)
    other = (video + random.integers(-noise, noise + 1, video.shape)).clip(0, 255).astype(np.uint8)
    scores, pairs = similarity(video, other), list(zip(video, other, strict=True))
    assert scores.psnr_by_frame == [peak_signal_noise_ratio(a, b) for a, b in pairs]
    assert scores.ssim_by_frame == [structural_similarity(a, b, channel_axis=-1) for a, b in pairs]


def test_identical_videos_have_infinite_psnr():
    black = np.zeros((2, 16, 16, 3), np.uint8)
    assert (similarity(black, black).psnr, similarity(black, black).ssim) == (math.inf, 1)


@pytest.mark.parametrize("shape", [(3, 16, 16, 3), (2, 16, 16, 1)])
def test_videos_of_different_shapes_are_refused(shape):
    with pytest.raises(ValueError, match="same shape"):
        similarity(np.zeros((2, 16, 16, 3), np.uint8), np.zeros(shape, np.uint8))
