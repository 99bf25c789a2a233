"""Stand-ins for the classes in version 1 pickles. Each one converts its state and becomes the present class."""

from typing import Any

from radial_attn.adapters.diffusers.patch import Patch
from radial_attn.adapters.diffusers.pipeline_runtime import PipelineRuntime
from radial_attn.errors import InputError
from radial_attn.families import FAMILIES
from radial_attn.grid import TokenGrid


class Discarded:
    """Receives cached state, such as layouts and routes, which the next forward builds again."""


def built_in_grid(config: Any, inputs: Any) -> TokenGrid:
    """Marks a pickled `Family` as a built-in one, which `Patch1` replaces with the present definition."""
    raise InputError("this Family is a copy of a built-in one from an earlier release; call radial_attn.apply again")


class Run1(PipelineRuntime):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = PipelineRuntime  # type: ignore[assignment]
        self.__setstate__({**state, "version": 1, "model": state["report"].model, "settings": vars(state["settings"])})


class Patch1(Patch):
    def __setstate__(self, state: dict[str, Any]) -> None:
        family, runtime = state["family"], state.pop("run")
        if family.grid is built_in_grid:
            family = next((ours for ours in FAMILIES.values() if ours.name == family.name), family)
        for site in state["sites"]:
            vars(site.layer).clear()
            site.layer.__init__()
        if state["sharding"] is not None:
            state["sharding"].ring_degree = 1
        del state["_planned"]
        sites = [vars(site) for site in state["sites"]]
        self.__class__ = Patch  # type: ignore[assignment]
        state |= {"version": 1, "runtime": runtime, "family": family, "sites": sites, "_forward": None}
        self.__setstate__(state)
