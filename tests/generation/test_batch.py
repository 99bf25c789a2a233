import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from radial_attn.generation import api as generation
from radial_attn.generation.loading import checkpoint
from tests import tiny


@pytest.fixture
def batch(generate):
    def run(text, *flags):
        Path("prompts.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
        return generate(*flags, prompt="--prompt-file prompts.txt")

    return run


def written():
    """Each finished video's settings, by prompt and seed."""
    records = [json.loads(path.with_suffix(".json").read_bytes()) for path in Path("videos").glob("*.mp4")]
    return {(record["prompt"], record["seed"]): record for record in records}


def test_one_load_makes_each_line_as_a_single_run_would(batch, generate):
    result = batch("dog\r\n\r\ncat\r\ncat\r\n".encode("utf-16"), "--seed 5")
    assert result.status == 0 and len(result.pipes) == 1 and "3 made" in result.out
    assert np.array_equal(result.videos[1], generate("--seed 5").frames)
    assert written().keys() == {("dog", 5), ("cat", 5), ("cat", 6)}
    record = written()["dog", 5]
    assert record["version"] == 1 and record["attention"]["quality"] == "balanced"
    assert record["arguments"]["num_inference_steps"] == record["report"]["steps"] == 2


def test_a_rerun_makes_only_what_is_missing_or_changed(batch):
    batch("cat\ndog\n")
    again = batch("cat\ndog\n")
    assert again.status == 0 and not again.pipes and "2 already there" in again.out
    next(Path("videos").glob("dog*.mp4")).unlink()
    assert "2 made, 1 already there" in batch("bird\ndog\ncat\n").out
    assert "1 made, 0 already there" in batch("cat\n", "--steps 3").out
    assert len(list(Path("videos").glob("*.mp4"))) == 4


def test_new_weights_in_the_models_folder_make_new_videos_and_keep_the_old(batch, monkeypatch):
    monkeypatch.setattr(checkpoint, "_SMALL_FILE", 1000)  # so that the weights are sampled, as real ones are
    pipe = tiny.wan()
    pipe.save_pretrained("model")
    batch("cat", "--model model")
    (first,) = Path("videos").glob("*.json")
    record = json.loads(first.read_bytes())
    del record["weights"]  # as a version 1 record may be
    first.write_text(json.dumps(record))
    pipe.save_pretrained("model")
    assert "0 made, 1 already there" in batch("cat", "--model model").out
    pipe.transformer.blocks[1].attn1.to_v.weight.data *= 2
    pipe.save_pretrained("model")
    assert "1 made, 0 already there" in batch("cat", "--model model").out
    assert "0 made, 1 already there" in batch("cat", "--model model").out
    assert len(list(Path("videos").glob("*.mp4"))) == 2


@pytest.mark.parametrize("flag", ["--dtype bfloat16", "--tile-vae"])
def test_another_precision_or_decoding_makes_a_new_video_and_keeps_the_old(batch, flag):
    batch("cat")
    before = {path: path.read_bytes() for path in Path("videos").iterdir()}
    assert "1 made, 0 already there" in batch("cat", flag).out
    for same in (flag, "", "--dtype float32 --no-tile-vae"):
        assert "0 made, 1 already there" in batch("cat", same).out
    assert len(list(Path("videos").iterdir())) == 4 and all(path.read_bytes() == old for path, old in before.items())


def test_a_damaged_video_is_made_again_and_an_edited_one_is_kept_too(batch):
    batch("cat\ndog\nfox\nowl")
    cut, edited, unrecorded, whole = paths = sorted(Path("videos").glob("*.mp4"))
    before = [path.read_bytes() for path in paths]
    cut.write_bytes(before[0][:100])
    shutil.copy(whole, edited)
    unrecorded.with_suffix(".json").write_text("{}")
    result = batch("cat\ndog\nfox\nowl")
    assert "3 made, 1 already there" in result.out and f"{cut.name}' is damaged" in result.err
    assert [path.read_bytes() for path in paths] == before
    assert [path.read_bytes() for path in sorted(Path("videos").glob("*.bak"))] == [before[3], before[2]]


@pytest.fixture
def saved_batch(cli):
    """Run a batch on a copy of a folder in `tests/data`. Commit d786f8c wrote the one of that name."""

    def run(folder, flags=""):
        if not Path(folder).exists():
            shutil.copytree(Path(__file__).parents[1] / "data" / folder, folder)
        tiny = "--device cpu --backend reference --size 32x32x5 --steps 2"
        return cli(f"generate --prompt-file {folder}/prompts.txt --output {folder}", tiny, flags).out

    return run


@pytest.mark.parametrize(
    "flags", ["--pattern radial", "--tile-vae --dtype bfloat16 --quality fast --vae-dtype bfloat16"]
)
def test_a_batch_that_d786f8c_finished_is_finished(saved_batch, flags):
    for _ in range(2):  # the first rerun adds to the record
        assert "0 made, 1 already there" in saved_batch("batch_d786f8c", flags)


def test_the_default_does_not_take_an_earlier_radial_video_for_its_own(saved_batch):
    assert "1 made, 0 already there" in saved_batch("batch_d786f8c")
    assert "0 made, 1 already there" in saved_batch("batch_d786f8c", "--quality balanced")
    assert "0 made, 1 already there" in saved_batch("batch_d786f8c", "--pattern radial")


@pytest.mark.parametrize(("folder", "kept"), [("batch_v1", 100), ("batch_d786f8c", -20)])
def test_a_record_with_no_digest_passes_no_damaged_video_or_other_precision(saved_batch, folder, kept):
    assert "1 made" in saved_batch(folder, "--pattern radial --dtype bfloat16")
    video = Path(folder, "a-red-ball-b045938a39.mp4")
    video.write_bytes(video.read_bytes()[:kept])
    assert "1 made" in saved_batch(folder, "--pattern radial")


def test_any_prompt_makes_a_safe_file_name(batch):
    prompts = ["../../up", "-rf *; $(x) %d", "🐈", "一只猫" * 200]
    assert batch("\n".join(prompts)).status == 0
    assert {prompt for prompt, _ in written()} == set(prompts)
    assert sorted(path.name for path in Path().iterdir()) == ["prompts.txt", "videos"]


def test_bad_prompts_do_not_lose_the_others(batch, monkeypatch):
    render = generation.render

    def fail_in_mid_run(pipe, job, prompt, *args, **kwargs):
        with pipe.transformer.blocks[1].register_forward_hook(lambda *_: 1 / 0 if prompt == "boom" else None):
            return render(pipe, job, prompt, *args, **kwargs)

    monkeypatch.setattr(generation, "render", fail_in_mid_run)
    result = batch(b"boom\nbe\x07ll\ncat\n")
    assert result.status == 1 and written().keys() == {("cat", 0)}
    for line in ("line 1: ZeroDivisionError", "line 2: it holds the control character", "2 of 3 prompts failed"):
        assert f"error: {line}" in result.err


@pytest.mark.parametrize(("flags", "cause"), [("-o x.mp4", "names a folder"), ("-o prompts.txt", "cannot make")])
def test_the_output_must_be_a_folder(batch, flags, cause):
    batch("cat", flags).assert_refused(cause)


def test_names_stay_the_same_from_release_to_release(cli):
    """Otherwise an upgrade would make a half-finished batch start again."""
    Path("prompts.txt").write_text("a red ball")
    assert cli("generate --prompt-file prompts.txt --frames 5 --steps 1 --pattern radial --measure").status == 0
    assert [path.name for path in Path("videos").glob("*.mp4")] == ["a-red-ball-996c8c8a64.mp4"]
    assert "1 made" in cli("generate --prompt-file prompts.txt --frames 5 --steps 1 --far-field").out
