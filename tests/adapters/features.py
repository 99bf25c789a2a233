"""Features of diffusers that are used beside the patch."""

import copy
from unittest import mock

import accelerate
import diffusers
import peft
import pytest
import torch

import radial_attn

either_order = pytest.mark.parametrize("patch_first", [True, False])


def set_up(pipe, feature, patch_first, **settings):
    handle = radial_attn.apply(pipe, **settings) if patch_first else None
    feature(pipe)
    return handle or radial_attn.apply(pipe, **settings)


def load_lora(pipe):
    donor = copy.deepcopy(pipe.transformer)
    torch.manual_seed(0)
    donor.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_k", "to_v"], init_lora_weights=False))
    pipe.load_lora_weights({f"transformer.{k}": v for k, v in peft.get_peft_model_state_dict(donor).items()})


def group_offload(pipe, device="cpu", **options):
    with mock.patch("torch.accelerator.current_accelerator", return_value=torch.device(device)):  # older releases ask
        pipe.transformer.enable_group_offload(torch.device(device), num_blocks_per_group=1, **options)


def sequential_offload(pipe):
    # What `enable_sequential_cpu_offload` calls. That method names the device "cpu:0", on which accelerate fails.
    accelerate.cpu_offload(pipe.transformer, torch.device("cpu"))


def first_block_cache(pipe):
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.5))


def in_call(module, number, work):
    """Do `work` just before this call of the module, counted from 1. The list that is returned gets its result."""
    calls, results = [], []

    @torch.compiler.disable
    def hook(*_):
        calls.append(None)
        if len(calls) == number:
            results.append(work())

    module.register_forward_pre_hook(hook)
    return results
