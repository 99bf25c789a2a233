"""The samplers of the distilled Wan models, as schedulers of diffusers. Importing this module loads diffusers.

Both go as diffusers' LCM does: a step predicts the clean video, and adds fresh noise for the next level.
"""

import math
import zlib
from functools import partial
from typing import Any, ClassVar

import torch
from diffusers import FlowMatchLCMScheduler
from diffusers.configuration_utils import register_to_config
from torch import Tensor

from radial_attn.errors import InputError


class FewStepScheduler(FlowMatchLCMScheduler):
    """LCM on the noise levels that a model was distilled for.

    Attributes:
        step_counts: The numbers of steps that it can take. The last is the usual one.
        init_noise_sigma: The size of the first noise.
    """

    title: ClassVar[str]
    step_counts: ClassVar[tuple[int, ...]]
    init_noise_sigma = 1.0

    def levels(self) -> tuple[Tensor, Tensor]:
        """For the longest run, the timesteps that the model is told, and the true shares of noise."""
        raise NotImplementedError

    def set_timesteps(self, num_inference_steps: int, device: Any = None) -> None:
        if num_inference_steps not in self.step_counts:
            raise InputError(
                f"this model was distilled with {self.title}, and cannot take {num_inference_steps} steps; call it "
                f"with num_inference_steps={self.step_counts[-1]} and guidance_scale=1"
            )
        timesteps, sigmas = (values[:num_inference_steps].float() for values in self.levels())
        self.timesteps, self.sigmas = timesteps.to(device), torch.cat([sigmas, sigmas.new_zeros(1)])
        self.num_inference_steps, self._step_index, self._begin_index = num_inference_steps, None, None

    def step(
        self,
        model_output: Tensor,
        timestep: Tensor,
        sample: Tensor,
        generator: torch.Generator | None = None,
        return_dict: bool = True,
    ) -> Any:
        """Wan's pipelines pass no generator. The noise then follows from the first latents, and so from their seed."""
        if generator is None and self.step_index is None:
            first = sample.detach().flatten()[:64].float().cpu().numpy()
            self._generator = torch.Generator().manual_seed(zlib.crc32(first.tobytes()))
        return super().step(model_output.float(), timestep, sample, generator or self._generator, return_dict)


class DMDScheduler(FewStepScheduler):
    """FastVideo's sampler for FastWan, which was distilled by distribution matching."""

    title, step_counts = "DMD", (3,)

    @register_to_config
    def __init__(self, num_train_timesteps: int = 1000) -> None:
        super().__init__(num_train_timesteps)

    def levels(self) -> tuple[Tensor, Tensor]:
        """The shares of noise are the nearest ones in a table of 1,000 with a flow shift of 8."""
        unshifted = torch.tensor([1.0, 0.28, 0.12], dtype=torch.float64)
        return torch.tensor([1000, 757, 522]), 8 * unshifted / (1 + 7 * unshifted)


class RCMScheduler(FewStepScheduler):
    """TurboDiffusion's sampler, after distilling by rCM. `sigma_max` is the first noise-to-signal ratio."""

    title, step_counts = "rCM", (1, 2, 3, 4)

    @register_to_config
    def __init__(self, num_train_timesteps: int = 1000, sigma_max: float = 80.0) -> None:
        super().__init__(num_train_timesteps)
        self.init_noise_sigma = sigma_max / (1 + sigma_max)

    def levels(self) -> tuple[Tensor, Tensor]:
        """The authors give the levels as the angles of TrigFlow, and round the timesteps to bfloat16."""
        ratios = torch.tensor([self.config.sigma_max, *map(math.tan, (1.5, 1.4, 1.0))], dtype=torch.float64)
        sigmas = ratios / (1 + ratios)
        return (1000 * sigmas).bfloat16(), sigmas


def scale_first_noise(pipe: Any) -> None:
    """Make a Wan pipeline with rCM's sampler follow `init_noise_sigma`, as it does not by itself."""
    if isinstance(getattr(pipe, "scheduler", None), RCMScheduler):
        pipe.prepare_latents = partial(_scaled_latents, pipe)  # unlike a closure, this is copied and pickled with it


def _scaled_latents(pipe: Any, *args: Any, **kwargs: Any) -> Any:
    prepared = type(pipe).prepare_latents(pipe, *args, **kwargs)
    scale = getattr(pipe.scheduler, "init_noise_sigma", 1.0)
    return prepared * scale if isinstance(prepared, Tensor) else (prepared[0] * scale, *prepared[1:])
