"""Running code under a `TorchFunctionMode` that sits below other tools' modes and is always removed afterwards."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils._device import DeviceContext


def call_under(mode: TorchFunctionMode, function: Callable[[], Any]) -> Any:
    """Call `function` with `mode` at the bottom of the stack, where it sees what the other modes pass on to torch.

    Perturbed-attention guidance is such a mode: it must get the attention call first, and may answer it alone.
    """
    others = _get_current_function_mode_stack()
    if torch.compiler.is_dynamo_compiling() and not others:
        with mode:  # the form that torch.compile can resume after a graph break
            return function()
    # Unlike `with` or `finally`, this form also cleans up after an interrupt that lands in the cleaning up.
    try:
        _set_stack([mode, *others])
        result = function()
        _set_stack(others)
        return result
    except BaseException as error:
        if not isinstance(error, Exception):
            # torch pops a mode inside a generator, which pushes it back when finalised. After an interrupt the
            # traceback keeps that generator alive, so finalise it now, before the stack is restored.
            traceback.clear_frames(error.__traceback__)
        _set_stack(others)
        raise


def active_modes() -> list[type]:
    """The classes of the active modes, except the one behind `torch.set_default_device`."""
    return [type(mode) for mode in _get_current_function_mode_stack() if not isinstance(mode, DeviceContext)]


def remove_modes(kind: type[TorchFunctionMode]) -> None:
    """Remove modes of this class that a repeated interrupt, or one in compiled code, left on this thread's stack."""
    modes = _get_current_function_mode_stack()
    if any(isinstance(mode, kind) for mode in modes):
        _set_stack([mode for mode in modes if not isinstance(mode, kind)])


def _set_stack(modes: list[TorchFunctionMode]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        _pop_mode()
    for mode in modes:
        _push_mode(mode)
