"""`python -m radial_attn`, which is also what `torchrun -m radial_attn` starts."""

import sys

from radial_attn.cli import main

if __name__ == "__main__":
    sys.exit(main())
