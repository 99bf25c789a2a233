"""Opening version 1 pickles of patched models. `radial_attn/imports.py` leads their names here."""

from typing import Any

from radial_attn.adapters.diffusers.patch import Patch
from radial_attn.adapters.diffusers.pipeline_runtime import PipelineRuntime
from radial_attn.errors import InputError
from radial_attn.families import FAMILIES
from radial_attn.grid import TokenGrid


class Discarded:
    """Stands for what such a pickle holds of its last forward. All of that is made again."""


def built_in_grid(config: Any, inputs: Any) -> TokenGrid:
    """Marks the record of a built-in family, which `Patch1` swaps for this release's."""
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
        del state["_planned"]
        sites = [vars(site) for site in state["sites"]]
        self.__class__ = Patch  # type: ignore[assignment]
        state |= {"version": 1, "runtime": runtime, "family": family, "sites": sites, "_forward": None}
        self.__setstate__(state)
