"""`radial-attn compare`."""

import inspect
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from radial_attn.cli.options import Options

_NOT_HERE = ("prompt_file", "measure", "use_sequence_parallel", "ulysses_degree")
_OUTPUT = Option("--output", "-o", help="The video. NAME.json and NAME-recall.png go beside it. [default: compare.mp4]")


def compare(**flags: Any) -> None:
    """Make one video with dense and with radial attention, and measure the difference.

    It writes the two side by side, PSNR and SSIM by frame, the times and the recall map. The flags are generate's.
    """
    from radial_attn.cli.comparison import run

    run(Options(**{**flags, "output": flags["output"] or Path("compare.mp4")}, measure=True))


compare.__annotations__ = {name: kind for name, kind in Options.__annotations__.items() if name not in _NOT_HERE}
compare.__annotations__["output"] = Annotated[Path | None, _OUTPUT]
compare.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [
        inspect.signature(Options).parameters[name].replace(annotation=kind)
        for name, kind in compare.__annotations__.items()
    ]
)
