"""What users saved with a release opens whole. `freeze.py` made these files."""

import gzip
import json
import pickle
import shutil
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import load_file

import radial_attn
from tests.adapters.oracle import assert_same, distance, forward
from tests.cli.conftest import cli, offline  # noqa: F401
from tests.released import freeze_d786f8c
from tests.released.freeze import BATCH, BATCH_FLAGS, COMPARE, FINETUNE, PATCHED, cache_a_tiny_wan
from tests.released.freeze_pickles import PICKLED, sample

DATA = Path(__file__).parents[1] / "data"
LORA = "pytorch_lora_weights.safetensors"
# A run that stopped halfway, and the LoRA of one that did not.
RUNS = {"run_v1": "lora_v1.safetensors", "d786f8c/run": "d786f8c/lora.safetensors"}


@pytest.fixture
def run(cli, tmp_path):  # noqa: F811
    """Run a command beside copies of the frozen files."""
    shutil.copytree(DATA, tmp_path, dirs_exist_ok=True)
    return cli


def weights(file):
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(file).items())])


def keys(record, above=""):
    """The dotted names of all that a JSON record holds."""
    inner = (keys(value, f"{above}{name}.") for name, value in record.items() if isinstance(value, dict))
    return {above + name for name in record}.union(*inner)


@pytest.mark.parametrize("lora", RUNS.values())
def test_a_lora_loads_with_its_weights_and_its_settings(run, lora):
    result = run("generate --device cpu --steps 1 --lora", lora)
    assert result.frames.shape == (5, 32, 32, 3)
    loaded = {name.replace(".adapter0.", "."): w for name, w in result.pipes[0].transformer.named_parameters()}
    for name, weight in load_file(lora).items():
        assert torch.equal(loaded[name.removeprefix("transformer.")], weight)


@pytest.mark.parametrize("folder", RUNS)
def test_a_training_run_carries_on_to_the_weights_of_an_unbroken_one(run, folder):
    halfway, unbroken = weights(f"{folder}/{LORA}").clone(), weights(RUNS[folder])
    result = run(FINETUNE, "--steps 4 --output", folder)
    assert result.status == 0 and "from step 2" in result.err
    assert distance(weights(f"{folder}/{LORA}"), unbroken) < distance(halfway, unbroken) / 20


@pytest.mark.parametrize("flags", BATCH_FLAGS)
def test_a_finished_batch_is_finished(run, flags, monkeypatch, tmp_path):
    cache_a_tiny_wan(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    result = run(BATCH, flags, "" if "--lora" in flags else "--pattern radial")  # the LoRA brings that mask
    assert result.status == 0 and "0 made, 1 already there" in result.out


def test_json_records_keep_their_keys(run):
    (old,) = (
        path for path in Path("batch_v1").glob("*.json") if "min_recall" in json.loads(path.read_bytes())["attention"]
    )
    run(BATCH, BATCH_FLAGS[-1], "--output again")
    run(COMPARE, "--output again.mp4")
    for then, now in ((old, Path("again", old.name)), (Path("comparison_v1.json"), Path("again.json"))):
        assert keys(json.loads(then.read_bytes())) <= keys(json.loads(now.read_bytes()))


def test_the_json_reports_of_d786f8c_keep_their_keys(run):
    run(freeze_d786f8c.COMPARE_LEVELS, "--output comparison.mp4")
    for name, line in freeze_d786f8c.COMMANDS.items():
        run(line, name)
    for name in ("comparison.json", *freeze_d786f8c.COMMANDS):
        assert keys(json.loads(Path("d786f8c", name).read_bytes())) <= keys(json.loads(Path(name).read_bytes()))


@pytest.mark.filterwarnings("ignore:radial_attn")
def test_the_runtimes_reports_layout_and_calibration_of_d786f8c_give_what_they_gave(run):
    from_files = freeze_d786f8c.runtimes()
    del from_files["level"]  # in a new program, a level's density is a ceiling
    for name, (pickled, output, report) in pickle.loads(Path("d786f8c/runtimes.pickle").read_bytes()).items():
        for runtime in filter(None, (pickled, from_files.get(name))):
            assert_same(freeze_d786f8c.attend(runtime), output, 1e-5)
            assert str(runtime.report()).partition("  time")[0] == str(report).partition("  time")[0]


@pytest.mark.parametrize("name", PATCHED)
def test_a_pickled_patched_transformer_runs_as_it_did_and_can_be_unpatched(name):
    saved = torch.load(DATA / f"patched_{name}_v1.pt", weights_only=False)
    model, stock = saved["model"], PATCHED[name][0]()
    assert_same(forward(model)[:, :2, ::4], saved["output"], 1e-5)
    radial_attn.apply(model).remove()
    stock.load_state_dict(model.state_dict())
    assert torch.equal(forward(model), forward(stock))
    assert distance(forward(model)[:, :2, ::4], saved["output"]) > 1e-4


@pytest.mark.filterwarnings("ignore:radial_attn. UnknownModel is not built in")
@pytest.mark.parametrize("name", PICKLED)
def test_a_version_2_pickle_runs_as_it_did_and_can_be_saved_again_and_unpatched(name):
    with gzip.open(DATA / f"patched_{name}_v2.pt.gz") as file:
        saved = torch.load(file, weights_only=False)
    patched, want = saved["patched"], saved["output"]
    again = pickle.loads(pickle.dumps(patched))
    assert_same(sample(patched), want, 1e-5)
    assert_same(sample(again), want, 1e-5)

    radial_attn.apply(patched, pattern="adaptive").remove()
    assert distance(sample(patched), want) > 1e-4
    assert b"radial_attn" not in pickle.dumps(patched)
