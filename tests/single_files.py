"""Wan's transformer as people download it in one file: under its authors' names, in ComfyUI's fp8 forms, or as GGUF."""

import re

import gguf
import torch
from safetensors.torch import save_file

_AUTHORS_NAMES = {
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    "attn1": "self_attn", "attn2": "cross_attn", "to_out.0": "o", "to_": "", "norm2": "norm3",
    "net.0.proj": "0", "net.2": "2", "proj_out": "head.head", ".scale_shift_table": ".modulation",
    "scale_shift_table": "head.modulation",
}  # fmt: skip


def authors_name(name):
    return re.sub("|".join(map(re.escape, _AUTHORS_NAMES)), lambda found: _AUTHORS_NAMES[found[0]], name)


def write_safetensors(state, path, prefix="", fp8=None, scale=None):
    """Returns the weights that the file stands for. `scale` is the ending of the scales' names, if there are any."""
    tensors, meant = {}, dict(state)
    for name, weight in state.items():
        key = prefix + authors_name(name)
        tensors[key] = weight
        if fp8 and weight.dim() == 2:
            factor = weight.abs().max() / torch.finfo(fp8).max if scale else 1
            tensors[key] = (weight / factor).to(fp8)
            meant[name], layer = tensors[key].float() * factor, key.removesuffix("weight")
            if scale == "scale_weight":
                marker = torch.zeros(2).to(fp8)
                tensors |= {layer + scale: factor, f"{layer}scale_input": torch.ones(()), f"{prefix}scaled_fp8": marker}
            elif scale:
                note = torch.tensor(list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8)
                tensors |= {layer + scale: factor.reshape(1), f"{layer}comfy_quant": note}
    save_file(tensors, path)
    return meant


def write_gguf(state, path, kind="Q8_0", rename=authors_name):
    """Returns the weights that the file stands for, as the format's own library unpacks them."""
    writer, meant, kinds = gguf.GGUFWriter(path, "wan"), {}, gguf.GGMLQuantizationType
    for name, weight in state.items():
        own = kinds.F32 if weight.dim() != 2 else kinds[kind] if weight.shape[1] % 32 == 0 else kinds.BF16
        stored = gguf.quants.quantize((weight.squeeze(0) if weight.dim() > 2 else weight).numpy(), own)
        writer.add_tensor(rename(name), stored, raw_dtype=own)
        meant[name] = torch.tensor(gguf.quants.dequantize(stored, own)).reshape(weight.shape)
    finish_gguf(writer)
    return meant


def finish_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
