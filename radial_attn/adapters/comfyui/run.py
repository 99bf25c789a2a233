"""`Run`: one sampler's work, from its first forward to its report."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from radial_attn.adapters.comfyui.dispatch import OVERRIDE
from radial_attn.adapters.comfyui.forward import Forward
from radial_attn.adapters.comfyui.models import Conditions, model_of
from radial_attn.adapters.comfyui.schedule import PLACES, Schedule
from radial_attn.runtime import Report, Runtime
from radial_attn.runtime.route import STOCK_BACKEND

_MISSED = (
    "never reached this node. A cache or skip-layer guidance left them out, or another node replaces the model's "
    "attention; in that case remove one of the two"
)


@dataclass
class _Device:
    """With several GPUs, each runs its forwards in a thread of its own, so each has a runtime of its own.

    Attributes:
        declined: The calls of forwards that were left dense as a whole. The runtime has not seen those.
        missed: The layers whose attention never reached the node.
    """

    runtime: Runtime
    reasons: Counter[str] = field(default_factory=Counter)
    declined: int = 0
    missed: int = 0

    def report(self, model: str) -> Report:
        report, reasons = self.runtime.report(), self.reasons + Counter({_MISSED: self.missed})
        notes = (f"{count:,} {'call' if count == 1 else 'calls'} {why}" for why, count in reasons.items())
        return replace(
            report,
            model=model,
            dense_backend=report.dense_backend or STOCK_BACKEND,
            dense_calls=report.dense_calls + self.declined,
            bypassed_calls=self.missed,
            notes=(*report.notes, *notes),
        )


class Run:
    """`name` is that of the model, and `settings` are those of `Runtime`."""

    def __init__(self, name: str, settings: Mapping[str, Any], schedule: Schedule) -> None:
        self._name, self._settings, self._schedule = name, settings, schedule
        self._devices: dict[torch.device, _Device] = {}

    def apply_model(
        self,
        executor: Any,
        x: Tensor,
        sigma: Tensor,
        c_concat: Tensor | None,
        context: Tensor | None,
        control: Any,
        options: Mapping[str, Any],
        **conditions: Any,
    ) -> Tensor:
        """ComfyUI's wrapper around each forward. It lies outside what `torch.compile` traces.

        The override goes in here, on top of any other node's, so the order of the nodes does not matter.
        """
        network = executor.class_obj.diffusion_model  # a guider may run the negative prompt on another model
        model, device = model_of(network), self._device(x.device)
        layers = model.layers(network)
        shapes = conditions.get("latent_shapes") or [x.shape]  # a model with sound packs two latents into `x`
        video = model.video(network, shapes[0], conditions) if len(shapes[0]) == 5 else None
        if video is None or video.video_tokens <= _longest_other(context, shapes[1:], conditions):
            why = "the latent is a picture" if video is None else "the video has no more tokens than its conditioning"
            device.reasons[f"ran dense because {why}"] += layers
            device.declined += layers
            return executor(x, sigma, c_concat, context, control, options, **conditions)
        device.runtime.set_step(self._schedule.place(float(sigma.max())), PLACES)
        forward = Forward(device.runtime, model, video, options.get(OVERRIDE))
        out = executor(x, sigma, c_concat, context, control, {**options, OVERRIDE: forward}, **conditions)
        device.runtime.run.count(forward.calls)
        device.reasons += forward.reasons
        device.missed += max(0, layers - len(forward.calls))
        return out

    def report(self) -> str:
        """What ran sparse on each device, and why the rest did not."""
        name, several = self._name, len(self._devices) > 1
        texts = [str(device.report(f"{name} ({key})" if several else name)) for key, device in self._devices.items()]
        return "\n".join(texts) or f"Radial attention on {name}: the sampler ran no forward through it"

    def _device(self, device: torch.device) -> _Device:
        if device not in self._devices:
            self._devices[device] = _Device(Runtime(**self._settings))
            self._devices[device].runtime.begin_run(PLACES, is_shared=True)
        return self._devices[device]


def _longest_other(context: Tensor | None, sound_shapes: list[torch.Size], conditions: Conditions) -> int:
    """The most tokens in the prompt, a picture's embedding or the sound. The video's calls are told apart by length."""
    embeddings = (tensor.shape[-2] for tensor in (context, conditions.get("clip_fea")) if tensor is not None)
    return max([0, *embeddings, *(shape[2] for shape in sound_shapes)])
