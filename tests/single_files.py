"""Models as people download them in one file: under their authors' names, in ComfyUI's formats, or as GGUF."""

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


QUANTIZERS = {  # comfy-kitchen's layout and its arguments, and ComfyUI's note
    "int8": (
        "TensorWiseINT8Layout",
        {"per_channel": True, "convrot": True, "convrot_groupsize": 16},
        "int8_tensorwise",
    ),
    "plain int8": ("TensorWiseINT8Layout", {}, "int8_tensorwise"),
    "fp8": ("TensorCoreFP8Layout", {}, "float8_e4m3fn"),
    "MXFP8": ("TensorCoreMXFP8Layout", {}, "mxfp8"),
    "NVFP4": ("TensorCoreNVFP4Layout", {}, "nvfp4"),
}


def quantize(weight, kind, layer="a", **entries):
    """A layer's tensors as ComfyUI saves them, and the weight that comfy-kitchen reads from them."""
    from comfy_kitchen.tensor import QuantizedTensor

    layout, options, format = QUANTIZERS[kind]
    packed = QuantizedTensor.from_float(weight.float(), layout, **options)
    note = {"format": format, **{name: value for name, value in options.items() if "convrot" in name}, **entries}
    tensors = packed.state_dict(f"{layer}.weight") | {f"{layer}.input_scale": torch.ones(())}
    tensors = {name: t.view(torch.uint8) if t.dtype == torch.float8_e8m0fnu else t for name, t in tensors.items()}
    return tensors | {f"{layer}.comfy_quant": json_tensor(note)}, packed.dequantize()


def write_quantized(state, path, kind, rename=wan_name, **entries):
    """Quantises every matrix that the format can hold. Returns the weights that the file stands for."""
    tensors, meant = {rename(name): weight.clone() for name, weight in state.items()}, dict(state)
    for name, weight in state.items():
        if weight.dim() == 2 and name.endswith(".weight") and (kind != "int8" or weight.shape[1] % 16 == 0):
            own, meant[name] = quantize(weight, kind, rename(name).removesuffix(".weight"), **entries)
            tensors |= own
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
