"""Writing videos, and reading the images and videos that a generation starts from."""

import signal
import subprocess

import numpy as np
import pytest
from PIL import Image

from radial_attn import InputError, RadialError
from radial_attn.cli.media import fill, read_image, read_video
from radial_attn.cli.video_out import ENCODER_FLAGS, check_video_output, write_video

FRAMES = np.broadcast_to(np.arange(5, dtype=np.uint8)[:, None, None, None] * np.uint8([50, 20, 0]), (5, 24, 40, 3))


@pytest.fixture
def failing_ffmpeg(tmp_path_factory, monkeypatch):
    """An encoder that takes every frame and then runs out of disk."""
    script = tmp_path_factory.mktemp("bin") / "ffmpeg"
    script.write_text('#!/bin/sh\nfor last; do :; done\ncat >"${last#file:}"\necho "No space left" >&2\nexit 1\n')
    script.chmod(0o755)
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", str(script))


def assert_nothing_is_lost(folder):
    (rescued,) = folder.glob("*.npy")
    assert np.array_equal(np.load(rescued), FRAMES)
    assert (folder / "old.mp4").read_bytes() == b"precious"
    assert len(list(folder.iterdir())) == 2
    return str(rescued)


@pytest.mark.parametrize("name", [*(f"clip{suffix}" for suffix in ENCODER_FLAGS), "-y 猫 %03d: $(x).MP4"])
def test_a_video_reads_back(tmp_path, name):
    check_video_output(tmp_path / name, 10)
    write_video(FRAMES, tmp_path / name, 10)
    frames, fps = read_video(tmp_path / name, 100)
    assert fps == 10 and [path.name for path in tmp_path.iterdir()] == [name]
    assert np.abs(np.stack(frames).astype(int) - FRAMES).max() <= 4


def test_a_failed_export_keeps_the_old_file_and_the_frames(tmp_path, failing_ffmpeg):
    (tmp_path / "old.mp4").write_bytes(b"precious")
    with pytest.raises(RadialError, match="No space left") as failure:
        write_video(FRAMES, tmp_path / "old.mp4", 16)
    assert assert_nothing_is_lost(tmp_path) in str(failure.value)


@pytest.mark.parametrize(("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_an_interrupted_export_keeps_the_old_file_and_the_frames(tmp_path, monkeypatch, capsys, number, ending):
    encode = subprocess.run

    def encode_then_interrupt(*args, **kwargs):
        encode(*args, **kwargs)
        signal.default_int_handler(number, None) if number == signal.SIGINT else signal.raise_signal(number)

    (tmp_path / "old.mp4").write_bytes(b"precious")
    monkeypatch.setattr(subprocess, "run", encode_then_interrupt)
    with pytest.raises(ending):
        write_video(FRAMES, tmp_path / "old.mp4", 16)
    assert assert_nothing_is_lost(tmp_path) in capsys.readouterr().err


def test_frames_go_elsewhere_when_the_folder_has_gone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RadialError, match="frames are safe"):
        write_video(FRAMES, tmp_path / "unmounted" / "clip.mp4", 16)
    assert np.array_equal(np.load(next(tmp_path.glob("clip-frames-*.npy"))), FRAMES)


def test_a_broken_encoder_is_found_early(tmp_path, failing_ffmpeg):
    with pytest.raises(InputError, match="IMAGEIO_FFMPEG_EXE"):
        check_video_output(tmp_path / "clip.mp4", 16)


def test_a_phone_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # orientation
    Image.new("RGB", (40, 20)).save(tmp_path / "photo.jpg", exif=exif)
    assert read_image(tmp_path / "photo.jpg").size == (20, 40)


@pytest.mark.parametrize(
    ("mode", "stored", "seen"), [("RGBA", (9, 9, 9, 0), 255), ("L", 70, 70), ("I;16", 128 * 257, 128)]
)
def test_an_image_has_the_colours_that_a_viewer_shows(tmp_path, mode, stored, seen):
    Image.new(mode, (4, 4), stored).save(tmp_path / "image.png")
    assert read_image(tmp_path / "image.png").getpixel((0, 0)) == (seen,) * 3


def test_an_image_is_cropped_and_not_stretched():
    image = Image.new("L", (90, 30), 0)
    image.paste(255, (20, 0, 70, 30))
    assert np.array_equal(fill(image, 16, 16), np.full((16, 16), 255))


@pytest.mark.parametrize("read", [read_image, lambda path: read_video(path, 5)])
def test_missing_and_damaged_media_are_refused(tmp_path, read):
    with pytest.raises(InputError, match="no such file"):
        read(tmp_path / "media")
    (tmp_path / "media").write_bytes(b"not a picture")
    with pytest.raises(InputError, match="cannot read"):
        read(tmp_path / "media")
