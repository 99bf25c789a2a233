"""`radial-attn fidelity`, on a tiny V-JEPA 2 with random weights."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

from radial_attn.benchmark import vjepa

CLIP = Path(__file__).parents[1] / "data" / "clips_v1" / "1.mp4"


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "num_attention_heads": 2, "num_hidden_layers": 3, "patch_size": 4, "crop_size": 64}
    config = transformers.VJEPA2Config(**sizes, pred_num_hidden_layers=1, initializer_range=0.2)
    transformers.VJEPA2Model(config).save_pretrained(folder := tmp_path_factory.mktemp("vjepa"))
    return folder


def test_at_its_own_size_the_encoder_is_the_stock_model(encoder):
    clip, stock = vjepa.read_clip(CLIP, (64, 64, 4)), transformers.VJEPA2Model.from_pretrained(encoder)
    ours, layers, outputs = vjepa.Encoder(str(encoder), (64, 64, 4), torch.device("cpu")), [], []

    def attend(layer, *inputs):
        layers.append(layer)
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2)

    ours.module.register_forward_hook(lambda _, inputs, out: outputs.extend([*inputs, out.last_hidden_state]))
    ours.run(clip, attend)
    assert layers == [0, 1, 2] and ours.grid.tokens == 512
    torch.testing.assert_close(outputs[1], stock.get_vision_features(outputs[0]), atol=1e-4, rtol=1e-4)


def test_the_table_the_json_and_the_plot(cli, encoder):
    rows = "--only adaptive --only radial --only far-field --only quality --only spark"
    Path("fidelity.png").write_text("precious")
    result = cli("fidelity --height 64 --width 128 --frames 8 --json f.json --video", CLIP, "--encoder", encoder, rows)
    assert result.status == 0, result.err
    report = json.loads(Path("f.json").read_bytes())
    scores = {(score["method"], score["setting"]): score for score in report["scores"]}
    assert (report["version"], report["layers"], scores["dense", ""]["error"]) == (1, [2], 0)
    assert 0 < scores["far-field", "wan"]["error"] < scores["radial", "wan"]["error"]
    assert 0 < scores["adaptive", "density 0.3"]["error"] < scores["adaptive", "density 0.05"]["error"]
    assert scores["adaptive", "density 0.3"]["density"] == 5 / 16
    assert scores["quality", "best"]["density"] > scores["quality", "fast"]["density"]
    assert all(f"{score['error']:.4f}" in result.out for score in scores.values())
    assert ("spark" in report["skipped"]) != (("spark", "density 0.1") in scores)
    assert "not a diffusion model" in result.out and Image.open("fidelity-2.png").width > 800
    assert report["size"] == [64, 128, 8] and Path("fidelity.png").read_text() == "precious"


def test_linear_layers_are_scored_by_the_encoders_output(cli, encoder):
    result = cli("fidelity --linears --size 64x64x4 --json f.json --video", CLIP, "--encoder", encoder)
    assert result.status == 0, result.err
    (int8,), (fp8,), (attention,) = json.loads(Path("f.json").read_bytes())["errors"].values()
    assert 0 < int8 < fp8 < 0.5 and all(f"{error:.3f}" in result.out for error in (int8, fp8, attention))
    cli("fidelity --linears --synthetic").assert_refused("a table of its own")


def test_a_tolerance_is_scored_on_every_layer(cli, encoder):
    flags = "--size 64x64x8 --tolerance 0.02 --tolerance 0.05 --json f.json"
    result = cli("fidelity --video", CLIP, "--encoder", encoder, flags)
    assert result.status == 0, result.err
    report = json.loads(Path("f.json").read_bytes())
    tight, loose = report["scores"]
    errors = torch.tensor([call["error"] for call in loose["calls"]])
    assert [call["layer"] for call in loose["calls"]] == [0, 1, 2] and result.err.count("of 0.05 at density") == 3
    assert (loose["error"], loose["worst_error"]) == pytest.approx(
        (float(errors.norm()) / 3**0.5, max(errors.tolist()))
    )
    assert loose["checked_error"] == pytest.approx(loose["error"], rel=0.2)
    assert tight["error"] < loose["error"] and tight["density"] > loose["density"]
    assert sum(loose["kinds"].values()) == pytest.approx(1) and not Path("fidelity.png").exists()
    assert f"{1 - loose['density'] / loose['one_density']['density']:.1%}" in result.out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--size 64x64", "HEIGHTxWIDTHxFRAMES"),
        ("--size 0x64x4", "height"),
        ("--size 66x64x4", "multiples of 4"),
        ("--size 64x64x1000", "ask for fewer"),
        ("--size 4096x4096x64", "the size 4096x4096x64 is too large"),
        ("--video gone.mp4", "no such file"),
        ("--only flex", "unknown row"),
        ("--tolerance nan", "tolerance is a relative error"),
        ("--tolerance 0", "--tolerance"),
        ("--tolerance 0.03 --only adaptive-int8", "give --backend"),
        ("--tolerance 0.03 --backend sage", "does not take the adaptive"),
        ("--backend int8", "goes with --tolerance"),
        ("--seeds 2", "goes with --synthetic"),
        ("--synthetic", "leave out --video"),
        ("--output plot.txt", "end the name"),
        ("--json fidelity.png", "--json"),
        ("--encoder ./gone", "V-JEPA 2's id or folder"),
    ],
)
def test_refusals(cli, encoder, flags, cause):
    cli("fidelity --size 64x64x4 --video", CLIP, "--encoder", encoder, flags).assert_refused(cause)
