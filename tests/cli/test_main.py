import subprocess
import sys

import pytest
import torch

import radial_attn
from radial_attn.cli import generation


def test_help_imports_no_heavy_library():
    code = (
        "import sys; from radial_attn.cli import main\n"
        "assert [main(words) for words in ([], ['generate', '--help'], ['mask', '-h'])] == [0, 0, 0]\n"
        "assert not {'diffusers', 'transformers', 'matplotlib'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--dense-steps" in done.stdout and "--query" in done.stdout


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
    monkeypatch.setattr(generation, "run", lambda *_: action())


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
