"""Reading a `.pth` file, as Wan's authors and TurboDiffusion publish them, without running any code that it holds."""

import pickle
from pathlib import Path

import torch

from radial_attn.generation.loading.weights.weight import FileFault, Weight


def read_pth(path: Path) -> dict[str, Weight]:
    """The tensors stay memory-mapped."""
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise FileFault("it holds more than tensors, and opening it could run code; give a safetensors file") from error
    except RuntimeError as error:
        raise FileFault("it is no whole archive of torch.save; check that its download is whole") from error
    state = state.get("state_dict", state) if isinstance(state, dict) else None
    if not isinstance(state, dict) or not all(type(n) is str and torch.is_tensor(t) for n, t in state.items()):
        raise FileFault("it is no dict of named tensors; save the model's state_dict alone")
    return {name: Weight(tensor.detach()) for name, tensor in state.items()}
