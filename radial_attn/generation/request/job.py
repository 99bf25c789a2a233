"""`Job`: the flags with their defaults filled in, checked against the model before any weights load."""

import hashlib
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from PIL.Image import Image, fromarray

from radial_attn.adapters.diffusers.sharding import shard_plan_of
from radial_attn.errors import InputError
from radial_attn.families import Preset
from radial_attn.generation.loading.checkpoint import Checkpoint, open_model
from radial_attn.generation.loading.empty_models import empty_model
from radial_attn.generation.loading.lora.adapter import Lora
from radial_attn.generation.loading.lora.record import LoraRecord
from radial_attn.generation.loading.lora.scales import CONFIG_FILES
from radial_attn.generation.loading.lora.sources import FLAGS, given_loras
from radial_attn.generation.loading.modular import check_limits, is_modular
from radial_attn.generation.loading.weights.sources import given_files, with_given_experts
from radial_attn.generation.options import Options
from radial_attn.generation.ranks import Ranks
from radial_attn.generation.request.placement import Placement, choose_placement
from radial_attn.generation.request.sampling import sampling_arguments
from radial_attn.generation.request.savings import Savings
from radial_attn.generation.request.schedule import Schedule
from radial_attn.generation.request.sizes import check_size, picture_size, whole_latent_frames
from radial_attn.generation.request.step_cache import check_step_cache
from radial_attn.generation.request.task import Task, choose_task
from radial_attn.generation.request.trained import as_trained
from radial_attn.grid import TokenGrid
from radial_attn.io.files import file_sha256
from radial_attn.io.image import fill, read_image
from radial_attn.io.video_reader import Video
from radial_attn.layout.block_layout import BlockLayout
from radial_attn.masks import RADIAL
from radial_attn.masks.support import parallel_uses
from radial_attn.parallel.ring import check_ring_degree
from radial_attn.runtime import Settings


@dataclass(frozen=True)
class AttentionWork:
    """What decides a job's attention kernels. `is_padded` says whether the calls come with a padding mask."""

    settings: Settings
    placement: Placement
    grid: TokenGrid
    head_dim: int
    is_padded: bool


@dataclass(frozen=True)
class Job:
    """Everything about a video but its prompt and seed.

    Attributes:
        arguments: Plain keywords of the pipeline's call.
        media: Its keywords that hold a picture or a list of them.
        guider: Changes to the guider, in pipelines that keep guidance there.
    """

    checkpoint: Checkpoint
    task: Task
    placement: Placement
    settings: Settings
    arguments: dict[str, Any]
    media: dict[str, Any]
    schedule: Schedule
    guider: dict[str, float]
    loras: tuple[Lora, ...]
    fps: float
    tile_vae: bool | None
    savings: Savings
    ring_degree: int
    attention: AttentionWork

    def summary(self) -> str:
        place = self.placement
        values = {**self.arguments, **self.schedule.changes, **self.guider}
        return (
            f"{self.task.pipeline_class.__name__} ({self.checkpoint.preset.name}) on {place.device}, "
            f"{place.dtype}, offload {place.offload.value}\n  "
            + ", ".join(f"{name} {value:g}" for name, value in values.items() if not isinstance(value, str))
        )

    def files(self) -> list[Path | None]:
        """Those of the model, the LoRAs and the calibration."""
        loras = (file for lora in self.loras for file in (lora.file, *map(lora.file.with_name, CONFIG_FILES)))
        calibration = self.settings.calibration
        model = (*self.checkpoint.files(), *(path for file in self.savings.files for path in file.paths))
        return [*model, *loras, None if calibration is None else Path(calibration)]

    def to_dict(self) -> dict[str, Any]:
        """What decides the look of a video, in the types that JSON has."""
        attention = self.settings.to_dict()
        del attention["compile"], attention["measure"]
        if self.settings.calibration is not None:
            attention["calibration"] = file_sha256(self.settings.calibration)
        if isinstance(layout := self.settings.pattern, BlockLayout):
            attention["pattern"] += hashlib.sha256(
                layout.indptr.numpy().tobytes() + layout.indices.numpy().tobytes()
            ).hexdigest()
        for name in ("far_field", "min_recall", "calibration", "warmup_density", "quality"):
            if not attention[name]:  # a batch's file names come from this, and must outlast the adding of settings
                del attention[name]
        if self.settings.tolerance == self.settings.level_tolerance:  # the level's name says it
            attention.pop("tolerance", None)
        return {
            "pipeline": self.task.pipeline_class.__name__,
            "arguments": self.arguments,
            "media_sha256": {name: _digest(pictures) for name, pictures in self.media.items()},
            "scheduler": self.schedule.to_dict(),
            "guider": self.guider,
            "loras": [lora.to_dict() for lora in self.loras],
            "fps": self.fps,
            "attention": attention,
            **self.savings.to_dict(),
        }


