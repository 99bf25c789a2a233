"""`generate --query` and `--choices`."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from radial_attn.plotting import figures

RUN = "generate --height 128 --width 192 --frames 41 --steps 2 --backend reference --pattern adaptive --density 0.25"


def test_the_picture_shows_what_the_pixel_kept_and_the_video_is_unchanged(cli, monkeypatch):
    draw, drawn = figures.draw_over_frames, []
    monkeypatch.setattr(figures, "draw_over_frames", lambda *parts: drawn.append(parts[1]) or draw(*parts))
    plain, watched = cli(RUN, "--warmup-density 0.5"), cli(RUN, "--warmup-density 0.5 --query 170,20,18")
    assert np.array_equal(plain.frames, watched.frames)
    assert plain.out.partition("  time  ")[0] == watched.out.partition("  time  ")[0]
    assert "Wrote output-2-query.png" in watched.out and Image.open("output-2-query.png").width > 800
    (shares,) = drawn
    assert sorted(shares) == [0, 4, 8, 12, 16, 18, 24, 28, 32, 36, 40]
    assert sum(share.sum() for share in shares.values()) == pytest.approx(2 * 128 + 32)  # of 11 x 96 tokens
    assert shares[18][1, 10] > 0.6 > shares[18][7, 0]


def test_under_a_tolerance_the_pictures_show_what_the_heads_ran(cli, monkeypatch):
    draw, drawn = figures.draw_over_frames, []
    monkeypatch.setattr(figures, "draw_over_frames", lambda *parts: drawn.append(parts[1]) or draw(*parts))
    size = "--height 128 --width 128 --frames 45 --steps 1 --dense-steps 0 --backend reference"
    result = cli("generate --tolerance 0.05 --query 60,60,20 --choices", size)
    assert "Wrote output-choices.png" in result.out and Image.open("output-choices.png").width > 400
    density = float(re.search(r"density ([\d.]+), adaptive, tolerance 0.05", result.out)[1])
    assert density < 0.9 and np.mean(list(drawn[0].values())) == pytest.approx(density, abs=0.05)


def test_a_run_with_no_sparse_call_says_that_it_has_no_picture(cli):
    result = cli(RUN, "--dense-steps 1.0 --query 0,0,0")
    assert result.status == 0 and "no picture" in result.err and not Path("output-query.png").exists()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"{RUN} --query 192,0,0", "lies outside the video"),
        (f"{RUN} --query 1,2", "X,Y,FRAME"),
        (f"{RUN} --query 0,0,0 --compile", "leave out --compile"),
        (f"{RUN} --query 0,0,0 --prompt-file prompts.txt", "one video"),
        ("generate --pattern radial --query 0,0,0", "use mask --query"),
        (f"{RUN} --choices", "give --quality or --tolerance"),
        ("generate --choices --prompt-file prompts.txt", "--choices works on one video"),
        ("mask --pattern adaptive", "generate --query"),
    ],
)
def test_refusals(cli, command, cause):
    cli(command).assert_refused(cause)
