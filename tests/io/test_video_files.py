"""Writing videos, and reading the images and videos that a generation starts from."""

import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image, ImageCms

from radial_attn import InputError, RadialError
from radial_attn.io.image import fill, read_image
from radial_attn.io.video_reader import Video
from radial_attn.io.video_writer import ENCODER_FLAGS, Sound, check_video_output, write_video
from tests.generation.clips import sound_of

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
    video = Video.open(tmp_path / name)
    assert video.fps == 10 and [path.name for path in tmp_path.iterdir()] == [name]
    assert np.abs(video.read(100, 10).astype(int) - FRAMES).max() <= 4


PATCHES = np.uint8([[0, 255, 0], [200, 40, 40], [40, 60, 160], [128, 128, 128], [60, 60, 60]])


def patches(height=32, width=160, colours=PATCHES):
    return np.broadcast_to(colours.repeat(width // len(colours), 0), (3, height, width, 3))


def centres(frames):
    _, height, width, _ = frames.shape
    return frames[0, height // 2, width // 10 :: width // 5].astype(int)


def ffmpeg(*words, frames=None):
    source = () if frames is None else f"-f rawvideo -pix_fmt rgb24 -s {frames.shape[2]}x{frames.shape[1]} -i -".split()
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", *source, *map(str, words)]
    return subprocess.run(
        command, input=b"" if frames is None else frames.tobytes(), check=True, stdout=subprocess.PIPE
    ).stdout


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv", ".webm"])
def test_output_is_bt709_and_says_so(tmp_path, suffix):
    write_video(patches(720, 1280), path := tmp_path / f"a{suffix}", 16)
    assert "(tv, bt709" in next(imageio_ffmpeg.read_frames(str(path)))["pix_fmt"]
    planes = ffmpeg("-i", path, "-frames:v", 1, "-f", "rawvideo", "-")
    luma = np.frombuffer(planes, np.uint8)[128:1280:256]
    assert np.abs(luma - (16 + 219 / 255 * PATCHES @ [0.2126, 0.7152, 0.0722])).max() <= 2


@pytest.mark.parametrize("size", [(32, 160), (720, 1280)])
def test_an_untagged_video_has_the_matrix_that_players_take_for_its_size(tmp_path, size):
    matrix = "bt709" if size[0] > 576 else "bt601"
    filters = f"scale=out_color_matrix={matrix},format=yuv420p,setparams=colorspace=unknown"
    ffmpeg("-vf", filters, tmp_path / "a.mp4", frames=patches(*size))
    assert np.abs(centres(Video.open(tmp_path / "a.mp4").read(1, 25)) - PATCHES).max() <= 4


@pytest.mark.parametrize(
    ("transfer", "primaries", "matrix"),
    [("arib-std-b67", "bt2020", "bt2020nc"), ("smpte2084", "bt2020", "bt2020nc"), ("bt709", "smpte432", "bt709")],
    ids=["hlg", "pq", "display-p3"],
)
def test_hdr_and_wide_gamut_video_has_the_colours_of_the_scene(tmp_path, transfer, primaries, matrix):
    colours = np.uint8([[30, 140, 30], [150, 40, 40], [40, 60, 150], [128, 128, 128], [60, 60, 60]])
    to = f"transfer={transfer}:primaries={primaries}:matrix={matrix}:range=tv:npl=203"
    filters = f"format=gbrp,zscale=transferin=bt709:primariesin=bt709:{to},format=yuv420p10le"
    ffmpeg("-vf", filters, "-crf", 5, tmp_path / "a.mp4", frames=patches(colours=colours))
    video = Video.open(tmp_path / "a.mp4")
    assert np.abs(centres(video.read(1, 25)) - colours).max() <= 6
    assert np.abs(centres(replace(video, corrections=()).read(1, 25)) - colours).max() > 20


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("a.mov", "-c:v prores_ks -profile:v 4444 -pix_fmt yuva444p10le"),
        ("a.mov", "-c:v qtrle"),
        ("a.webm", "-c:v libvpx-vp9 -lossless 1 -pix_fmt yuva420p"),
        ("a.webm", "-c:v libvpx -b:v 5M -auto-alt-ref 0 -pix_fmt yuva420p"),
        ("a.mkv", "-c:v ffv1 -pix_fmt gbrap16le"),
        ("a.apng", "-c:v apng"),
    ],
)
def test_a_transparent_video_goes_on_white_as_its_picture_does(tmp_path, name, flags):
    colours = np.uint8([[0, 0, 0, 0], [200, 40, 40, 0], [40, 60, 160, 128], [0, 0, 0, 64], [60, 160, 60, 255]])
    Image.fromarray(np.tile(colours.repeat(32, 0), (32, 1, 1))).save(tmp_path / "a.png")
    ffmpeg("-loop", 1, "-i", tmp_path / "a.png", "-frames:v", 3, *flags.split(), tmp_path / name)
    picture, video = centres(np.asarray(read_image(tmp_path / "a.png"))[None]), Video.open(tmp_path / name)
    for frames in (video.read(9, 25), video.read(9, 25, (16, 80))):
        assert len(frames) == 3 and np.abs(centres(frames[-1:]) - picture).max() <= 4


def test_a_transparent_hdr_video_goes_on_white_too(tmp_path):
    Image.new("RGBA", (160, 32)).save(tmp_path / "a.png")
    tags = "format=yuva444p10le,setparams=colorspace=bt2020nc:color_primaries=bt2020:color_trc=arib-std-b67"
    ffmpeg("-i", tmp_path / "a.png", "-vf", tags, "-c:v", "prores_ks", tmp_path / "a.mov")
    assert Video.open(tmp_path / "a.mov").read(1, 25).min() >= 254


def test_a_variable_frame_rate_keeps_its_timing(generate):
    # Brightness counts time over 4 s. The first 2 s have 20 frames a second, and the rest 4.
    frames = np.broadcast_to(np.arange(0, 240, 3, dtype=np.uint8)[:, None, None, None], (80, 32, 32, 3))
    filters = "setpts=N/20/TB,select='lt(t,2)+not(mod(n,5))'"
    ffmpeg(
        "-vf", filters, "-fps_mode", "vfr", "-enc_time_base", "1/1000", "-pix_fmt", "yuv420p", "a.mp4", frames=frames
    )
    video = Video.open(Path("a.mp4"))
    read = video.read(999, video.fps)
    assert len(read) / video.fps == pytest.approx(4, abs=0.3)
    assert np.abs(read.mean((1, 2, 3)) / 60 - np.arange(len(read)) / video.fps).max() < 0.3
    assert len(generate("--video a.mp4 --fps 4", size="--height 32").frames) == 13


def test_a_video_is_upright_with_square_pixels(tmp_path):
    ffmpeg("-vf", "scale=80:32,setsar=2", "-pix_fmt", "yuv420p", tmp_path / "a.mp4", frames=patches())
    ffmpeg("-display_rotation", 90, "-i", tmp_path / "a.mp4", "-c", "copy", tmp_path / "b.mp4")
    wide, turned = (Video.open(tmp_path / name).read(1, 25) for name in ("a.mp4", "b.mp4"))
    assert wide.shape == (1, 32, 160, 3) and np.abs(centres(wide) - PATCHES).max() <= 6
    assert turned.shape[1] == 5 * turned.shape[2]
    assert np.abs(centres(np.rot90(turned, -1, (1, 2))) - PATCHES).max() <= 8


def test_an_ordinary_video_is_read_to_the_bit_as_ffmpeg_decodes_it():
    """A batch's file names come from these bytes."""
    path = Path(__file__).parents[1] / "data" / "clips_v1" / "1.mp4"
    assert Video.open(path).read(99, 24).tobytes() == ffmpeg("-i", path, "-pix_fmt", "rgb24", "-f", "rawvideo", "-")


@pytest.mark.parametrize("damage", [lambda data: data[:9000], lambda data: data[:9000] + bytes(4000) + data[13000:]])
def test_a_video_that_is_cut_or_zeroed_is_refused(tmp_path, damage):
    write_video(np.random.default_rng(0).integers(0, 256, (20, 32, 48, 3), np.uint8), path := tmp_path / "a.mp4", 10)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match="cannot read"):
        Video.open(path).read(20, 10)


