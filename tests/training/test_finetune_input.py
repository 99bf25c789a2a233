"""The clips, captions and flags that `finetune` takes, and those that it names before any work."""

import shutil
import subprocess
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from filelock import FileLock

from radial_attn import InputError
from radial_attn.generation.loading.lora.record import LoraRecord
from radial_attn.io.prompts import read_caption
from radial_attn.io.video_writer import write_video
from radial_attn.training.clips import caption_of, decode, find_videos

CAPTION = 'A café, "open" late. It rains.'


def test_every_bad_clip_and_caption_is_named_at_once(finetune):
    clips = Path("clips")
    write_video(np.zeros((3, 16, 16, 3), np.uint8), clips / "short.mp4", 16)
    (clips / "junk.mov").write_text("not a video")
    (clips / "cut.mp4").write_bytes((clips / "0.mp4").read_bytes()[:1800])
    (clips / "link.mp4").symlink_to("absent.mp4")
    for name in ("short", "junk", "cut", "link"):
        (clips / f"{name}.txt").write_text("a caption")
    (clips / "1.txt").unlink()
    (clips / "2.txt").write_text(" \n")
    result = finetune()
    *faults, summary = result.err.splitlines()
    causes = ("1.mp4' has no caption", "2.txt': it is empty", "read 'clips/cut", "read 'clips/junk", "link", "3 frames")
    assert [cause in fault for cause, fault in zip(causes, faults, strict=True)] == [True] * 6, faults
    assert result.status == 1 and "6 of the 7 clips" in summary and not Path("lora").exists()


def test_awkward_names_copies_and_stray_files(finetune):
    Path("clips/more").mkdir()
    for number in "012":
        shutil.copy(f"clips/{number}.mp4", f"clips/more/-a:b %d 猫.{number}.MP4")
        Path(f"clips/more/-a:b %d 猫.{number}.TXT").write_text("a copy")
    for name in ("._0.mp4", "Thumbs.db", "notes.txt"):
        Path("clips", name).write_text("x")
    result = finetune("--steps 1 --fps 48")
    assert result.status == 0 and "4 to train on, 2 held out" in result.err
    assert "no video goes with 'clips/notes.txt'" in result.err and "frames are repeated" in result.err


def captions_in(folder):
    return {video.relative_to(folder).as_posix(): caption_of(video, at) for video, at in find_videos(folder).items()}


def test_clips_in_a_linked_folder_are_used_once_whatever_the_loops(finetune):
    Path("set").mkdir()
    Path("set/linked").symlink_to(Path("clips").absolute())
    Path("clips/back").symlink_to(Path("set").absolute())
    assert list(captions_in(Path("set"))) == ["linked/0.mp4", "linked/1.mp4", "linked/2.mp4"]
    assert "2 to train on, 1 held out" in finetune("--steps 1", clips="set").err


QUOTED = CAPTION.replace('"', '""').replace(". ", ".\n")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "files",
    [
        {"metadata.csv": f'video,prompt\na.mp4,"{QUOTED}"\nmore/b.mp4,a dog\n'},
        {"metadata.csv": f'\ufeffClips;;\r\n\r\nid;Text;File Name\r\n1;"{QUOTED}";./a.mp4\n;;\n2;a dog;more\\b.mp4'},
        {"metadata.csv": f'video,prompt\na.mp4,"{QUOTED}"', "more/metadata.csv": "file_name\tcaption\nb.mp4\ta dog"},
        {"metadata.csv": f'"video" , "prompt"\n"a.mp4" , "{QUOTED}" \n"more/b.mp4" , "a dog" \n'},
        {"videos.txt": "more/b.mp4\na.mp4\n", "prompt.txt": f"a dog\n{CAPTION}\n"},
        {"videos.txt": "a.mp4\nmore/b.mp4", "prompts.txt": f"{CAPTION}\na cat", "more/b.txt": "a dog"},
    ],
)
def test_captions_in_one_list(tmp_path, files):
    (tmp_path / "more").mkdir()
    for name, text in {"a.mp4": "", "more/b.mp4": "", **files}.items():
        (tmp_path / name).write_bytes(text.encode())
    assert captions_in(tmp_path) == {"a.mp4": CAPTION, "more/b.mp4": "a dog"}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"metadata.csv": "video,prompt\na.mp4,a cat, asleep"}, "line 2 has more cells"),
        ({"metadata.csv": "video,prompt\na.mp4,a cat\na.mp4,a dog"}, "line 3 .* a second caption"),
        ({"metadata.csv": "video,prompt\na.mp4"}, "has no caption"),
        ({"metadata.csv": 'video,prompt\na.mp4,"Go" or "stop"'}, "a quote on line 2 does not wrap"),
        ({"metadata.csv": 'video,prompt\na.mp4,"A fox'}, "a quote on line 2 does not wrap"),
        ({"metadata.csv": 'video,prompt\na.mp4,"A fox\nb.mp4,A 27"', "b.mp4": ""}, "quote on line 2 takes 'b.mp4'"),
        ({"metadata.csv": 'prompt,video\n"A fox,a.mp4\nA 27",b.mp4'}, "quote on line 2 takes 'a.mp4'"),
        ({"metadata.csv": "a.mp4,a cat"}, "add such a header"),
        ({"videos.txt": "a.mp4", "prompt.txt": "a cat\na dog"}, "lists 1 videos and 'prompt.txt' 2 captions"),
    ],
)
def test_an_ambiguous_list_is_refused(tmp_path, files, cause):
    for name, text in {"a.mp4": "", **files}.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        captions_in(tmp_path)


