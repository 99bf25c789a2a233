"""A first run from the Hub, against a server on loopback that speaks the part of its protocol that the client uses."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from radial_attn import demo
from radial_attn.generation.loading.checkpoint import read_checkpoint
from radial_attn.generation.loading.hub import HubPath
from tests import tiny
from tests.published import PUBLISHED, write_stand_in

COMMIT = "1" * 40


@pytest.fixture
def hub(tmp_path):
    """Serves Mochi's stand-in. Yields the environment of a client, and the list of the files that it has fetched."""
    folder, fetched = write_stand_in(PUBLISHED["mochi"], tmp_path / "repository", shard_size="300KB"), []
    shutil.rmtree(folder / "text_encoder")
    tiny.mochi().text_encoder.save_pretrained(folder / "text_encoder", max_shard_size="10KB")
    for stray in ("dit.safetensors", "text_encoder/model-00001-of-00099.safetensors"):
        (folder / stray).write_text("No index names this file.")
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    hashes = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.answer()

        def do_GET(self):
            body, name = self.answer()
            fetched.extend([name] if name else [])
            self.wfile.write(body)

        def answer(self):
            path = unquote(urlsplit(self.path).path)
            name = file[1] if (file := re.search("/resolve/[^/]+/(.*)", path)) else None
            tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": hashes[n]} for n in files]
            info = {"id": PUBLISHED["mochi"].repository, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            body = files.get(name, b"") if name else json.dumps(tree if "/tree/" in path else info).encode()
            self.send_response(404 if name and name not in files else 200)
            for header, value in (("X-Repo-Commit", COMMIT), ("ETag", hashes.get(name)), ("Content-Length", len(body))):
                self.send_header(header, str(value))
            self.end_headers()
            return body, name

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
        others = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        yield {**others, **own, "NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}, fetched
        server.shutdown()


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("a/b", ("a/b",)),
        ("hf://a/b", ("a/b",)),
        ("https://huggingface.co/a/b/", ("a/b",)),
        ("hf://a/b@v1", ("a/b", "v1")),
        ("https://huggingface.co/a/b/tree/v1", ("a/b", "v1")),
        ("hf://a/b@v1/c d/e.gguf", ("a/b", "v1", "c d/e.gguf")),
        ("https://huggingface.co/a/b/blob/v1/c%20d/e.gguf?download=true", ("a/b", "v1", "c d/e.gguf")),
        *((text, None) for text in ("", "a", "/a/b", "a/b/c", "a/b.safetensors", "hf://a", "https://example.org/a/b")),
    ],
)
def test_the_spellings_of_a_place_on_the_hub(text, parts):
    assert HubPath.parse(text) == (parts and HubPath(*parts))


@pytest.mark.parametrize("spelling", ["{}", "hf://{}", "https://huggingface.co/{}"])
def test_every_spelling_of_a_model_gives_the_same_source(spelling, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repository, file, revision: demo.FOLDER / file)
    assert read_checkpoint(spelling.format("owner/name")).source == "owner/name"


def test_only_the_files_that_are_read_are_downloaded(hub, tmp_path):
    environment, fetched = hub
    flags = "--model mochi --prompt cat --height 32 --width 32 --frames 7 --steps 2 --device cpu --dtype bfloat16"
    command = [sys.executable, "-m", "radial_attn", "generate", *flags.split(), "--output", str(tmp_path / "a.mp4")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and (tmp_path / "a.mp4").exists(), done.stderr
    weights = [name for name in fetched if name.endswith(".safetensors")]
    assert {name.partition("/")[0] for name in weights} == {"transformer", "vae", "text_encoder"}
    assert all((".bf16" in name) != name.startswith("text_encoder") and "00099" not in name for name in weights), (
        weights
    )