def test_a_failed_export_keeps_the_old_file_and_the_frames(tmp_path, failing_ffmpeg):
    (tmp_path / "old.mp4").write_bytes(b"precious")
    with pytest.raises(RadialError, match="No space left") as failure:
        write_video(FRAMES, tmp_path / "old.mp4", 16)
    assert assert_nothing_is_lost(tmp_path) in str(failure.value)


@pytest.mark.parametrize(("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_an_interrupted_export_keeps_the_old_file_and_the_frames(tmp_path, monkeypatch, caplog, number, ending):
    wait = subprocess.Popen.wait

    def encode_then_interrupt(process):
        monkeypatch.undo()
        wait(process)
        signal.default_int_handler(number, None) if number == signal.SIGINT else signal.raise_signal(number)

    (tmp_path / "old.mp4").write_bytes(b"precious")
    imageio_ffmpeg.get_ffmpeg_exe()  # the first call runs a process of its own
    monkeypatch.setattr(subprocess.Popen, "wait", encode_then_interrupt)
    with pytest.raises(ending):
        write_video(FRAMES, tmp_path / "old.mp4", 16)
    assert assert_nothing_is_lost(tmp_path) in caplog.text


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


def test_a_float_tiff_runs_from_black_at_0_to_white_at_1(tmp_path):
    Image.new("F", (4, 4), 0.4).save(tmp_path / "a.tiff")
    assert read_image(tmp_path / "a.tiff").getpixel((0, 0)) == (102,) * 3
    Image.new("F", (4, 4), 102).save(tmp_path / "a.tiff")
    with pytest.raises(InputError, match="run to 102, where white is 1"):
        read_image(tmp_path / "a.tiff")


def test_a_pictures_colour_profile_is_applied(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"gXYZ", b"rXYZ").replace(b"????", b"gXYZ")  # red is green
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "GRB ".encode("utf-16-be"))
    picture = Image.new("RGBA", (4, 4), (200, 40, 90, 255))
    picture.putpixel((1, 1), (0, 0, 0, 0))
    for profile, seen in ((srgb, (200, 40, 90)), (swapped, (40, 200, 90))):
        picture.save(tmp_path / "a.png", icc_profile=profile)
        read = read_image(tmp_path / "a.png")
        assert np.abs(np.subtract(read.getpixel((0, 0)), seen)).max() <= 1 and read.getpixel((1, 1)) == (255,) * 3
    picture.save(tmp_path / "a.png", icc_profile=b"junk")
    with pytest.warns(UserWarning, match="profile .* is unusable"):
        assert read_image(tmp_path / "a.png").getpixel((0, 0)) == (200, 40, 90)


def test_an_image_is_cropped_and_not_stretched():
    image = Image.new("L", (90, 30), 0)
    image.paste(255, (20, 0, 70, 30))
    assert np.array_equal(fill(image, 16, 16), np.full((16, 16), 255))


@pytest.mark.parametrize("read", [read_image, Video.open])
def test_missing_and_damaged_media_are_refused(tmp_path, read):
    with pytest.raises(InputError, match="no such file"):
        read(tmp_path / "media")
    (tmp_path / "media").write_bytes(b"not a picture")
    with pytest.raises(InputError, match="cannot read"):
        read(tmp_path / "media")


def tone(seconds=1.0, rate=24_000):
    """440 Hz on the left, and silence on the right."""
    left = 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(seconds * rate)) / rate)
    return Sound(np.stack([left, 0 * left], axis=1), rate)


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv", ".webm"])
def test_sound_keeps_its_pitch_and_its_side_and_costs_no_frame(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    write_video(np.zeros((12, 16, 16, 3), np.uint8), path, 8, tone())
    heard = sound_of(path, 24_000)[:24_000]
    assert np.abs(np.fft.rfft(heard[:, 0], 24_000)).argmax() == 440 and len(Video.open(path).read(99, 8)) == 12
    assert heard.std(axis=0) == pytest.approx([0.35, 0], abs=0.03)


def test_a_gif_warns_that_it_holds_no_sound(tmp_path):
    with pytest.warns(UserWarning, match="holds no sound"):
        check_video_output(tmp_path / "a.gif", 8, has_sound=True)


def test_a_failed_export_keeps_the_sound_too(tmp_path, monkeypatch):
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", str(tmp_path / "absent"))
    with pytest.raises(RadialError, match="and the sound in a"):
        write_video(np.zeros((3, 16, 16, 3), np.uint8), tmp_path / "a.mp4", 8, tone())
    monkeypatch.delenv("IMAGEIO_FFMPEG_EXE")
    np.testing.assert_allclose(sound_of(next(tmp_path.glob("*.wav")), 24_000), tone().samples, atol=1e-4)