def test_a_run_is_the_same_with_its_captions_in_a_table(finetune):
    finetune()
    rows = [f"{path.stem}.mp4,{path.read_text()}\n" for path in Path("clips").glob("*.txt")]
    Path("clips/metadata.csv").write_text("".join(["video,prompt\n", *rows]))
    for path in Path("clips").glob("*.txt"):
        path.unlink()
    assert "from step 2" in finetune("--steps 3").err


@pytest.mark.parametrize("squeeze", ["null", "scale=32:32,setsar=3"])
def test_a_clip_is_resampled_in_time_and_cropped_not_stretched(tmp_path, squeeze):
    frames = np.zeros((12, 32, 96, 3), np.uint8)
    frames[:, :, 24:72] = 20 * np.arange(12)[:, None, None, None]
    write_video(frames, tmp_path / "a.mp4", 32)
    command = imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", "-i", "a.mp4", "-vf", squeeze, "b.mp4"
    subprocess.run(command, cwd=tmp_path, check=True)
    read = decode(tmp_path / "b.mp4", LoraRecord(None, 16, 16, 5, 16, 1, None)).reshape(5, -1).astype(int)
    assert np.ptp(read, axis=1).max() < 16 and np.allclose(np.diff(read.mean(1)), 40, atol=5)


@pytest.mark.parametrize(
    "data",
    [
        CAPTION.encode("utf-8-sig") + b"\r\n\r\n",
        CAPTION.encode("utf-16"),
        CAPTION.replace(". ", ".\r\n  ").encode(),
        CAPTION.replace("é", "e\u0301").encode(),
        ('"' + CAPTION.replace('"', '""').replace(". ", ".\n") + '"\n').encode(),
    ],
)
def test_a_caption_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "a.txt").write_bytes(data)
    assert read_caption(tmp_path / "a.txt") == CAPTION


def test_a_caption_in_a_legacy_code_page_is_refused(tmp_path):
    (tmp_path / "a.txt").write_bytes(CAPTION.encode("cp1252"))
    with pytest.raises(InputError, match="save the text as UTF-8"):
        read_caption(tmp_path / "a.txt")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--steps 0", "--steps must be"),
        ("--learning-rate nan", "--learning-rate must be"),
        ("--height 40", "multiples of 16"),
        ("--frames 40001", "positions for at most"),
        ("--backend int8", "no gradients"),
        ("--dtype float16", "bfloat16"),
        ("--expert 1", "one transformer"),
        ("--held-out 3", "leaves none"),
        ("--output clips/0.txt", "cannot make the folder"),
    ],
)
def test_a_bad_flag_is_refused(finetune, flags, cause):
    finetune(flags).assert_refused(cause)
    assert not Path("lora").exists()


def test_a_wrong_model_or_folder_and_a_second_run_are_refused(finetune):
    finetune(model="wan_vace").assert_refused("text-to-video HunyuanVideo and Wan")
    finetune(clips="absent").assert_refused("no folder")
    Path("lora/state").mkdir(parents=True)
    finetune(clips="lora").assert_refused("holds no videos")
    with FileLock("lora/state/lock"):
        finetune().assert_refused("another run")