def attention_settings(given: Mapping[str, Any]) -> Settings:
    """The settings of `apply` among a command's options. The pattern `"dense"` keeps every step dense."""
    if unknown := given.keys() - {setting.name for setting in fields(Settings)}:
        raise InputError(f"there is no option {min(unknown)!r}; the options are the command's flags, with underscores")
    if isinstance(pattern := given.get("pattern"), str) and pattern == "dense":
        Settings(quality=given.get("quality"), tolerance=given.get("tolerance"))  # bad values are still refused
        given = {**given, "pattern": RADIAL, "quality": None, "tolerance": None, "dense_steps": 1.0}
    return Settings(**given)


def make_job(options: Options, ranks: Ranks, on_attention: Callable[[AttentionWork], None] = lambda work: None) -> Job:
    """Make every check on the options and the model that needs no weights. `on_attention` is called early."""
    settings = attention_settings(options.settings)
    placement = choose_placement(options.device, options.dtype, options.offload, ranks)
    checkpoint = with_given_experts(open_model(options.model), options)
    options = as_trained(options, settings, checkpoint, None)
    settings = attention_settings(options.settings)
    loras = given_loras(options, checkpoint)
    if record := _lora_record(checkpoint, loras):
        if record.is_adaptive and settings.pattern is not None and settings.is_radial:
            record = replace(record, attention=None)  # `radial` then means the model's own mask, not the LoRA's pattern
        checkpoint = replace(checkpoint, preset=record.over(checkpoint.preset))
    preset = checkpoint.preset
    ring_degree = check_ring_degree(options.ring_degree, ranks.count)
    needs_radial = ring_degree > 1 or (record is not None and record.attention is not None)
    if not (record and record.is_adaptive) and (settings.warmup_density is not None or not needs_radial):
        settings = settings.or_default_level()
    block_size = {**preset.settings, **options.settings}.get("block_size", settings.block_size)
    settings = replace(settings.filled_from(preset.settings), block_size=block_size)
    if ranks.count > 1:
        settings.check_support(*parallel_uses(ring_degree))
        shard_plan_of(checkpoint.family)
        if options.save_calibration:
            raise InputError(
                "a calibration cannot be saved under sequence parallelism; drop --save-calibration, or use one process"
            )

    frames = whole_latent_frames(options.frames or preset.frames, preset)
    pictures = {name: read_image(path) for name in ("image", "last_image") if (path := getattr(options, name))}
    clip, clip_fps = _read_clip(options, frames, preset)
    frames = len(clip) or frames
    source = clip[0] if clip else pictures.get("image")
    is_reference = source is not None and not clip and choose_task(checkpoint, options).takes("reference_images")
    shape = None if source is None or is_reference else (source.height, source.width)
    height, width = picture_size(options.height, options.width, preset, shape)
    check_size(height, width, frames, preset, settings)
    grid, is_padded = preset.grid(height, width, frames), checkpoint.family.text_padding in ("masked", "squared")
    on_attention(attention := AttentionWork(settings, placement, grid, preset.config["attention_head_dim"], is_padded))
    task = choose_task(checkpoint, options)  # this imports diffusers, which takes seconds
    placement.check_model(settings, preset)

    media: dict[str, Any] = {"video": [fill(frame, height, width) for frame in clip]} if clip else {}
    if pictures and task.takes("reference_images"):
        media["reference_images"] = [pictures["image"]]
    elif task.takes("height"):
        media |= {name: fill(image, height, width) for name, image in pictures.items()}
    else:  # the pipeline chooses the size from the picture
        media |= pictures
    fps = options.fps or clip_fps or preset.fps
    if task.pipeline_class.__name__ == "Kandinsky5I2VPipeline" and 1 < frames < 17:
        raise InputError(
            "this pipeline matches its first 13 frames' colours to the next ones; give --frames 17 or more"
        )
    if is_modular(task.pipeline_class):
        check_limits(task.pipeline_class, preset, frames, fps, placement.offload)
    arguments = {"height": height, "width": width, "num_frames": frames, "frame_rate": fps}
    arguments |= sampling_arguments(options, checkpoint, task)
    schedule = Schedule.of(options.scheduler, options.flow_shift, options.steps or preset.steps, checkpoint, task)
    if options.step_cache is not None:
        check_step_cache(checkpoint, task, ranks)
    savings = Savings.of(options, given_files(options, checkpoint))  # late, as it may download
    if (revised := as_trained(options, attention_settings(options.settings), checkpoint, savings.files)) != options:
        return make_job(revised, ranks, on_attention)
    savings.check(placement)
    _check_loras(loras, checkpoint, savings)
    return Job(
        checkpoint,
        task,
        placement,
        settings,
        {name: value for name, value in arguments.items() if value is not None and task.takes(name)},
        media,
        schedule,
        {"guidance_scale": options.guidance} if options.guidance and not task.takes("guidance_scale") else {},
        tuple(loras),
        fps,
        options.tile_vae,
        savings,
        options.ring_degree,
        attention,
    )


