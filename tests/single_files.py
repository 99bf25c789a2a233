"""Models as people download them in one file: under their authors' names, in ComfyUI's fp8 forms, or as GGUF."""

import json

import gguf
import torch
from safetensors.torch import save_file

from tests.authors import wan_name


def json_tensor(content):
    return torch.tensor(list(json.dumps(content).encode()), dtype=torch.uint8)


def write_safetensors(state, path, prefix="", fp8=None, scale=None, rename=wan_name, more=None):
    """Returns the weights that the file stands for. `scale` is the ending of the scales' names, if there are any."""
    tensors, meant = dict(more or {}), dict(state)
    for name, weight in state.items():
        key = prefix + rename(name)
        tensors[key] = weight.clone()
        if fp8 and weight.dim() == 2 and name.endswith(".weight"):
            factor = weight.abs().max().float() / torch.finfo(fp8).max if scale else 1
            tensors[key] = (weight.float() / factor).to(fp8)
            meant[name], layer = (tensors[key].float() * factor).to(weight.dtype), key.removesuffix("weight")
            if scale == "scale_weight":
                marker = torch.zeros(2).to(fp8)
                tensors |= {layer + scale: factor, f"{layer}scale_input": torch.ones(()), f"{prefix}scaled_fp8": marker}
            elif scale:
                note = json_tensor({"format": "float8_e4m3fn", "full_precision_matrix_mult": True})
                tensors |= {layer + scale: factor.reshape(1), f"{layer}comfy_quant": note}
    save_file(tensors, path)
    return meant


def write_gguf(state, path, kind="Q8_0", rename=wan_name, writer=None):
    """Returns the weights that the file stands for, as the format's own library unpacks them."""
    writer, meant, kinds = writer or gguf.GGUFWriter(path, "wan"), {}, gguf.GGMLQuantizationType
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
