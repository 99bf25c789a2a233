import json
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pytest
from safetensors.numpy import load_file
from skimage.metrics import structural_similarity

from radial_attn.generation import api as generation
from radial_attn.generation import comparison

SPARSE = "--height 128 --width 176 --frames 49 --block-size 64 --dense-steps 0 --dense-layers 0 --seed 3"


@pytest.fixture
def compare(cli, saved, monkeypatch):
    for name in ("load_pipeline", "write_video"):  # those that `cli` watches
        monkeypatch.setattr(comparison, name, getattr(generation, name))
    tiny = "--device cpu --backend reference --steps 2 --prompt cat --height 32 --width 32 --frames 5 --model"
    return lambda *flags: cli("compare", tiny, saved("wan"), *flags)


def test_it_shows_and_scores_the_two_videos_that_generate_makes(compare, generate):
    dense, radial = generate(SPARSE, "--pattern dense").frames, generate(SPARSE, "--far-field").frames
    result = compare(SPARSE, "--far-field", ["-o", "a $cat, 100%.v2.mp4"])
    assert len(result.pipes) == 1 and not np.array_equal(dense, radial)
    assert np.array_equal(result.frames[:, 16:144], np.concatenate([dense, radial], axis=2))
    assert np.array_equal(result.frames[:, -128:, 176:], np.minimum(4 * np.abs(dense.astype(int) - radial), 255))
    assert iio.imread("a $cat, 100%.v2.mp4").shape == result.frames.shape
    assert iio.imread("a $cat, 100%.v2-recall.png").shape[1] > 300

    record = json.loads(Path("a $cat, 100%.v2.json").read_bytes())
    errors = np.square(dense.astype(float) - radial).mean((1, 2, 3))
    assert record["psnr_by_frame"] == pytest.approx(10 * np.log10(255**2 / errors))
    assert record["psnr"] == pytest.approx(10 * np.log10(255**2 / errors.mean()))
    assert record["ssim_by_frame"][30] == pytest.approx(structural_similarity(dense[30], radial[30], channel_axis=2))
    assert record["ssim"] == pytest.approx(np.mean(record["ssim_by_frame"]))
    assert (record["version"], record["seed"], record["attention"]["far_field"]) == (1, 3, True)
    assert record["denoising_seconds"].keys() == {"dense", "radial"} and len(record["report"]["recall"]["mean"]) == 2
    assert f"PSNR {record['psnr']:.1f} dB" in result.out and "blocks.1.attn1  0." in result.out


def test_several_settings_share_one_dense_run_and_its_floor(compare, generate):
    size, other = "--height 128 --width 176 --frames 49 --guidance 1", "--quality fast --density 0.3 --dense-steps 0"
    other += " --backend reference"
    result = compare(size, "--dtype bfloat16 --far-field", ["--also", other])
    assert np.array_equal(result.frames[:, 16:144, 352:], generate(size, "--dtype bfloat16", other).frames)
    record = json.loads(Path("compare.json").read_bytes())
    (also,) = record["also"]
    assert also["attention"]["quality"] == "fast" and "far_field" not in also["attention"]
    assert record["floor"]["psnr"] > also["psnr"] and result.frames[:, -128:, :176].any()
    assert f"{also['name']}: " in result.out and f"PSNR {record['floor']['psnr']:.1f} dB" in result.out
    assert f"    {also['report']['verdict']}\n" in result.out and result.out.count("attention's error: ") == 2


def test_equal_videos_give_valid_json_and_a_warning(compare):
    result = compare("--backend auto --no-floor")
    assert result.status == 0 and "no recall map" in result.err and "the same video as dense" in result.out
    record = json.loads(Path("compare.json").read_bytes(), parse_constant=pytest.fail)
    assert (record["psnr"], record["psnr_by_frame"], record["ssim"]) == (None, [None] * 5, 1)
    assert record["floor"] is None and not result.frames[:, -32:].any()


def test_a_row_that_skipped_nothing_says_so_and_why(compare):
    others = ("--quality fast", "--dense-steps 1.0", "--dense-layers 9", "--dense-steps 0 --density 1")
    sparse = "--pattern adaptive --density 0.1 --dense-steps 0"
    also = [["--also", flags + (" --backend reference" if number else "")] for number, flags in enumerate(others)]
    result = compare("--height 64 --width 128 --frames 49 --guidance 1 --no-floor", sparse, *also)
    record = json.loads(Path("compare.json").read_bytes())
    assert record["why_dense"] is None and result.out.count(": ran dense, in ") == 4 and "inf" not in result.out
    causes = ("Name a backend", "every step dense", "covers every layer", "keeps every block")
    for row, cause in zip(record["also"], causes, strict=True):
        (line,) = (line for line in result.out.splitlines() if line.startswith(f"  {row['name']}: "))
        assert cause in row["why_dense"] and line.endswith(row["why_dense"])


@pytest.mark.parametrize("taken", ["compare.mp4", "compare.json", "compare-recall.png", "compare-choices.png"])
def test_the_default_name_is_free_for_all_its_files(compare, taken):
    Path(taken).write_text("precious")
    assert "Wrote compare-2.mp4, compare-2.json" in compare("--no-floor").out
    assert Path(taken).read_text() == "precious"


def test_the_scores_replace_only_other_scores(compare):
    Path("data.json").write_text('{"precious": 1}')
    compare("-o data.mp4").assert_refused("would replace 'data.json'")
    Path("data.json").write_bytes((Path(__file__).parents[1] / "data" / "comparison_v1.json").read_bytes())
    result = compare("-o data.mp4 --no-floor", ["--prompt", "fox " * 128 + "at night"])
    assert result.status == 0 and result.err.count("These were cut: 'at night'") == 1


def test_a_calibration_from_one_command_serves_the_other(compare, generate):
    radial = compare(SPARSE, "--guidance 1 --min-recall 0.5 --save-calibration a.safetensors --no-floor").frames[
        :, 16:144, 176:
    ]
    reused = generate(SPARSE, "--guidance 1 --min-recall 0.5 --calibration a.safetensors")
    assert np.array_equal(reused.frames, radial) and "recall" not in reused.out
    assert "recall" in generate(SPARSE, "--guidance 1 --min-recall 0.5 --save-calibration b.safetensors").out
    first, second = (load_file(name) for name in ("a.safetensors", "b.safetensors"))
    assert first and first.keys() == second.keys()
    for name, values in first.items():
        np.testing.assert_array_equal(values, second[name])
    generate("--min-recall 0.5 --calibration b.safetensors").assert_refused("for 13 frames of 88 tokens")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--pattern dense", "makes the dense video itself"),
        ("--prompt-file prompts.txt", "No such option"),
        ("-o absent/x.mp4", "does not exist"),
        ("-o taken.mp4", "a folder"),
        ("--min-recall 2", "at most 1"),
        (["--also", "--seed 0"], "not 'seed'"),
        (["--also", "--quality good"], "quality must be"),
        (["--also", "--pattern dense"], "makes the dense video itself"),
        (["--also", "fast"], "unexpected extra argument"),
        (["--also", "--quality 'fast"], "no closing quotation"),
    ],
)
def test_bad_input(compare, flags, cause):
    Path("taken-recall.png").mkdir()
    compare(flags).assert_refused(cause)
