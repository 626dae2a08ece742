"""A checkpoint's name, revision and digests, which the server and an engine work out alike."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import xxhash

from fp4serve_proto.checkpoints.hashing import add_digests, hash_experts, layer_of
from fp4serve_proto.checkpoints.hub_records import find_hub_record


def describe_model(name: str, revision: str, digest: str) -> str:
    at = f" at revision {revision}" if revision else ""
    return f"{name}{at} (digest {digest})"


class Identity:
    """It reads a file only for a digest that needs it. A bad one raises ValueError or OSError.

    Args:
        folder: It holds the checkpoint's files, or those that have been downloaded.
        weight_map: It gives each tensor's file.
        download: For a Hugging Face id, this fetches a file into the folder.
        hub_options: For an id, these may hold the hub's `token` and `local_files_only`.
    """

    def __init__(
        self,
        folder: Path,
        weight_map: Mapping[str, str],
        download: Callable[[str], object] | None = None,
        hub_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.files_of: dict[str, set[str]] = {}  # by layer
        for key, file in weight_map.items():
            if layer := layer_of(key):
                self.files_of.setdefault(layer, set()).add(file)
        self.files = sorted({file for files in self.files_of.values() for file in files})
        hub = find_hub_record(folder, self.files, (hub_options or {}) if download else None)
        self.name = hub.repo or folder.resolve().name
        self.revision = hub.commit
        self.hub_digests = hub.digests
        self._hashed: dict[str, dict[str, str]] = {}  # by file, and then by layer
        self._folder = folder
        self._download = download

    def __str__(self) -> str:
        return describe_model(self.name, self.revision, self.digest)

    @functools.cached_property
    def hub_digest(self) -> str | None:
        if self.hub_digests.keys() != set(self.files):
            return None
        joined = " ".join(sorted(self.hub_digests.values()))
        return f"hub:{xxhash.xxh3_128_hexdigest(joined.encode())}"

    @property
    def digest(self) -> str:
        """Without the hub's digests, it covers the experts in the files that are here and whole."""
        if self.hub_digest:
            return self.hub_digest
        return f"xxh3:{add_digests(self.file_digests().values())}"

    def content_digest(self) -> str:
        """Hash every expert. The result is the same wherever the files came from."""
        return f"xxh3:{add_digests(map(self.layer_digest, self.files_of))}"

    def file_digests(self) -> dict[str, str]:
        """Return the digest of the experts in each file that has been read.

        Unless the hub has digests of them all, every file that is here and whole is read first.
        """
        for file in () if self.hub_digest else set(self.files) - self._hashed.keys():
            with contextlib.suppress(OSError, ValueError):  # A shard needs only its own files.
                self._hashed[file] = hash_experts(self._folder / file)
        return {file: add_digests(by_layer.values()) for file, by_layer in self._hashed.items()}

    def layer_digest(self, layer: str) -> str:
        return add_digests(self.hash_file(file).get(layer, "0") for file in self.files_of[layer])

    def hash_file(self, file: str) -> dict[str, str]:
        if file not in self._hashed:
            if self._download:
                self._download(file)
            self._hashed[file] = hash_experts(self._folder / file)
        return self._hashed[file]
