"""`Trainer`: the optimiser of a model's LoRA, for any objective, over one process or several."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model_state_dict, inject_adapter_in_model
from torch import Tensor
from tqdm import tqdm

from radial_attn.errors import InputError, RadialError
from radial_attn.training.muon import AveragedMuon
from radial_attn.training.sampling import seeded

Loss = Callable[[Any], Tensor]  # of a model, on one example

_MAX_GRADIENT_NORM = 1.0


class Objective(Protocol):
    def training_loss(self, model: Any, sample: int) -> Tensor:
        """Samples are numbered through the whole run. The number decides every random choice, so a run can resume."""

    def held_out_losses(self) -> list[Loss]: ...


class Trainer:
    """It trains those weights of `model` that require a gradient: with AdamW, or with `AveragedMuon` if distilling."""

    def __init__(
        self, model: Any, objective: Objective, accelerator: Accelerator, learning_rate: float, is_distilling: bool
    ) -> None:
        self.model, self.objective, self.accelerator = model, objective, accelerator
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.device = next(iter(self.weights.values())).device
        self.optimizer: torch.optim.Optimizer
        self._as_saved: Callable[[], AbstractContextManager[None]]
        if is_distilling:
            self.optimizer = muon = AveragedMuon(self.weights.values(), learning_rate)
            self._as_saved, self._parts = muon.averaged, muon.STATE
        else:
            self.optimizer = torch.optim.AdamW(self.weights.values(), learning_rate, weight_decay=1e-4)
            self._as_saved, self._parts = nullcontext, frozenset({"step", "exp_avg", "exp_avg_sq"})
        self.shared = accelerator.prepare_model(model)  # averages gradients over the processes

    def step(self, step: int, size: int) -> float:
        """One update on a batch of this size. Examples go through one at a time, so a batch takes no more memory."""
        accelerator = self.accelerator
        samples = range(step * size, (step + 1) * size)[accelerator.process_index :: accelerator.num_processes]
        total = torch.zeros((), device=self.device)
        for sample in samples:
            with nullcontext() if sample == samples[-1] else accelerator.no_sync(self.shared):
                loss = self.objective.training_loss(self.shared, sample)
                (loss / len(samples)).backward()
            total += loss.detach()
        norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), _MAX_GRADIENT_NORM)
        if not math.isfinite(norm):
            raise RadialError(
                f"the gradient is not finite at step {step + 1}, so training stopped and the last checkpoint stands; "
                "check the model's weights, or start afresh with a lower --learning-rate"
            )
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(accelerator.reduce(total, "sum")) / size

    @torch.no_grad()
    def held_out_loss(self) -> float | None:
        """The mean over the held-out examples, or None if there are none."""
        accelerator, losses = self.accelerator, self.objective.held_out_losses()
        total = torch.zeros((), device=self.device)
        share = losses[accelerator.process_index :: accelerator.num_processes]
        with self._as_saved():
            for loss in tqdm(share, "Validating", leave=False, disable=None if accelerator.is_main_process else True):
                total += loss(self.model)
        return float(accelerator.reduce(total, "sum")) / len(losses) if losses else None

    def lora(self) -> dict[str, Tensor]:
        """The weights under the names that `load_lora_weights` takes, for either expert."""
        with self._as_saved():
            return {
                f"transformer.{name}": weight.clone() for name, weight in get_peft_model_state_dict(self.model).items()
            }

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}/{part}": value
            for name, weight in self.weights.items()
            for part, value in {"weight": weight, **self.optimizer.state.get(weight, {})}.items()
        }

    def restore(self, state: dict[str, Tensor], step: int) -> None:
        parts: dict[str, dict[str, Tensor]] = {name: {} for name in self.weights}
        for key, value in state.items():
            name, _, part = key.partition("/")
            parts.get(name, {})[part] = value
        whole = {"weight", *self._parts} if step else {"weight"}
        for name, own in parts.items():
            if not whole <= own.keys() or own["weight"].shape != self.weights[name].shape:
                raise InputError(f"the checkpoint lacks part of {name}; choose another --output to start afresh")
        for name, weight in self.weights.items():
            weight.detach().copy_(parts[name].pop("weight"))
        moments = {number: own for number, own in enumerate(parts.values()) if own}
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})


def add_lora(model: Any, layers: str, rank: int, seed: int) -> None:
    """Freeze the model, and give a float32 LoRA to the layers whose names match this regular expression."""
    model.requires_grad_(False)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.set_state(seeded("weights", seed).get_state())
        # With alpha equal to the rank the scale is 1, which loaders assume when a file has no config.
        inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=layers), model)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
