"""`chunk_blocks`: a block makes its largest tensors for up to four chunks of the tokens, in turn.

Most families need only `chunked_layers`. Wan's largest tensors are float32 sums in the block's own `forward`, so all of
that runs on a chunk, and only its self-attention sees every token. When one chunk reaches self-attention, it starts the
next chunk from within that call, and waits. The last chunk runs attention for all, and the chunks then finish one by
one, in reverse. Nothing is computed twice but the projections of the prompt, and no code of the model is repeated here.
"""

import copy
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from radial_attn.adapters.diffusers.chunked_layers import count_chunks, with_chunked_layers
from radial_attn.adapters.diffusers.internals import has_step_cache, is_group_offloaded
from radial_attn.adapters.diffusers.model_tree import find_modules, transformers_of
from radial_attn.adapters.diffusers.own_forward import OwnForward, runs_class_forward
from radial_attn.errors import InputError
from radial_attn.families import FAMILIES, built_in_family


def chunk_blocks(pipe: Any) -> ExitStack:
    """Lower a model's peak memory, by making the largest tensors of each block for one chunk of the tokens at a time.

    Call it before you turn on offloading or a step cache, and before or after `apply`. Forwards that are compiled, have
    gradients, or have fewer than 16,000 tokens run whole. So does a block with diffusers' leaf-level offloading, or
    with a cache on a layer other than its self-attention.

    Args:
        pipe: A pipeline, or a bare transformer.

    Returns:
        A context manager. Its exit, or its `close()`, undoes this.

    Raises:
        InputError: The model's family is not covered, or a tool has wrapped its blocks. It is left as it was.

    Example:
        >>> with chunk_blocks(pipe):
        ...     video = pipe("a red ball", height=64, width=64, num_frames=9, num_inference_steps=2).frames[0]
    """
    forwards = []
    for model in transformers_of(pipe) or [pipe]:
        if (family := built_in_family(model)) is None or not family.can_chunk:
            able = ", ".join(other.name for other in FAMILIES.values() if other.can_chunk)
            raise InputError(f"chunk_blocks covers {able}, not {type(model).__name__}; leave it out")
        for blocks, path in zip(family.block_paths, (*family.attention, *family.side_attention), strict=True):
            attention = path.removeprefix(f"{blocks}.")
            forwards += [ChunkedForward(b, attention, family.token_arguments) for b in find_modules(model, blocks)]
    if not all(_is_bare(forward.module) for forward in forwards):
        raise InputError(
            "another tool has wrapped this model's blocks, and would run for each chunk; call chunk_blocks once, "
            "before you turn on offloading or a step cache"
        )
    undo = ExitStack()
    for forward in forwards:
        forward.module.forward = forward
        undo.callback(forward.remove)
    return undo


def _is_bare(block: nn.Module) -> bool:
    """Whether a block is neither chunked nor wrapped by another tool."""
    if isinstance(forward := block.forward, ChunkedForward):
        return not forward.is_on
    return isinstance(forward, OwnForward) or runs_class_forward(block)


class ChunkedForward(OwnForward):
    """Stands in for a block's `forward`. `attention` names its self-attention, and `arguments` are as in `Family`."""

    def __init__(self, block: nn.Module, attention: str, arguments: tuple[str, ...]) -> None:
        super().__init__(block, block.forward.forward if isinstance(block.forward, OwnForward) else type(block).forward)
        self.attention, self.arguments, self.is_on = attention, arguments, True

    def remove(self) -> None:
        self.is_on = False  # a fused block, or a hook that was added later, keeps calling this object
        if vars(self.module).get("forward") is self and self.forward is type(self.module).forward:
            del self.module.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = self.forward
        # The compiler fuses the arithmetic that takes the memory, and a backward pass would keep every chunk's tensors.
        if not self.is_on or torch.compiler.is_dynamo_compiling() or torch.is_grad_enabled():
            return forward(self.module, *args, **kwargs)
        names = self.__signature__.parameters
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        tokens = given[next(iter(names))].shape[1]
        if (count := count_chunks(tokens)) == 1 or self._has_layers_that_run_once():
            return forward(self.module, *args, **kwargs)
        if not self.arguments:
            return forward(with_chunked_layers(self.module), *args, **kwargs)
        chunks = [dict(given) for _ in range(count)]
        for name in self.arguments:
            if name in given and given[name].shape[1] == tokens:
                for chunk, part in zip(chunks, given[name].tensor_split(count, 1), strict=True):
                    chunk[name] = part
        outputs = _Relay(self, chunks).run_next()
        return tree_map(lambda *parts: None if parts[0] is None else torch.cat(parts, 1), *outputs)

    def _has_layers_that_run_once(self) -> bool:
        """A layer's cache would give one chunk another's output, and prefetching would not fetch a layer twice."""
        layers = (layer for name, layer in self.module.named_children() if name != self.attention)
        return any(is_group_offloaded(layer) or any(map(has_step_cache, layer.modules())) for layer in layers)


class _Relay:
    """One forward of a block. `chunks` has each chunk's arguments."""

    def __init__(self, chunked: ChunkedForward, chunks: list[dict[str, Any]]) -> None:
        self.block, self.forward, self.attention = chunked.module, chunked.forward, chunked.attention
        self.chunks = chunks
        self.inputs: list[Tensor] = []  # of self-attention, from the chunks that have reached it
        self.attended: list[Tensor] = []  # its outputs, for the chunks that have not gone on yet
        self.outputs: list[Any] = []

    def run_next(self) -> list[Any]:
        """Run the next chunk and all after it, and return their outputs."""
        stand_in = copy.copy(self.block)  # it shares the layers, and leaves the block as other threads see it
        vars(stand_in)[self.attention] = self._attend
        output = self.forward(stand_in, **self.chunks[len(self.inputs)])
        self.outputs.insert(0, output)
        return self.outputs

    def _attend(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.inputs.append(hidden_states)
        if len(self.inputs) < len(self.chunks):
            self.run_next()
        else:
            whole, sizes = torch.cat(self.inputs, 1), [part.shape[1] for part in self.inputs]
            for part, same in zip(self.inputs, whole.split(sizes, 1), strict=True):
                part.data = same  # the waiting chunks hold these tensors, so this frees their own copies
            self.inputs.clear()
            self.attended = list(getattr(self.block, self.attention)(whole, *args, **kwargs).split(sizes, 1))
        return self.attended.pop()
