"""Dense calls go where they would have gone without the node, and Q, K and V live no longer. Against the stand-in."""

import weakref
from types import SimpleNamespace as Namespace

import pytest
import torch

from tests.comfyui import stand_in
from tests.comfyui.sampling import FRAMES, RADIAL, SHAPE, VIDEO, patched
from tests.comfyui.stand_in import Container, Patcher, attention, dispatching, sigmas

OVERRIDE = "optimized_attention_override"


@pytest.fixture(autouse=True)
def seen(monkeypatch):
    return stand_in.install(monkeypatch)


def recording(calls, name):
    def attend(q, k, v, *args, **kwargs):
        calls.extend([name] if k.shape[1] >= VIDEO else [])
        return attention(q, k, v, *args, **kwargs)

    return dispatching(attend)


def selecting(calls, tokens=VIDEO):
    """A model whose checkpoint selects an attention for its second layer alone."""
    model = Patcher("WanModel", tokens)
    model.attention = recording(calls, "called")
    model.preferred = [Namespace(function=None), Namespace(function=recording(calls, "selected"), method="int8")]
    return model


@pytest.mark.parametrize("hold", [torch.clone, Container], ids=["tensors", "containers"])
@pytest.mark.parametrize("has_other_node", [False, True], ids=["alone", "with another node"])
def test_dense_calls_go_where_they_go_without_the_node(hold, has_other_node):
    model = selecting(calls := [])
    model.hold = hold
    if has_other_node:
        model.options[OVERRIDE] = lambda func, q, *args, **kwargs: func(2 * q, *args, **kwargs)
    without, expected = model.sample(SHAPE, sigmas(2)), calls.copy()
    assert expected == 2 * ["called", "called" if has_other_node else "selected"]
    calls.clear()
    warmup, later = patched(model, **RADIAL).sample(SHAPE, sigmas(2))
    assert calls == expected[:3]
    assert all(map(torch.equal, (*warmup, later[0]), (*without[0], without[1][0])))
    assert not torch.equal(later[1], without[1][1])


def test_each_layer_races_the_attention_that_it_would_have_run(monkeypatch, seen):
    """There is no GPU here, so the clock says that only the checkpoint's attention beats the sparse call."""
    model, timed = selecting(calls := [], 3 * VIDEO), []

    def least_time(call, device):
        calls.clear()
        call()
        timed.append(calls[0] if calls else "sparse")
        return {"selected": 1.0, "sparse": 2.0, "called": 3.0}[timed[-1]]

    monkeypatch.setattr("radial_attn.runtime.race.can_time_on", lambda device: True)
    monkeypatch.setattr("radial_attn.runtime.race.least_time", least_time)
    model.hold = Container
    with pytest.warns(UserWarning, match=r"the checkpoint's own attention \(int8\) is faster here"):
        patched(model, density=0.25, dense_layers=0, dense_steps=0).sample((1, 4, 3 * FRAMES, 16, 32), sigmas(2))
    assert [name for name in timed if name != "sparse"] == ["called", "selected"]
    assert "2 of 4 calls ran sparse" in seen.shown[0][0]


@pytest.mark.parametrize("owner", ["the model", "the checkpoint", "another node"])
def test_an_attention_that_takes_the_containers_can_free_the_tensors(owner):
    model, containers, alive, freed = Patcher("WanModel", VIDEO), [], [], []

    def hold(tensor):
        containers.append(Container(tensor.clone()))
        alive.append(weakref.ref(containers[-1].peek()))
        return containers[-1]

    def container_function(q, k, v, *args, **kwargs):
        copies = [held.take().clone() for held in (q, k, v)]
        freed.append(not any(reference() is not None for reference in alive))
        return attention(*copies, *args, **kwargs)

    function, model.hold = dispatching(attention), hold
    if owner == "the model":
        model.attention = function
    elif owner == "the checkpoint":
        model.preferred = 2 * [Namespace(function=function)]
    else:
        function = model.options[OVERRIDE] = lambda func, *args, **kwargs: func(*args, **kwargs)
    function.container_function = container_function
    patched(model, **RADIAL).sample(SHAPE, sigmas(2))
    assert freed == [True] * 3
    assert len(containers) == 12 and not any(container.held for container in containers)  # the sparse call's too


def test_a_dispatcher_that_hides_its_choice_is_reported(seen):
    def dispatcher(q, k, v, transformer_options, preferred_attention=None, **kwargs):
        return transformer_options[OVERRIDE].container_function(*map(Container, (q, k, v)), **kwargs)

    model = Patcher("WanModel", VIDEO)
    expected = model.sample(SHAPE, sigmas(1))[0][0]
    model.attention = dispatcher
    assert torch.equal(patched(model, **RADIAL).sample(SHAPE, sigmas(1))[0][0], expected)
    assert "6 calls went to ComfyUI's global attention" in seen.shown[0][0]
