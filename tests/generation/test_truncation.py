"""A run says which words its text encoders do not read. A tiny model's tokenizer has a token for each byte."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest
from diffusers.pipelines.hunyuan_video import pipeline_hunyuan_video_image2video

from tests.published import PUBLISHED

WORDS = [f"w{number}" for number in range(600)]


def cuts(result, name="the prompt"):
    """The words that the run says were cut from a text for the first text encoder, once for each time it says so."""
    assert result.status == 0, result.err
    found = re.findall(rf"warning: {name} is too long for the text encoder.* These were cut: (.*)", result.err)
    return [ast.literal_eval(words) for words in found]


def test_the_words_that_are_named_are_those_that_change_nothing(generate):
    def run(last_word, ending):
        return generate(prompt=["--prompt", "fox " * 127 + f"{last_word} {ending}"])  # 511 bytes, and then the ending

    first = run("owl", "by day")
    assert cuts(first) == ["by day"] and "only 128 of 130 words" in first.err
    assert np.array_equal(first.frames, run("owl", "at night").frames)
    assert not np.array_equal(first.frames, run("owk", "by day").frames)
    assert cuts(run("owl", "")) == []


def test_a_negative_prompt_and_a_batchs_lines_are_named(generate):
    untidy = "it\u2019s  " + "fox " * 126 + "a sleeping cat"  # the pipeline mends the apostrophe and the spaces
    result = generate(["--negative-prompt", untidy])
    assert cuts(result, "the negative prompt") == ["sleeping cat"] and cuts(result) == []
    Path("prompts.txt").write_bytes(("cat\n" + "猫" * 170 + "在草地上").encode())
    result = generate(prompt="--prompt-file prompts.txt")
    assert cuts(result, "the prompt on line 2") == ["在草地上"] and result.err.count("too long") == 1


def test_the_built_in_model_cuts_from_the_start(cli):
    """Its tokenizer also puts 512 tokens of filler before a prompt, and to lose those is no loss."""
    tiny = "generate --size 32x32x5 --steps 1"
    assert cuts(cli(tiny)) == [] and cuts(cli(tiny, ["--prompt", "a red " + "ball " * 512])) == ["a red"]


def test_a_caption_is_named(finetune):
    Path("clips/1.txt").write_text("fox " * 128 + "in snow")
    assert cuts(finetune("--steps 1"), "the caption of 'clips/1.mp4'") == ["in snow"]


@pytest.mark.parametrize(
    "name", ["hunyuan", "hunyuan-i2v", "hunyuan1.5", "mochi", "cogvideox", "ltx", "ltx2", "kandinsky5"]
)
def test_every_family_that_cuts_says_so(generate, media, copy_of, monkeypatch, name):
    # Older releases look for this token of Llama's, which the stand-in numbers differently.
    monkeypatch.setitem(pipeline_hunyuan_video_image2video.DEFAULT_PROMPT_TEMPLATE, "double_return_token_id", 3)
    folder = copy_of(name)
    for template in folder.glob("tokenizer/chat_template.jinja"):  # the stand-in's shortens a prompt itself
        template.write_text(template.read_text().replace("[-99:]", ""))
    result = generate(PUBLISHED[name].flags, model=folder, prompt=["--prompt", " ".join(WORDS)])
    (cut,) = cuts(result)
    kept = int(re.search(r"the text encoder, .* only (\d+) of 600 words", result.err)[1])
    assert cut.startswith(f"{WORDS[kept]} ") and cut.endswith(" w599")
    assert ("the second text encoder, which takes 77" in result.err) == (
        name in ("hunyuan", "hunyuan-i2v", "kandinsky5")
    )
