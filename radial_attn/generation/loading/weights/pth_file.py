"""Reading a `.pth` file, as Wan's authors and TurboDiffusion publish them, without running any code that it holds."""

import pickle
import struct
import zipfile
from pathlib import Path

import torch

from radial_attn.generation.loading.weights.weight import FileFault, Weight


def read_pth(path: Path) -> dict[str, Weight]:
    """The tensors stay memory-mapped, unless the archive is compressed: torch would map those bytes as they are."""
    try:
        with zipfile.ZipFile(path) as archive:
            is_compressed = any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist())
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=not is_compressed)
    except pickle.UnpicklingError as error:
        raise FileFault("it holds more than tensors, and opening it could run code; give a safetensors file") from error
    except (zipfile.BadZipFile, RuntimeError, EOFError, struct.error) as error:
        raise FileFault(
            "it is damaged, or is no zip archive as torch.save has written since torch 1.6; "
            "check that its download is whole"
        ) from error
    state = state.get("state_dict", state) if isinstance(state, dict) else None
    if not isinstance(state, dict) or not all(type(n) is str and torch.is_tensor(t) for n, t in state.items()):
        raise FileFault("it is no dict of named tensors; save the model's state_dict alone")
    if empty := [name for name, tensor in state.items() if tensor.is_meta]:
        raise FileFault(f"its {empty[0]} has no values, as in a model that is offloaded; save it before offloading")
    return {name: Weight(tensor.detach().contiguous()) for name, tensor in state.items()}
