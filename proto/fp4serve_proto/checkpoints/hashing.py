"""Hashes every byte of a file's routed experts, layer by layer, or else the whole file.

A layer's digest is the sum of the hashes of small pieces, each of which covers its tensor's name
and its own place in it. So pieces can be hashed in any order, and the digest does not depend on how
the tensors are spread over files, or on what else those hold. It guards against mistakes, and not
against forgery.
"""

import hashlib
import logging
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from fp4serve_proto.checkpoints.cache import Digests, cached
from fp4serve_proto.checkpoints.header import Entry, read_entries

READERS = 8  # The volume may be remote, so there are more of them than a small host has cores.

# Granite keeps its experts in two tensors beside the router.
_EXPERT_KEY = re.compile(r"(.*?)\.experts\.|(.*\.block_sparse_moe)\.(?:input|output)_linear\.")
_PIECE_BYTES = 1 << 20  # Changing it changes every digest.
_PIECES_PER_TASK = 64
_MIN_CACHED_BYTES = 8 << 20  # A smaller file is hashed within a few milliseconds.
_SETTLED_SECONDS = 2  # Some file systems give two writes this close together the same time.

_Piece = tuple[str, Entry, int]  # layer, tensor, start

_log = logging.getLogger(__name__)


def layer_of(key: str) -> str | None:
    """Return the layer that a tensor belongs to, if it is a routed expert's."""
    match = _EXPERT_KEY.match(key)
    return f"{match[1] or match[2]}.experts" if match else None


def add_digests(digests: Iterable[str]) -> str:
    return f"{sum(int(digest, 16) for digest in digests) % 2**128:032x}"


def hash_experts(path: Path) -> Digests:
    """Return this file's part of each layer's digest. A bad file raises ValueError or OSError."""
    return _hash_once(path, "the experts in", _hash_layers)


def hash_whole_file(path: Path) -> str:
    """Return the digest that the hub would give this file. It raises as `hash_experts` does."""
    return _hash_once(path, "all of", _hash_as_the_hub_does)["sha256"]


def _hash_once(path: Path, extent: str, compute: Callable[[Path], Digests]) -> Digests:
    status = path.stat()
    if status.st_size < _MIN_CACHED_BYTES or time.time() < status.st_ctime + _SETTLED_SECONDS:
        return compute(path)

    def log_and_compute() -> Digests:
        _log.info("hashing %s %s", extent, path)
        return compute(path)

    # A copy can keep the size and mtime of the file that it replaces, but not the ctime.
    stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return cached(f"{extent} {path.resolve()}", stamp, log_and_compute)


def _hash_as_the_hub_does(path: Path) -> Digests:
    read_entries(path)  # It refuses a file that is still being copied.
    with path.open("rb") as file:
        return {"sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def _hash_layers(path: Path) -> Digests:
    pieces = [
        (layer, entry, start)
        for entry in sorted(read_entries(path), key=lambda each: each.offset)
        if (layer := layer_of(entry.name))
        for start in range(0, entry.nbytes or 1, _PIECE_BYTES)
    ]
    tasks = [pieces[at : at + _PIECES_PER_TASK] for at in range(0, len(pieces), _PIECES_PER_TASK)]
    by_layer = defaultdict(list)
    with ThreadPoolExecutor(READERS) as pool:  # After an error, `map` cancels the other tasks.
        for hashed in pool.map(partial(_hash_pieces, path), tasks):
            for layer, digest in hashed:
                by_layer[layer].append(digest)
    return {layer: add_digests(digests) for layer, digests in by_layer.items()}


def _hash_pieces(path: Path, pieces: Sequence[_Piece]) -> list[tuple[str, str]]:
    buffer = np.empty(_PIECE_BYTES, np.uint8).data
    hashed = []
    with path.open("rb", buffering=0) as file:
        for layer, (name, dtype, shape, offset, nbytes), start in pieces:
            data = buffer[: nbytes - start]
            if os.preadv(file.fileno(), [data], offset + start) != len(data):
                raise ValueError(f"{path} was cut off while {name} was being read")
            hasher = xxhash.xxh3_128(ascii((name, dtype, shape, start)).encode())
            hasher.update(data)
            hashed.append((layer, hasher.hexdigest()))
    return hashed
