"""Encoded clips and texts, and the teacher's steps. A file's name hashes all that affects it, so none goes stale."""

import hashlib
from pathlib import Path

import torch
from torch import Tensor

from radial_attn.errors import InputError
from radial_attn.io.tensor_files import read_record, read_tensors, write_tensors
from radial_attn.training.clips import Clip
from radial_attn.training.job import TrainingJob

CACHE_VERSION = 2  # Version 1 had no checksums, and may hold a broken tokenizer's text; it is made again.
_AGAIN = "run the same command again, which makes it afresh"
TEXT_COMPONENTS = ("tokenizer", "tokenizer_2", "text_encoder", "text_encoder_2")


class Cache:
    def __init__(self, job: TrainingJob) -> None:
        self.folder = job.options.cache or job.options.output / "cache"
        self._text = job.fingerprint(*TEXT_COMPONENTS), job.checkpoint.pipeline_class, job.placement.dtype

    def text(self, caption: str) -> Path:
        return self.path("text", *self._text, caption)

    def has(self, path: Path) -> bool:
        """A damaged file counts as missing, and is made again."""
        try:
            return read_record(path, CACHE_VERSION, "cached file", _AGAIN) is not None and bool(self.read(path))
        except InputError:
            return False

    def put(self, path: Path, tensors: dict[str, Tensor]) -> None:
        write_tensors(path, tensors, CACHE_VERSION, {})

    def read(self, path: Path) -> dict[str, Tensor]:
        return read_tensors(path, "cached file", _AGAIN)

    def path(self, kind: str, *key: object) -> Path:
        digest = hashlib.sha256(repr((CACHE_VERSION, *key)).encode()).hexdigest()[:32]
        return self.folder / f"{kind}-{digest}.safetensors"


class ClipCache(Cache):
    """It also knows how the VAE encodes the clips of `finetune`."""

    def __init__(self, job: TrainingJob, tile_vae: bool | None) -> None:
        super().__init__(job)
        loading = job.checkpoint.family.loading
        self.tile_vae = loading.tile_vae if tile_vae is None else tile_vae
        self.vae_dtype = torch.float32 if "vae" in loading.float32 else job.placement.dtype
        self._video = job.fingerprint("vae"), job.size, job.record.fps, self.tile_vae, self.vae_dtype

    def latents(self, digest: str) -> Path:
        return self.path("latents", *self._video, digest)

    def load(self, clip: Clip) -> tuple[Tensor, dict[str, Tensor]]:
        """A clip's latents, and the transformer's keywords for its caption."""
        return self.read(self.latents(clip.digest))["latents"], self.read(self.text(clip.caption))
