"""Draw the radial mask. The flags are those of `radial-attn mask`.

python examples/draw_mask.py --model hunyuan --frames 257
python examples/draw_mask.py --latent-frames 30 --tokens-per-frame 3840 --decay-factor 0.5
python examples/draw_mask.py --query 400,240,40
"""

import sys

from radial_attn.cli import main

if __name__ == "__main__":
    sys.exit(main(["mask", *sys.argv[1:]]))
