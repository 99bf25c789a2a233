"""What `generate` does by itself to need less GPU memory."""

import diffusers
import numpy as np
import pytest
import torch
import transformers
from diffusers.hooks.group_offloading import ModuleGroup

from radial_attn.adapters.diffusers import chunked_layers, chunking
from radial_attn.generation.options import Offload
from radial_attn.generation.request.placement import Placement
from tests import tiny


def test_both_experts_run_in_chunks(generate, monkeypatch):
    flags = "--steps 3 --flow-shift 1 --guidance 1"
    whole, run_next, blocks = generate(flags, model="wan22").frames, chunking._Relay.run_next, set()
    monkeypatch.setattr(chunked_layers, "_FEWEST_TOKENS", 2)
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


@pytest.mark.gpu
@pytest.mark.slow
def test_wan22_at_720p_in_8_bits_peaks_below_11_gib(cli, tmp_path, capsys):
    """Every part has its full width. Depth takes no GPU memory under group offloading, so there are few blocks."""
    pipe = tiny.wan22(num_attention_heads=40, attention_head_dim=128, ffn_dim=13824, text_dim=4096, num_layers=3)
    text = transformers.UMT5Config(vocab_size=256384, d_model=4096, d_ff=10240, num_heads=64, num_layers=2)
    pipe.vae, pipe.text_encoder = diffusers.AutoencoderKLWan(), transformers.UMT5EncoderModel(text)
    pipe.to(torch.bfloat16).save_pretrained(tmp_path / "model")
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    flags = "--steps 4 --guidance 1 --scheduler euler --flow-shift 5 --fp8-linears --offload group --vae-dtype bfloat16"
    result = cli("generate --model model --prompt fox", flags)
    peak, reserved = (torch.cuda.max_memory_allocated() - before) / 2**30, torch.cuda.max_memory_reserved() / 2**30
    with capsys.disabled():
        print(f"\n{result.out}Peak: {peak:.1f} GiB allocated, {reserved:.1f} reserved")
    assert result.frames.shape == (81, 720, 1280, 3) and "tiles" not in result.err and peak < 11
