import re
import subprocess
import sys

import pytest
import torch

import radial_attn
from radial_attn import generation
from radial_attn.families import PRESETS


def test_help_imports_no_heavy_library():
    code = (
        "import sys; from radial_attn.cli import main\n"
        "commands = 'generate', 'compare', 'finetune', 'distill', 'mask', 'bench', 'doctor'\n"
        "assert not any(main(words) for words in ([], ['--version'], *([name, '-h'] for name in commands)))\n"
        "assert not {'torch', 'numpy', 'diffusers', 'transformers', 'matplotlib'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--dense-steps" in done.stdout and "--query" in done.stdout


@pytest.mark.parametrize("command", ["generate", "compare", "finetune", "distill", "mask", "bench"])
def test_help_groups_the_flags_and_gives_an_example_and_the_presets(cli, command):
    text = cli(command, "--help").out
    headings = re.findall(r"^(\w.*):$", text, re.MULTILINE)
    assert len(headings) >= 5 and headings[-2:] == ["Example", "Presets"]
    assert f"  radial-attn {command} " in text.partition("Example:")[2]
    assert {"wan2.1-1.3b", "hunyuan"} <= set(re.findall(r"[\w.-]+", text.partition("Presets:")[2])) <= set(PRESETS)


@pytest.mark.parametrize("command", ["generate", "compare", "estimate"])
def test_help_leads_with_quality(cli, command):
    assert re.search(r"^\w.*:\n  (--\S+)", cli(command, "--help").out, re.MULTILINE)[1] == "--quality"


def test_version(cli):
    assert cli("--version").out == f"radial-attn {radial_attn.__version__}\n"


@pytest.mark.parametrize(
    ("words", "cause"),
    [("paint", "paint"), ("generate --hight 3", "--height"), ("generate --steps many", "--steps"), ("mask -o", "-o")],
)
def test_a_usage_error_is_one_line(cli, words, cause):
    result = cli(words)
    result.assert_refused(cause)
    assert result.status == 2


def failing(monkeypatch, action):
    monkeypatch.setattr(generation, "generate", lambda *_, **__: action())


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("action", "advice"),
    [
        (lambda: throw(torch.OutOfMemoryError("CUDA out of memory")), "--offload"),
        (lambda: torch.empty(2**60, dtype=torch.uint8), "fewer frames"),
        (
            lambda: torch.compile(torch.sin, backend=lambda *_: throw(OSError("no compiler")))(torch.ones(1)),
            "--compile",
        ),
    ],
)
def test_a_failure_of_the_machine_says_what_to_try(cli, monkeypatch, action, advice):
    failing(monkeypatch, action)
    cli("generate").assert_refused(advice)


def test_an_interrupt_ends_quietly(cli, monkeypatch):
    failing(monkeypatch, lambda: throw(KeyboardInterrupt()))
    assert cli("generate").status == 130


def test_a_bug_keeps_its_traceback(cli, monkeypatch):
    failing(monkeypatch, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        cli("generate")
