"""Splitting a transformer's video tokens among several processes, and gathering its output."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from radial_attn.adapters.diffusers.internals import context_parallel_group
from radial_attn.adapters.diffusers.model_tree import find_modules
from radial_attn.errors import InputError
from radial_attn.families import FAMILIES, Family
from radial_attn.families.family import Shard
from radial_attn.grid import TokenGrid, ceil_div
from radial_attn.parallel import Shards
from radial_attn.parallel.peers import Peers

# The hooks that average gradients, by tensor. They are kept outside the `Sharding`, which is pickled with its model.
_averaging: WeakKeyDictionary["Sharding", WeakIdKeyDictionary] = WeakKeyDictionary()


def shard_plan_of(family: Family) -> tuple[Shard, ...]:
    if not family.shard_plan:
        able = ", ".join(other.name for other in FAMILIES.values() if other.shard_plan)
        raise InputError(f"sequence parallelism covers {able}, not {family.name}; run it in one process")
    return family.shard_plan


def ring_of_diffusers(context: Any, grid: TokenGrid) -> tuple[Shards | None, int]:
    """The shards and the degree of ring attention, if `enable_parallelism` has asked for that in this config."""
    if context is None or context.ring_degree == 1:
        return None, 1
    if grid.video_end != grid.tokens:
        raise InputError(
            "enable_parallelism splits this model's text too, and ring attention needs all of it on each rank; "
            "call radial_attn.parallelize with that ring_degree in its place"
        )
    return Shards.of(grid.tokens, context_parallel_group(context)), context.ring_degree


def peers_of_diffusers(context: Any, heads: int) -> Peers | None:
    """The ranks among which `enable_parallelism` deals the heads. If they do not divide, the last rank has fewer."""
    if context is None:
        return None
    group = context_parallel_group(context)
    others = [ceil_div(heads, group.size())] * (group.size() - 1)
    return Peers(group.group_name, (*others, heads - sum(others)))


class Sharding:
    """The hooks that make one transformer work on this rank's tokens only."""

    def __init__(
        self, transformer: nn.Module, family: Family, group: "dist.ProcessGroup | None", ring_degree: int
    ) -> None:
        self.transformer, self.group, self.ring_degree = transformer, group, ring_degree
        self.shards: Shards | None = None  # those of the current forward
        self._hooks = [self._hook_output()]
        for cut in shard_plan_of(family):
            for module in find_modules(transformer, cut.modules):
                names = list(inspect.signature(type(module).forward).parameters)[1:]
                if cut.argument is None:
                    self._hooks.append(module.register_forward_hook(_ShardHook(self, cut).output))
                elif cut.argument in names:
                    hook = _ShardHook(self, cut, names.index(cut.argument))
                    self._hooks.append(module.register_forward_pre_hook(hook.argument, with_kwargs=True))

    def remove(self) -> None:
        for hook in (*self._hooks, *_averaging.pop(self, {}).values()):
            hook.remove()

    def _hook_output(self) -> Any:
        return self.transformer.get_submodule("proj_out").register_forward_hook(self._gather)

    def start(self, grid: TokenGrid, inputs: Mapping[str, Any], device: torch.device) -> Shards | None:
        """The shards of a forward, or None if there is nothing to share and each rank does all of it."""
        self._hooks[0].remove()
        self._hooks[0] = self._hook_output()  # loading or unloading a LoRA can replace that layer
        ranks = dist.get_world_size(self.group)
        self.shards = Shards.of(grid.video_end, self.group) if 1 < ranks <= grid.video_end else None
        if ranks > 1:
            self._check_same_inputs([inputs["hidden_states"], inputs["encoder_hidden_states"]], device)
        if self.shards is not None and torch.is_grad_enabled():
            self._average_gradients([*self.transformer.parameters(), *tree_leaves(dict(inputs))])
        return self.shards

    def _average_gradients(self, values: list[Any]) -> None:
        """Every rank computes the whole loss, so the mean of the ranks' gradients is that of one process.

        Averaging once more, as `DistributedDataParallel` does, changes nothing.
        """
        hooks = _averaging.setdefault(self, WeakIdKeyDictionary())
        for value in values:
            if isinstance(value, Tensor) and value.requires_grad and value not in hooks:
                hooks[value] = value.register_hook(partial(_mean_over_ranks, self.group))

    def _check_same_inputs(self, tensors: list[Tensor], device: torch.device) -> None:
        """Ranks with different noise would each denoise a part of another video, and nothing would fail."""
        mine = torch.stack([_fingerprint(tensor) for tensor in tensors]).to(device)
        everyone = [torch.empty_like(mine) for _ in range(dist.get_world_size(self.group))]
        dist.all_gather(everyone, mine, group=self.group)
        prints = torch.stack(everyone).cpu()
        gaps = (prints - prints[0]).abs()
        if (gaps[..., 0] > 0).any() or (gaps[..., 1:] > 0.05 * prints[0, :, 1:2]).any():
            raise InputError(
                "the ranks were given different noise, prompts or sizes; pass the same arguments, and a generator "
                "with the same seed, on every rank"
            )

    def _gather(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        shards = self.shards
        output = output if shards is None else shards.gather(output)
        if output.requires_grad:  # checkpointing runs this forward's blocks again, perhaps after other forwards
            output.register_hook(lambda _: setattr(self, "shards", shards))
        return output


class _ShardHook:
    def __init__(self, sharding: Sharding, cut: Shard, position: int = 0) -> None:
        self.sharding, self.cut, self.position = sharding, cut, position

    def output(self, module: nn.Module, args: Any, output: Any) -> Any:
        return self._local(output)

    def argument(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[Any, Any]) -> tuple[Any, Any]:
        name, at = self.cut.argument, self.position
        if name in kwargs:
            return args, {**kwargs, name: self._local(kwargs[name])}
        return tuple(self._local(value) if index == at else value for index, value in enumerate(args)), kwargs

    def _local(self, value: Any) -> Any:
        shards = self.sharding.shards
        if shards is None or value is None:
            return value
        if isinstance(value, tuple):
            return tuple(self._local(item) for item in value)
        if isinstance(value, int):
            return min(max(value - shards.start, 0), shards.size)
        return shards.take(value, self.cut.dim) if value.dim() > self.cut.dim else value


def _mean_over_ranks(group: "dist.ProcessGroup | None", grad: Tensor) -> Tensor:
    share = (grad / dist.get_world_size(group)).contiguous()
    dist.all_reduce(share, group=group)
    return share


def _fingerprint(tensor: Tensor) -> Tensor:
    """The count, the norm and eight partial sums. Other noise moves a sum by about half the norm; rounding does not."""
    flat = tensor.detach().flatten().double()
    return torch.stack([flat.new_tensor(len(flat)), flat.norm(), *(flat[start::8].sum() for start in range(8))])
