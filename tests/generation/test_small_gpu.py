"""What `generate` does by itself to need less GPU memory."""

import numpy as np
import torch
from diffusers.hooks.group_offloading import ModuleGroup

from radial_attn.adapters.diffusers import chunking
from radial_attn.generation.options import Offload
from radial_attn.generation.request.placement import Placement
from tests import tiny


def test_both_experts_run_in_chunks(generate, monkeypatch):
    flags = "--steps 3 --flow-shift 1 --guidance 1"
    whole, run_next, blocks = generate(flags, model="wan22").frames, chunking._Relay.run_next, set()
    monkeypatch.setattr(chunking, "_FEWEST_TOKENS", 2)
    monkeypatch.setattr(chunking._Relay, "run_next", lambda relay: blocks.add(relay.block) or run_next(relay))
    assert np.abs(generate(flags, model="wan22").frames.astype(int) - whole).max() <= 1 and len(blocks) == 4


def test_group_offloading_moves_the_text_encoder_a_block_at_a_time(monkeypatch):
    pipe, moved = tiny.wan(), []
    Placement(torch.device("cpu"), torch.float32, Offload.group).move(pipe)
    monkeypatch.setattr(
        ModuleGroup, "onload_", lambda group: moved.append({p for part in group.modules for p in part.parameters()})
    )
    pipe.encode_prompt("cat", do_classifier_free_guidance=False)
    stack = pipe.text_encoder.encoder
    assert moved == [{stack.embed_tokens.weight, stack.final_layer_norm.weight}, set(stack.block[0].parameters())]
