import functools
from dataclasses import dataclass

import huggingface_hub.constants
import numpy as np
import pytest
from PIL import Image

from radial_attn.cli import generation, main
from radial_attn.cli.video_out import write_video


@dataclass
class Result:
    """A finished command, with the pipelines that it loaded and the frames that it handed to the encoder."""

    status: int
    out: str
    err: str
    pipes: list
    videos: list

    @property
    def frames(self):
        assert self.status == 0, self.err
        (frames,) = self.videos
        return frames

    def assert_refused(self, cause):
        assert self.status != 0 and not self.pipes and not self.out
        assert self.err.startswith("error: ") and self.err.count("\n") == 1, self.err
        assert cause in self.err


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run a command in this process, in an empty folder. Strings are split at spaces; lists and paths are not."""
    monkeypatch.chdir(tmp_path)
    load, pipes, videos = generation.load_pipeline, [], []
    monkeypatch.setattr(generation, "load_pipeline", lambda job: pipes.append(load(job)) or pipes[-1])
    monkeypatch.setattr(
        generation, "write_video", lambda frames, *to: videos.append(frames) or write_video(frames, *to)
    )

    def run(*parts):
        words = [
            part.split() if isinstance(part, str) else part if isinstance(part, list) else [part] for part in parts
        ]
        pipes.clear()
        videos.clear()
        capsys.readouterr()
        status = main([str(word) for part in words for word in part])
        return Result(status, *capsys.readouterr(), list(pipes), list(videos))

    return run


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a pipeline from `tests.tiny`, by its builder's name."""
    from tests import tiny

    @functools.cache
    def folder(name, **config):
        path = tmp_path_factory.mktemp(name)
        getattr(tiny, name)(**config).save_pretrained(path)
        return path

    return folder


@pytest.fixture
def generate(cli, saved):
    """`generate` on a tiny model at a tiny size. Later flags replace these."""

    def run(*flags, model="wan", prompt="--prompt cat", size="--height 32 --width 32 --frames 5"):
        folder = saved(model) if isinstance(model, str) else model
        return cli("generate --device cpu --backend reference --steps 2 --model", folder, prompt, size, *flags)

    return run


@pytest.fixture
def media(tmp_path):
    """Two 64x128 pictures and a clip of 11 such frames, in the working folder."""
    noise = np.random.default_rng(0).integers(0, 256, (11, 64, 128, 3), dtype=np.uint8)
    Image.fromarray(noise[0]).save(tmp_path / "a.png")
    Image.fromarray(noise[1] // 4).save(tmp_path / "b.png")
    write_video(noise, tmp_path / "clip.mp4", 12)
