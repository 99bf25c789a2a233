"""Fixtures of the adapters' tests."""

import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters


@pytest.fixture
def graphs(monkeypatch):
    torch.compiler.reset()
    counters.clear()
    counter = CompileCounterWithBackend("eager")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter))
    yield counter
    torch.compiler.reset()
