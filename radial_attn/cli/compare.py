"""`radial-attn compare`."""

from typing import Any

import typer

from radial_attn import demo, generation
from radial_attn.cli.console import say
from radial_attn.cli.flags import with_flags
from radial_attn.cli.generate import DEFAULTS, FLAGS, parsed

_NOT_IN_COMPARE = ("prompt_file", "measure", "query", "use_sequence_parallel", "ulysses_degree")
_COMPARE_FLAGS = {
    heading: {name: kind for name, kind in flags.items() if name not in _NOT_IN_COMPARE}
    for heading, flags in FLAGS.items()
}


@with_flags(_COMPARE_FLAGS, DEFAULTS)
def compare(prompt: str | None, **flags: Any) -> None:
    """Make one video with dense and with radial attention, and measure the difference.

    It writes the two side by side. Beside that file go NAME.json, with PSNR and SSIM by frame, and NAME-recall.png.
    """
    result = generation.compare(prompt, **parsed(flags))
    scores, seconds = result.scores, result.denoising_seconds
    worst = scores.psnr_by_frame.index(min(scores.psnr_by_frame))
    typer.echo(
        f"{result.report}\n"
        f"Against dense: PSNR {scores.psnr:.1f} dB and SSIM {scores.ssim:.4f}; at worst, in frame {worst}, "
        f"{scores.psnr_by_frame[worst]:.1f} dB and {scores.ssim_by_frame[worst]:.4f}\n"
        f"Denoising took {seconds['dense']:.1f} s dense and {seconds['radial']:.1f} s radial "
        f"({seconds['dense'] / seconds['radial']:.2f}x), any compiling included\n"
        f"Wrote {', '.join(map(typer.format_filename, result.files))}"
    )
    if result.report.recall is None:
        say("warning: no call ran sparse, so there is no recall map")
    if flags["model"] is None:
        typer.echo(demo.NOTICE)
