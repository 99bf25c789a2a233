"""Each thread's running denoising loops, from which a shared transformer learns which pipeline is calling it."""

import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

from radial_attn.adapters.diffusers.model_tree import transformers_of
from radial_attn.runtime.per_thread import PerThread

if TYPE_CHECKING:
    from radial_attn.adapters.diffusers.patch import Patch


class Loop(Protocol):
    """One pass of a pipeline through its denoising steps."""

    pipe: Any
    is_open: bool

    def patch_of(self, transformer: Any) -> "Patch | None":
        """The pipeline's patch on this transformer, or None if its forwards run unpatched."""

    def start_forward(self, inputs: Mapping[str, Any]) -> None:
        """Note the arguments of the coming forward, which may show that a step has ended."""


# Innermost first, since a step callback may run another pipeline. Weak references drop a loop that was never closed.
_loops: PerThread[tuple["weakref.ref[Loop]", ...]] = PerThread(())


def enter(loop: Loop) -> None:
    """Make `loop` this thread's innermost one."""
    _loops.swap(tuple(map(weakref.ref, (loop, *(other for other in _open_loops() if other is not loop)))))


def loop_of(transformer: Any) -> Loop | None:
    """This thread's innermost loop whose pipeline holds the transformer."""
    return next((loop for loop in _open_loops() if transformer in transformers_of(loop.pipe)), None)


def _open_loops() -> list[Loop]:
    return [loop for reference in _loops.get() if (loop := reference()) is not None and loop.is_open]
