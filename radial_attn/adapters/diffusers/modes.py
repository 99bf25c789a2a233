"""Running code under a torch function mode that other tools' modes do not notice, and that never outstays the call."""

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
            # torch takes a mode off the stack inside a generator. If an interrupt strands one, it puts the mode back
            # whenever the traceback lets go of it, so that has to be now.
            traceback.clear_frames(error.__traceback__)
        _set_stack(others)
        raise


def active_modes() -> list[type]:
    """The classes of the active modes, but for the one with which torch sets a default device."""
    return [type(mode) for mode in _get_current_function_mode_stack() if not isinstance(mode, DeviceContext)]


def remove_modes(kind: type[TorchFunctionMode]) -> None:
    """Clear this thread's stack of what a repeated interrupt, or one in compiled code, may have left there."""
    modes = _get_current_function_mode_stack()
    if any(isinstance(mode, kind) for mode in modes):
        _set_stack([mode for mode in modes if not isinstance(mode, kind)])


def _set_stack(modes: list[TorchFunctionMode]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        _pop_mode()
    for mode in modes:
        _push_mode(mode)
