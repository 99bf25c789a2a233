"""Triton's compiler needs a process of its own, since on a CPU the tests turn its interpreter on."""

import json
import os
import subprocess
import sys
from pathlib import Path


def json_from(module, *arguments):
    """What this module prints when it is run without the interpreter."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", module, *arguments]
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout)
