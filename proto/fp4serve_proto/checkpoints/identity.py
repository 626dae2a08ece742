"""A checkpoint's name, revision and digests, which the server and an engine work out alike."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from enum import StrEnum
from pathlib import Path
from typing import Any

import xxhash

from fp4serve_proto.checkpoints.cache import Digests
from fp4serve_proto.checkpoints.hashing import (
    READERS,
    add_digests,
    hash_experts,
    hash_whole_file,
    layer_of,
)
from fp4serve_proto.checkpoints.hub_records import find_hub_record


class Scheme(StrEnum):
    """A digest starts with its scheme and a colon. Only those of one scheme can be compared."""

    HUB = "hub"  # It is made from the SHA-256 of whole files, which the hub publishes.
    XXH3 = "xxh3"  # It is made from the experts' bytes, whichever files they are in.

    @classmethod
    def of(cls, digest: str) -> "Scheme":
        return cls.HUB if digest.startswith(f"{cls.HUB}:") else cls.XXH3

    def add(self, parts: Iterable[str]) -> str:
        return f"{self}:{add_digests(parts)}"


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
        self.weight_map = weight_map
        self.files_of: dict[str, set[str]] = {}  # by layer
        for key, file in weight_map.items():
            if layer := layer_of(key):
                self.files_of.setdefault(layer, set()).add(file)
        self._files = sorted({file for files in self.files_of.values() for file in files})
        self._hub = find_hub_record(folder, self._files, (hub_options or {}) if download else None)
        self.name = self._hub.repo or folder.resolve().name
        # The scheme must not depend on the files' times, or a chmod would set shards at odds.
        self.scheme = Scheme.HUB if self._hub.repo or self._hub.digests else Scheme.XXH3
        self._parts_of: dict[Scheme, dict[str, Digests]] = {each: {} for each in Scheme}  # by file
        self._folder = folder
        self._download = download

    def __str__(self) -> str:
        return describe_model(self.name, self.revision, self.digest)

    @functools.cached_property
    def revision(self) -> str:
        """It is the hub's commit, unless a file differs from that commit's."""
        hub = self._hub
        if not hub.commit:
            return ""
        doubted = self._sha256s.keys() - hub.untouched
        is_intact = all(self._sha256s[file] == hub.digests.get(file) for file in doubted)
        return hub.commit if is_intact else ""

    @property
    def digest(self) -> str:
        """It covers the files that are here and whole, and those that the hub has digests of."""
        return self._digest_of(self._known_files, self.scheme)

    def whole_digest(self, scheme: Scheme = Scheme.XXH3) -> str:
        """Cover every file. By default, the result is the same wherever the files came from."""
        return self._digest_of(self._files, scheme)

    def layer_digest(self, layer: str, scheme: Scheme | None = None) -> str:
        scheme = scheme or self.scheme
        return scheme.add(self._parts(it, scheme).get(layer, "0") for it in self.files_of[layer])

    def known_layers(self) -> Digests:
        """Return the digest of each layer that `digest` covers in full."""
        layers = (layer for layer, files in self.files_of.items() if files <= self._known_files)
        return {layer: self.layer_digest(layer) for layer in layers}

    def fetch_experts(self) -> Path:
        """Return the folder, once it has every file that holds experts."""
        for file in self._files:
            self._fetch(file)
        return self._folder

    @functools.cached_property
    def _known_files(self) -> set[str]:
        if self.scheme is Scheme.HUB:
            return set(self._sha256s)
        hashed = self._parts_of[Scheme.XXH3]
        for file in set(self._files) - hashed.keys():
            with contextlib.suppress(OSError, ValueError):  # A shard needs only its own files.
                hashed[file] = hash_experts(self._folder / file)
        return set(hashed)

    @functools.cached_property
    def _sha256s(self) -> Digests:
        """Take the hub's word for untouched files, and hash the others that are here and whole."""
        digests = {
            file: it for file, it in self._hub.digests.items() if file in self._hub.untouched
        }

        def add(file: str) -> None:
            with contextlib.suppress(OSError, ValueError):
                digests[file] = hash_whole_file(self._folder / file)

        with ThreadPoolExecutor(READERS) as pool:
            list(pool.map(add, set(self._files) - digests.keys()))
        return digests

    def _digest_of(self, files: Iterable[str], scheme: Scheme) -> str:
        return scheme.add(part for file in files for part in self._parts(file, scheme).values())

    def _parts(self, file: str, scheme: Scheme) -> Digests:
        """Return a file's part of each layer's digest."""
        known = self._parts_of[scheme]
        if file not in known:
            is_hub = scheme is Scheme.HUB
            known[file] = self._hub_parts(file) if is_hub else hash_experts(self._fetch(file))
        return known[file]

    def _hub_parts(self, file: str) -> Digests:
        sha256 = self._sha256s.get(file) or hash_whole_file(self._fetch(file))
        return {
            layer: xxhash.xxh3_128_hexdigest(ascii((layer, sha256)).encode())
            for layer, files in self.files_of.items()
            if file in files
        }

    def _fetch(self, file: str) -> Path:
        if self._download:
            self._download(file)
        return self._folder / file
