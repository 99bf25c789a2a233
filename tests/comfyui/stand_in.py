"""As much of ComfyUI's contract as the node relies on. test_real.py checks the node against ComfyUI itself."""

import copy
import sys
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace as Namespace

import torch
import torch.nn.functional as F

HEADS, HEAD_DIM, TEXT, SHIFT = 2, 16, 24, 5.0


def install(monkeypatch):
    """Stands in for the modules that the node imports. The result records what they were asked."""
    seen = Namespace(shown=[], is_paused=False)

    @contextmanager
    def pause():
        seen.is_paused = True
        yield
        seen.is_paused = False

    server = Namespace(client_id="client", send_progress_text=lambda *message: seen.shown.append(message))
    modules = {
        "comfy": Namespace(model_prefetch=Namespace(pause_malloc_graph=pause)),
        "comfy_execution.utils": Namespace(get_executing_context=lambda: Namespace(node_id="7")),
        "comfy.ldm.modules.attention": Namespace(optimized_attention=dispatching(attention)),
        "server": Namespace(PromptServer=Namespace(instance=server)),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    return seen


def percent_to_sigma(percent):
    return SHIFT * (1 - percent) / (1 + (SHIFT - 1) * (1 - percent))


def sigmas(steps):
    return torch.tensor([percent_to_sigma(step / steps) for step in range(steps + 1)])


def attention(q, k, v, heads, mask=None, skip_reshape=False, skip_output_reshape=False, scale=None, **_):
    if not skip_reshape:
        q, k, v = (t.unflatten(2, (heads, -1)).transpose(1, 2) for t in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


class Container:
    def __init__(self, tensor):
        self.held = [tensor]

    def peek(self):
        return self.held[0]

    def take(self):
        return self.held.pop()


def dispatching(func):
    """As ComfyUI's `wrap_attn`. The node reads `func`, `wrapper` and `preferred_attention` from the frame by name."""

    def wrapper(q, k, v, *args, preferred_attention=None, **kwargs):
        is_outermost, chosen, call = "_inside_attn_wrapper" not in kwargs, wrapper, func
        kwargs["_inside_attn_wrapper"] = True
        if is_outermost and (override := kwargs.get("transformer_options", {}).get("optimized_attention_override")):
            chosen, call = override, partial(override, func)
        elif is_outermost and preferred_attention is not None and preferred_attention.function is not None:
            return preferred_attention.function(q, k, v, *args, **kwargs)
        if isinstance(q, Container):
            if getattr(chosen, "container_function", None) is not None:
                return chosen.container_function(q, k, v, *args, **kwargs)
            q, k, v = q.take(), k.take(), v.take()
        return call(q, k, v, *args, **kwargs)

    return wrapper


class Patcher:
    """A model whose class is named `kind`. Each of its two layers makes one call over `tokens`, and two with text.

    Attributes:
        attention: The function that the model calls.
        preferred: For each layer, what the checkpoint selects for its self-attention.
        hold: What the model does to Q, K and V before that call, such as putting each in a `Container`.
    """

    def __init__(self, kind, tokens, batch=1, **keywords):
        blocks = ("blocks", "transformer_blocks", "visual_transformer_blocks")
        members = dict.fromkeys(blocks, range(2)) | dict.fromkeys(("double_blocks", "single_blocks"), range(1))
        self.network = type(kind, (), {**members, "patch_size": (1, 2, 2), "ref_conv": object()})()
        self.wrappers, self.options, self.keywords, self.layers = {}, {}, keywords, 2
        self.attention, self.preferred, self.hold = dispatching(attention), [None, None], lambda tensor: tensor
        self.qkv = torch.randn(3, batch, tokens, HEADS, HEAD_DIM, generator=torch.Generator().manual_seed(0))

    def clone(self):
        clone = copy.copy(self)
        clone.wrappers, clone.options = copy.deepcopy(self.wrappers), dict(self.options)
        return clone

    def get_model_object(self, name):
        return {"diffusion_model": self.network, "model_sampling": Namespace(percent_to_sigma=percent_to_sigma)}[name]

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers.setdefault(kind, {}).setdefault(key, []).append(wrapper)

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers.get(kind, {}).pop(key, None)

    def sample(self, shape, sigmas, asked=None, **conditions):
        """The outputs of self-attention by forward and layer. `asked` are the forwards' noise levels."""
        options = {**self.options, "wrappers": copy.deepcopy(self.wrappers)}
        guider = Namespace(model_patcher=self, model_options={"transformer_options": options})

        def steps(x, latent, sampler, sigmas, mask, latent_shapes):
            apply = _wrapped(self._forward, options, "apply_model", Namespace(diffusion_model=self.network))
            levels, context = sigmas[:-1] if asked is None else asked, torch.zeros(1, TEXT, 8)
            return [apply(x, sigma[None], None, context, None, options, **conditions) for sigma in levels]

        x = torch.zeros(shape)
        return _wrapped(steps, options, "outer_sample", guider)(x, x, None, sigmas, None, latent_shapes=[x.shape])

    def _forward(self, x, sigma, c_concat, context, control, options, **conditions):
        attend = partial(self.attention, heads=HEADS, transformer_options=options)
        q, k, v = self.qkv.transpose(2, 3) if self.keywords.get("skip_reshape") else self.qkv.flatten(3)
        video, text, outputs = self.qkv[0].flatten(2), self.qkv[1, :, :TEXT].flatten(2), []
        for preferred in self.preferred[: self.layers]:
            attend(text, text, text)
            outputs.append(attend(*map(self.hold, (q, k, v)), preferred_attention=preferred, **self.keywords))
            attend(video, text, text)
        return outputs


def _wrapped(function, options, kind, owner):
    for wrappers in reversed(options["wrappers"].get(kind, {}).values()):
        for wrapper in reversed(wrappers):
            executor = partial(function)
            executor.class_obj = owner
            function = partial(wrapper, executor)
    return function
