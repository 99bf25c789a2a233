"""Programs and command lines that were written for a release keep working."""

import json
from pathlib import Path

import pytest

from radial_attn.backends import BACKENDS, Feature
from radial_attn.cli import main
from tests.released import surface

DATA = Path(__file__).parents[1] / "data"
FILES = {"f7a5772": "surface_v1.json", "d786f8c": "d786f8c/surface.json"}
FROZEN = {release: json.loads((DATA / name).read_bytes()) for release, name in FILES.items()}
# These flags default to None, so that the command can tell whether they were given. Their help names the default.
APPLIED_LATER = {
    **dict.fromkeys(("generate", "compare", "estimate"), ("--pattern",)),
    **dict.fromkeys(("mask", "fidelity"), ("--output", "-o")),
    "finetune": ("--decay-factor", "--decay_factor"),
}
# In `adaptive_attention`, a density of None is still 0.15 unless there is a tolerance, which was added later.
SAME_MEANING = {("density", "0.15", "None")}


def rows(part):
    return [(release, name) for release, record in FROZEN.items() for name in record[part]]


def assert_takes_the_same_calls(now, then):
    by_name = {name: (kind, default) for name, kind, default in now}
    for place, (name, kind, default) in enumerate(then):
        assert name in by_name, f"{name} has gone"
        is_kept = by_name[name][1] == default or (name, default, by_name[name][1]) in SAME_MEANING
        assert default is None or is_kept, f"the default of {name} has changed"
        if kind == "KEYWORD_ONLY":
            assert by_name[name][0] in (kind, "POSITIONAL_OR_KEYWORD")
        else:
            assert now[place][:2] == [name, kind], f"{name} has moved"
    for name in by_name.keys() - {name for name, _, _ in then}:
        assert by_name[name][1] is not None or by_name[name][0].startswith("VAR_"), f"{name} is new, and required"


@pytest.mark.parametrize(("release", "name"), rows("signatures"))
def test_a_public_name_takes_the_calls_that_it_took(release, name):
    then, now = FROZEN[release]["signatures"][name], surface.describe(surface.resolve(name))
    assert release != "f7a5772" or name in surface.signatures()
    assert set(then.get("bases", ())) <= set(now.get("bases", ()))
    if "parameters" in then:
        assert_takes_the_same_calls(now["parameters"], then["parameters"])
    for member, parameters in then.get("members", {}).items():
        assert (now["members"][member] is None) == (parameters is None), member
        assert_takes_the_same_calls(now["members"][member] or [], parameters or [])


@pytest.mark.parametrize(
    "changed",
    [lambda b, a=1: 0, lambda a, b=2: 0, lambda a, *, b=1: 0, lambda a: 0, lambda a, b=1, *, c: 0],
    ids=["reordered", "default", "keyword-only", "removed", "required"],
)
def test_a_break_is_noticed(changed):
    with pytest.raises(AssertionError):
        assert_takes_the_same_calls(surface.parameters(changed), surface.parameters(lambda a, b=1: 0))


@pytest.mark.parametrize(("release", "command"), rows("flags"))
def test_a_command_takes_the_flags_that_it_took(release, command):
    now = surface.flags()[command]
    for spelling, then in FROZEN[release]["flags"][command].items():
        if spelling in APPLIED_LATER.get(command, ()):
            (flag,) = (flag for flag in surface.commands()[command].params if spelling in flag.opts)
            assert then["default"] in flag.help
            then = {**then, "default": None}
        assert now[spelling] == then, spelling


@pytest.mark.parametrize(
    ("flag", "choices"),
    [
        ("--pattern", "radial dense wan hunyuan"),
        ("--offload", "none model group sequential"),
        ("--dtype", "bfloat16 float16 float32"),
        ("--backend", "auto hopper triton reference int8 flashinfer sage"),
    ],
)
def test_a_flag_keeps_its_choices(capsys, flag, choices):
    for choice in choices.split():
        assert main(["generate", flag, choice, "--device", "absent"]) == 1
        assert "unknown device" in capsys.readouterr().err


def test_the_documented_table_of_backends_has_their_features():
    assert Feature.GRADIENTS in BACKENDS["reference"].features
