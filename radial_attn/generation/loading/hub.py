"""`HubPath`: a repository or a file on the Hugging Face Hub. Models, LoRAs and single files all resolve through it."""

import glob
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from radial_attn.errors import InputError, one_line

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.safetensors)", re.ASCII)
_URI = re.compile(r"hf://([^/]+/[^/@]+)(?:@([^/]+))?(?:/(.*))?")
_URL = re.compile(r"https://huggingface\.co/([^/]+/[^/?]+)(?:/(?:blob|resolve|tree)/([^/?]+))?(?:/([^?]*))?(?:\?.*)?")


@dataclass(frozen=True)
class HubPath:
    """`file` is a path within the repository, or empty for the repository itself."""

    repository: str
    revision: str | None = None
    file: str = ""

    @classmethod
    def parse(cls, text: str) -> "HubPath | None":
        """Read `OWNER/NAME`, `hf://OWNER/NAME[@REVISION][/FILE]` or a huggingface.co URL. Other text gives None."""
        if found := _URL.fullmatch(text):
            return cls(found[1], found[2] and unquote(found[2]), unquote(found[3] or ""))
        if found := _URI.fullmatch(text):
            return cls(found[1], found[2], found[3] or "")
        return cls(text) if _ID.fullmatch(text) else None

    @property
    def source(self) -> str:
        """One spelling for the repository and revision, however the user wrote them."""
        return self.repository if self.revision is None else f"hf://{self.repository}@{self.revision}"

    def download(self, file: str, fix: str = "") -> Path:
        """The path of a file in the Hub's cache. `fix` is extra advice for the error."""
        from huggingface_hub import hf_hub_download

        with self._fetching(file, fix):
            return Path(hf_hub_download(self.repository, file, revision=self.revision))

    def download_all(self, files: Iterable[str], part: str) -> None:
        """Download these files in parallel. `part` names them in the error."""
        from huggingface_hub import snapshot_download

        if patterns := list(map(glob.escape, files)):
            with self._fetching(part, "; check the free disk space too, and run the command again to resume"):
                snapshot_download(self.repository, revision=self.revision, allow_patterns=patterns)

    def tensor_names(self, file: str) -> list[str]:
        """Those in a safetensors file, of which only the header is downloaded."""
        from huggingface_hub import parse_safetensors_file_metadata

        with self._fetching(file, ""):
            return list(parse_safetensors_file_metadata(self.repository, file, revision=self.revision).tensors)

    def list_files(self, part: str, fix: str = "") -> list[str]:
        from huggingface_hub import list_repo_files

        with self._fetching(part, fix):
            return list_repo_files(self.repository, revision=self.revision)

    @contextmanager
    def _fetching(self, part: str, fix: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the Hub's client and its HTTP library share no base class
            raise InputError(
                f"{part} of {self.repository!r} could not be fetched from Hugging Face ({one_line(error)}); "
                f"check the name, the connection and `hf auth login`{fix}"
            ) from error
