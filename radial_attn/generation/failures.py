"""One-line messages for the failures that a user can fix, such as running out of memory."""

import torch

from radial_attn.errors import RadialError, one_line

_SMALLER = "a smaller height or width, or fewer frames"


def explain(error: BaseException) -> str | None:
    """The message for this error, or None if it is a bug and should keep its traceback."""
    if isinstance(error, RadialError):
        return " ".join(str(error).splitlines())
    if isinstance(error, torch.OutOfMemoryError):
        return f"the GPU ran out of memory; try generate's --offload model, group or sequential, --tile-vae, {_SMALLER}"
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "can't allocate memory" in str(error)):
        return f"the machine ran out of memory; try {_SMALLER}"
    if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
        return f"torch.compile failed ({one_line(error)}); run without --compile"
    if isinstance(error, OSError) and error.strerror:  # a full disk, a name that is too long
        return error.strerror + (f": {error.filename!r}" if error.filename else "")
    return None
