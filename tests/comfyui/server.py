"""A real ComfyUI on loopback, with this repository among its custom nodes, driven through its HTTP API."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener
from uuid import uuid4

import torch
from safetensors.torch import load_file

ROOT = Path(__file__).parents[2]


class Graph(dict):
    """A prompt in the format of the API."""

    def add(self, kind, **inputs):
        """Returns the link to the new node's first output."""
        self[name := str(len(self))] = {"class_type": kind, "inputs": inputs}
        return [name, 0]


class Server:
    def __init__(self, folder, port):
        self.folder, self.url, self.log = folder, f"http://127.0.0.1:{port}", folder / "log.txt"

    def ask(self, path, body=None):
        try:
            with build_opener(ProxyHandler({})).open(self.url + path, body and json.dumps(body).encode()) as reply:
                return json.load(reply)
        except HTTPError as error:
            raise AssertionError(error.read().decode()) from None

    def run(self, graph, latent):
        """The values of `latent`, and what was logged meanwhile. An error in a node is raised as a RuntimeError."""
        name, start = uuid4().hex, self.log.stat().st_size
        graph.add("SaveFlat", latent=latent, name=name)
        job = self.ask("/prompt", {"prompt": graph})["prompt_id"]
        while not (history := self.ask(f"/history/{job}")):
            time.sleep(0.1)
        for kind, message in history[job]["status"]["messages"]:
            if kind == "execution_error":
                raise RuntimeError(message["exception_message"] + "".join(message["traceback"][-4:]))
        flat = load_file(self.folder / "output" / f"{name}.safetensors")["flat"]
        return flat, self.log.read_bytes()[start:].decode(errors="replace")


@contextmanager
def serving(comfyui, folder):
    """All that the server writes goes to `folder`. The node is installed as a user would: by a copy of its files."""
    pack = folder / "custom_nodes" / "radial-attn"
    for part in ("radial_attn", "example_workflows"):
        shutil.copytree(ROOT / part, pack / part)
    for part in ("__init__.py", "pyproject.toml"):
        shutil.copy(ROOT / part, pack)
    shutil.copy(Path(__file__).with_name("helper_nodes.py"), pack.parent)
    (folder / "output").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = Server(folder, port)
    command = [os.environ.get("COMFYUI_PYTHON", sys.executable), "-u", "main.py", "--listen", "127.0.0.1"]
    command += ["--port", str(port), "--base-directory", str(folder), "--database-url", "sqlite:///:memory:"]
    command += [
        "--disable-api-nodes",
        "--use-pytorch-cross-attention",
        *(() if torch.cuda.is_available() else ["--cpu"]),
    ]
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TRITON_INTERPRET")}
    with (
        server.log.open("wb") as log,
        subprocess.Popen(command, cwd=comfyui, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            while process.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.5)
            assert process.poll() is None, server.log.read_text(errors="replace")
            yield server
        finally:
            process.kill()