def _read_clip(options: Options, frames: int, preset: Preset) -> tuple[list[Image], float | None]:
    """As many frames of --video as the model can use, up to `frames`, and their rate."""
    if options.video is None:
        return [], None
    video, stride = Video.open(options.video), preset.vae_stride[0]
    fps = options.fps or video.fps or preset.fps
    clip = video.read(frames + 1, fps)
    if len(clip) < frames and options.frames is not None:
        raise InputError(
            f"{str(options.video)!r} has {len(clip)} frames at {fps:g} a second, and {frames} are needed; "
            "lower --frames"
        )
    usable = min(frames, (len(clip) - 1) // stride * stride + 1)
    if usable < len(clip) and options.frames is None:
        warnings.warn(f"only the first {usable} frames of {options.video.name} are used; see --frames", stacklevel=2)
    return [fromarray(frame) for frame in clip[:usable]], fps


def _lora_record(checkpoint: Checkpoint, loras: list[Lora]) -> LoraRecord | None:
    """A LoRA from `finetune` or `distill` brings the size and the attention that it was trained with."""
    records = []
    for lora in loras:
        if (record := LoraRecord.read(lora.file)) is None:
            continue
        if checkpoint.has_two_experts and record.expert not in (None, lora.expert):
            fix = f"give it as {FLAGS[str(record.expert)]}"
            raise InputError(f"the LoRA {str(lora.file)!r} was trained for the other expert; {fix}")
        records.append(replace(record, expert=None))
    if not records:
        return None
    if any(record != records[0] for record in records):
        warnings.warn("the LoRAs were trained with different settings; those of the first are used", stacklevel=2)
    return records[0]


def _check_loras(loras: list[Lora], checkpoint: Checkpoint, savings: Savings) -> None:
    model = checkpoint.empty_transformer() if loras else None
    packed = {file.component: file.packed for file in savings.files}
    for lora in loras:
        others = {name: empty_model(checkpoint, name) for name in lora.other_components if checkpoint.class_of(name)}
        lora.check(model, packed.get(lora.expert), others)
        if lora.is_dora and (savings.linears or packed.get(lora.expert)):
            raise InputError(
                f"the LoRA {str(lora.file)!r} is a DoRA, which takes the norms of unquantised weights; "
                "use it with a 16-bit transformer, and without --int8-linears or --fp8-linears"
            )
    if checkpoint.has_two_experts and {lora.expert for lora in loras} == {"transformer"}:
        warnings.warn("--lora goes on the first of this model's two experts; the second takes --lora-2", stacklevel=2)


def _digest(pictures: Image | list[Image]) -> str:
    digest = hashlib.sha256()
    for picture in pictures if isinstance(pictures, list) else [pictures]:
        digest.update(picture.tobytes())
    return digest.hexdigest()
