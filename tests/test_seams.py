"""A new mask, family or backend is one new file in a copy of the package, and no other edit."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import radial_attn

MASK = """
import torch
from radial_attn.layout import BlockLayout
from radial_attn.masks import FixedSelector, Mask

class Diagonal(Mask):
    def prepare(self, grid, settings):
        kept = torch.eye(-(-grid.tokens // settings.block_size), dtype=torch.bool)
        return FixedSelector(BlockLayout.from_dense(kept, grid.tokens, settings.block_size))

MASKS = {"diagonal": Diagonal()}
"""
FAMILY = """
from radial_attn.families.family import Family, patch_grid
from radial_attn.families.preset import CAUTIOUS, Preset

NAME, SETTINGS = "ToyTransformer", {**CAUTIOUS, "decay_factor": 0.4}
TOY = Preset("toy", "toy/toy", NAME, {"patch_size": (1, 2, 2)}, SETTINGS, 128, 176, 49, 2, 1.0, 16)
FAMILIES = (Family("Toy", ("blocks.*.attn1",), patch_grid, transformer_class=NAME, presets=(TOY,)),)
"""
BACKEND = """
from radial_attn.backends.reference import BACKEND as REFERENCE

class ForwardOnly(type(REFERENCE)):
    name, rank, features = "toy", -1, frozenset()

BACKEND = ForwardOnly()
"""
PROGRAM = """
import diffusers, pytest, torch, radial_attn
from radial_attn.cli import main
from tests import tiny
from tests.adapters.oracle import SPARSE, assert_same, forward, layout, masked

assert "toy" in radial_attn.backends.BACKENDS
sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 32, "num_layers": 1}
model = type("ToyTransformer", (diffusers.WanTransformer3DModel,), {})(text_dim=tiny.WIDTH, **sizes)
diagonal = radial_attn.BlockLayout.from_dense(torch.eye(18).bool(), 13 * 88, 64)
for pattern, kept in [(None, layout(decay=0.4)), ("diagonal", diagonal)]:
    with masked(kept):
        want = forward(model)
    with radial_attn.apply(model, pattern=pattern, **{**SPARSE, "backend": "toy"}) as handle:
        assert_same(forward(model), want)
    assert (handle.report().model, handle.report().backend, handle.layout) == ("toy", "toy", kept)
assert main(["generate", "--help"]) == main(["mask", "--model", "toy"]) == 0
assert main("generate --pattern diagonal --backend toy --height 64 --width 64 --frames 33 --steps 2".split()) == 0

grid = radial_attn.TokenGrid(32, 256)
x = torch.randn(1, grid.tokens, 1, 8)
for needs_gradients, backend in [(False, "toy"), (True, "reference")]:
    runtime = radial_attn.Runtime("toy", pattern="diagonal", dense_steps=0)
    runtime.attention(x.requires_grad_(needs_gradients), x, x, layer=1, grid=grid)
    assert runtime.report().backend == backend
type(radial_attn.backends.BACKENDS["toy"]).forward = None
radial_attn.sparse_attention(x, x, x, runtime.layout).sum().backward()
assert x.grad.any()
with pytest.raises(radial_attn.BackendError, match="no gradients"):
    radial_attn.sparse_attention(x, x, x, runtime.layout, backend="toy")
"""


def test_a_toy_mask_family_and_backend_need_one_file_each(tmp_path):
    package = shutil.copytree(Path(radial_attn.__file__).parent, tmp_path / "radial_attn")
    for folder, source in {"masks": MASK, "families": FAMILY, "backends": BACKEND}.items():
        (package / folder / "toy.py").write_text(source)
    paths = filter(None, [str(tmp_path), str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert " toy," in done.stdout.partition("Presets:")[2] and "calls on toy" in done.stdout
