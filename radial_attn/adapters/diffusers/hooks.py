"""`Hooks`: a transformer's patched attention processors and two forward hooks, which all its patches share."""

import threading
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from radial_attn.adapters.diffusers.compiling import compile_block, uncompile_block
from radial_attn.adapters.diffusers.gradient_checkpointing import RouteKeeper
from radial_attn.adapters.diffusers.internals import has_fused_projections
from radial_attn.adapters.diffusers.loops import loop_of
from radial_attn.adapters.diffusers.modes import remove_modes
from radial_attn.adapters.diffusers.processor import Patched, patch_processor, stock_processor
from radial_attn.adapters.diffusers.redirect import UNTOUCHED, Layer, LayerCall, Redirect
from radial_attn.errors import InputError
from radial_attn.runtime.per_thread import PerThread

if TYPE_CHECKING:
    from radial_attn.adapters.diffusers.patch import Patch

PATCHING = threading.RLock()  # Held while a patch is added or removed, and never for a whole forward.


@dataclass(frozen=True)
class Forward:
    """A patch's plan for one forward. `calls` is keyed by attention module. See `Redirection` for `is_opaque`."""

    patch: "Patch"
    calls: dict[Any, LayerCall]
    device: torch.device
    is_opaque: bool


class Hooks:
    """Passes each forward of a transformer to the patch of the pipeline that is calling it on this thread.

    Attributes:
        patches: The transformer's patches, in the order in which they were applied.
        layers: For each attention module, the `Layer` through which its patched processor receives its route.
        watched: Every pipeline that has used a patch. Each keeps its `ProgressWatcher` until no patch is left.
    """

    def __init__(self, transformer: Any, patches: list["Patch"], layers: dict[Any, Layer], handles: list[Any]) -> None:
        self.transformer, self.patches, self.layers, self._handles = transformer, patches, layers, handles
        self.watched: weakref.WeakSet[Any] = weakref.WeakSet()
        # Each thread's stack of running forwards, which nest if a hook calls the model. None is an unpatched forward.
        self._forwards: PerThread[tuple[Forward | None, ...]] = PerThread(())
        self._compiles = PerThread(False)
        self._sharded_thread: int | None = None  # the thread that is running a sequence-parallel forward

    def __getstate__(self) -> tuple[Any, ...]:
        return self.transformer, self.patches, self.layers, self._handles

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Hooks.__init__(self, *state)

    @property
    def latest(self) -> "Patch | None":
        return next(reversed(self.patches), None)

    def add(self, patch: "Patch") -> None:
        # These are set first and cleared last, so that `remove` still works after a KeyboardInterrupt.
        self.patches = [*self.patches, patch]
        self.transformer._radial_attn_patch = patch
        self.watched.update(patch.pipes)
        for site in patch.sites:
            if not self.is_patched(site.attention):
                self._patch_processor(site.attention)
        if not self._handles:
            self._handles = [
                self.transformer.register_forward_pre_hook(self.before, with_kwargs=True),
                self.transformer.register_forward_hook(self.after, always_call=True),
            ]

    def remove(self, patch: "Patch") -> None:
        """Remove a patch. Removing the last one also restores the original processors and removes the hooks."""
        if patch not in self.patches:
            return
        others = [other for other in self.patches if other is not patch]
        if not any(other.runtime.settings.compile for other in others):
            for block in patch.blocks:
                uncompile_block(block)
        if others:
            self.transformer._radial_attn_patch, self.patches = others[-1], others
            return
        for handle in self._handles:
            handle.remove()
        for attention, layer in self.layers.items():
            attention.processor = stock_processor(attention.processor)
            layer.retire()
        RouteKeeper.uninstall(self.transformer)
        remove_modes(Redirect)
        self._forwards.reset(())
        self.patches = []
        del self.transformer._radial_attn_patch

    def is_patched(self, attention: Any) -> bool:
        processor = attention.processor
        return isinstance(processor, Patched) and processor._radial_layer is self.layers.get(attention)

    def _patch_processor(self, attention: Any) -> None:
        if attention in self.layers:
            self.layers[attention].retire()
        self.layers = {**self.layers, attention: Layer()}  # a forward on another thread may be reading the old one
        attention.processor = patch_processor(attention.processor, self.layers[attention])

    @torch.compiler.disable
    def before(self, transformer: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> None:
        """The forward pre-hook. torch passes no `kwargs` if another thread has just removed it."""
        outer = self._forwards.get()
        self._forwards.swap((*outer, None))  # `after` pops this, even if the code below raises
        self._claim_shards()
        remove_modes(Redirect)
        self._follow_fusing()
        loop = loop_of(self.transformer)
        patch = self.latest if loop is None else loop.patch_of(self.transformer)
        forward = None if patch is None or kwargs is None else patch.start(args, kwargs, loop)
        self._forwards.swap((*outer, forward))
        self._direct_layers(forward)
        if torch.is_grad_enabled():
            RouteKeeper.install(self.transformer)
            self._compiles.default = self._compiles.get()
            for layer in self.layers.values():
                layer.calls.default = layer.calls.get()
        # Compile here rather than in `add`, so that a deep copy of the transformer is compiled too.
        if forward is not None and self._compiles.get():
            with PATCHING:
                for block in forward.patch.blocks if forward.patch in self.patches else ():
                    compile_block(block, forward.is_opaque, self._compiles)

    @torch.compiler.disable
    def after(self, transformer: Any, args: Any, output: Any) -> Any:
        """The forward hook. `output` is None if the forward has raised an exception."""
        *outer, forward = self._forwards.get() or (None,)
        self._forwards.swap(tuple(outer))
        self._release_shards()
        if not torch.is_grad_enabled():  # with gradients, checkpointing may rerun the layers in the backward pass
            self._restore_layers(outer)
        if forward is None or output is None:
            return None
        forward.patch.finish(forward)
        # The next CUDA graph replay would overwrite this output before classifier-free guidance has read it.
        return tree_map_only(Tensor, Tensor.clone, output) if forward.device.type == "cuda" else None

    def _direct_layers(self, forward: Forward | None) -> None:
        """Give each layer, on this thread, its route from `forward`. With None the layers run stock attention."""
        self._compiles.swap(forward is not None and forward.patch.runtime.settings.compile)
        for attention, layer in self.layers.items():
            layer.calls.swap((forward and forward.calls.get(attention)) or LayerCall(UNTOUCHED))

    def _restore_layers(self, outer: list[Forward | None]) -> None:
        if outer:
            self._direct_layers(outer[-1])
        else:
            for layer in self.layers.values():
                layer.calls.swap(LayerCall(None))

    def _claim_shards(self) -> None:
        """Refuse a second thread under sequence parallelism, since ranks could order the collectives differently."""
        if any(patch.sharding for patch in self.patches):
            with PATCHING:
                self._release_shards()  # an interrupted forward may have left this thread's claim in place
                if self._sharded_thread is not None:
                    raise InputError(
                        "two threads ran one transformer at once under sequence parallelism; run one at a time"
                    )
                self._sharded_thread = threading.get_ident()

    def _release_shards(self) -> None:
        if self._sharded_thread == threading.get_ident():
            for sharding in filter(None, (patch.sharding for patch in self.patches)):
                sharding.shards = None
            self._sharded_thread = None

    def _follow_fusing(self) -> None:
        """Patch the processors again if fusing or unfusing the QKV projections has replaced them."""
        if has_fused_projections(self.transformer):
            with PATCHING:
                for attention in self.layers if self.patches else ():
                    is_stock = type(stock_processor(attention.processor)).__module__.startswith("diffusers.")
                    if is_stock and not self.is_patched(attention):
                        attention.processor = patch_processor(attention.processor, self.layers[attention])


def hooks_of(transformer: Any) -> Hooks | None:
    patch = vars(transformer).get("_radial_attn_patch")
    return None if patch is None else patch.hooks
