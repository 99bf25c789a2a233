"""Checking every clip before any work is done, and holding some out for validation."""

import hashlib
import logging
import warnings
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from radial_attn.errors import InputError
from radial_attn.generation.ranks import Ranks
from radial_attn.training.cache import ClipCache
from radial_attn.training.clips import Clip, caption_of, check_video, digest_of, find_videos
from radial_attn.training.job import TrainingJob

logger = logging.getLogger(__name__)
_MOST_HELD_OUT = 4


@dataclass(frozen=True)
class Dataset:
    """Clips are in the order of their digests, so that renaming one changes nothing."""

    training: list[Clip]
    held_out: list[Clip]

    def identity(self) -> dict[str, object]:
        contents = [(clip.digest, clip.caption) for clip in self.held_out + self.training]
        return {"clips": hashlib.sha256(repr(contents).encode()).hexdigest(), "held_out": len(self.held_out)}


def read_dataset(folder: Path, job: TrainingJob, cache: ClipCache, ranks: Ranks) -> Dataset:
    clips = sorted(_checked_clips(folder, job, cache, ranks), key=lambda clip: (clip.digest, clip.caption))
    videos = list(dict.fromkeys(clip.digest for clip in clips))  # a copy of a held-out clip must not be trained on
    aside = set(videos[: held_out_count(job.options.held_out, len(videos), "clips")])
    return Dataset([c for c in clips if c.digest not in aside], [c for c in clips if c.digest in aside])


def held_out_count(asked: int | None, total: int, things: str) -> int:
    count = min(max(total // 10, 1), _MOST_HELD_OUT, total - 1) if asked is None else asked
    if count >= total:
        raise InputError(f"--held-out {count} leaves none of the {total} different {things} to train on; lower it")
    return count


def _checked_clips(folder: Path, job: TrainingJob, cache: ClipCache, ranks: Ranks) -> list[Clip]:
    """Report every unusable clip at once, so that the user can fix them all before the next run."""
    videos = find_videos(folder)
    clips, faults, slow = [], [], []
    quiet = None if ranks.leads else True  # None shows the bar on a terminal only
    for video, source in tqdm(videos.items(), "Checking", unit="clip", leave=False, disable=quiet):
        caption = digest = None
        try:
            caption = caption_of(video, source)
        except InputError as error:
            faults.append(str(error))
        try:
            found = digest_of(video)
            rate = None if cache.has(cache.latents(found)) else check_video(video, job.record)
            slow += [video] if rate and rate < 0.9 * job.record.fps else []
            digest = found
        except InputError as error:
            faults.append(str(error))
        if caption and digest:
            clips.append(Clip(video, digest, caption))
    if len(faults) == 1:
        raise InputError(faults[0])
    if faults:
        for fault in faults if ranks.leads else ():
            logger.error("%s", fault)
        raise InputError(f"{len(videos) - len(clips)} of the {len(videos)} clips cannot be used; nothing was trained")
    if slow:
        others = f" and {len(slow) - 1} more" if slow[1:] else ""
        warnings.warn(
            f"frames are repeated to reach {job.record.fps:g} a second in {str(slow[0])!r}{others}, which teaches "
            "jerky motion; see --fps",
            stacklevel=2,
        )
    return clips
