"""Custom nodes for the tests in a real ComfyUI: tiny random models, their inputs, and attention under a given mask."""

import json
from functools import partial
from itertools import count
from unittest.mock import patch

import comfy.ldm.modules.attention
import comfy.model_detection
import comfy.model_management
import comfy.model_patcher
import comfy.nested_tensor
import folder_paths
import torch
from safetensors.torch import save_file

TEXT = ("STRING", {})


def built(value, seed=0):
    """JSON's values, where `{"randn": shape}`, `{"ones": shape}` and `{"tensor": values}` stand for tensors."""
    match value:
        case {"randn": shape}:
            return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        case {"ones": shape}:
            return torch.ones(shape)
        case {"tensor": values}:
            return torch.tensor(values)
        case dict():
            return {name: built(item, seed) for name, item in value.items()}
        case list():
            return [built(item, seed) for item in value]
    return value


def node(returns, **inputs):
    def make(function):
        members = {"INPUT_TYPES": staticmethod(lambda: {"required": inputs}), "run": staticmethod(function)}
        kind = {"RETURN_TYPES": returns, "FUNCTION": "run", "CATEGORY": "tests", "OUTPUT_NODE": not returns}
        NODE_CLASS_MAPPINGS[function.__name__] = type(function.__name__, (), members | kind)

    return make


NODE_CLASS_MAPPINGS = {}


def _sharper(func, q, k, v, *args, **kwargs):
    """An attention whose work shows in the result."""
    q, k, v = (held if isinstance(held, torch.Tensor) else held.take() for held in (q, k, v))
    return func(2 * q, k, v, *args, **kwargs)


@node(("MODEL",), config=TEXT)
def TinyModel(config):
    fields = json.loads(config)
    dtype, is_selecting = getattr(torch, fields.pop("precision", "float32")), fields.pop("selects_attention", False)
    config = comfy.model_detection.model_config_from_unet_config(fields)
    config.set_inference_dtype(dtype, None)
    with patch("comfy.memory_management.aimdo_enabled", False):  # on a GPU, layers get no weights until a file loads
        model, generator = config.get_model({}), torch.Generator().manual_seed(0)
    for name, weight in model.diffusion_model.state_dict().items():
        weight.normal_(generator=generator).mul_(weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1)
        if weight.ndim == 1 and "norm" in name and not name.endswith("bias"):
            weight += 1
    for name, module in model.diffusion_model.named_modules():
        if is_selecting and name.endswith("comfy_attention"):  # a real checkpoint selects a kernel that needs a GPU
            module.function = partial(_sharper, comfy.ldm.modules.attention.attention_pytorch)
    device = comfy.model_management.get_torch_device()
    return (comfy.model_patcher.CoreModelPatcher(model, device, torch.device("cpu")),)


@node(("CONDITIONING",), spec=TEXT, seed=("INT", {}))
def RandomConditioning(spec, seed):
    extras = built(json.loads(spec), seed)
    return ([[extras.pop("text"), extras]],)


@node(("LATENT",), shapes=TEXT)
def EmptyLatents(shapes):
    parts = [torch.zeros(shape) for shape in json.loads(shapes)]
    return ({"samples": parts[0] if len(parts) == 1 else comfy.nested_tensor.NestedTensor(parts)},)


@node(("CONDITIONING", "CONDITIONING", "LATENT"), positive=("CONDITIONING",), negative=("CONDITIONING",),
      latent=("LATENT",), strength=("FLOAT", {}))  # fmt: skip
def RandomGuide(positive, negative, latent, strength):
    """ComfyUI's own node for an LTX key frame, with a VAE that returns noise."""
    from comfy_extras.nodes_lt import LTXVAddGuide

    class Vae:
        downscale_index_formula = (8, 32, 32)

        def encode(self, pixels):
            return built({"randn": latent["samples"][:, :, :1].shape})

    return LTXVAddGuide.execute(positive, negative, Vae(), latent, torch.zeros(1, 32, 32, 3), 16, strength).result


@node((), latent=("LATENT",), name=TEXT)
def SaveFlat(latent, name):
    samples = latent["samples"]
    flat = torch.cat([part.flatten() for part in (samples.unbind() if samples.is_nested else [samples])])
    save_file({"flat": flat.cpu()}, f"{folder_paths.get_output_directory()}/{name}.safetensors")
    return ()


@node(("MODEL",), model=("MODEL",))
def SharperAttention(model):
    """Another attention node. It takes the one slot, and chains to nothing."""
    clone = model.clone()
    options = clone.model_options["transformer_options"]
    options["optimized_attention_override"] = _sharper
    return (clone,)


@node(("MODEL",), model=("MODEL",), spec=TEXT)
def MaskedAttention(model, spec):
    """ComfyUI's own attention under the radial mask of each of `grids`. It shares no logic with the node."""
    from radial_attn import TokenGrid, adaptive_attention, radial_layout

    spec, calls, clone = json.loads(spec), count(), model.clone()
    grids = {grid.tokens: grid for grid in (TokenGrid(**fields) for fields in spec["grids"])}
    options = clone.model_options["transformer_options"]
    other = options.get("optimized_attention_override", lambda func, *args, **kwargs: func(*args, **kwargs))

    def attend(func, q, k, v, heads, mask=None, **kwargs):
        grid, sigma = grids.get(q.shape[-2]), float(kwargs["transformer_options"]["sigmas"][0])
        if grid is None or k.shape[-2] != grid.tokens or next(calls) % spec["layers"] == 0 or sigma > spec["sigma"]:
            return other(func, q, k, v, heads, mask=mask, **kwargs)
        if "density" in spec:
            q, k, v = (t.transpose(1, 2) if t.ndim == 4 else t.unflatten(2, (heads, -1)) for t in (q, k, v))
            return adaptive_attention(q, k, v, spec["density"], grid.video_start, grid.tokens - grid.video_end).flatten(
                2
            )
        ends = {"text_first": grid.text_first, "leading_tokens": grid.leading_tokens}
        layout = radial_layout(grid.frames, grid.tokens_per_frame, grid.text_tokens, "hunyuan", **ends)
        block = torch.arange(grid.tokens) // 128
        hidden = ~layout.to_dense()[block][:, block]
        return func(q, k, v, heads, mask=torch.zeros(hidden.shape).masked_fill(hidden, -torch.inf).to(q), **kwargs)

    options["optimized_attention_override"] = attend
    return (clone,)
