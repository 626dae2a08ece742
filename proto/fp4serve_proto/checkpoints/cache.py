"""Keeps digests on disk. They can be found again, so a broken cache is never an error."""

import contextlib
import json
from collections.abc import Callable

import xxhash

from fp4serve_kernels.runtime import cache_folder

Digests = dict[str, str]


def cached(subject: str, stamp: str, compute: Callable[[], Digests]) -> Digests:
    """Return what `compute` last gave for this subject, unless its stamp has changed since."""
    name = xxhash.xxh3_128_hexdigest(ascii(subject).encode())
    try:
        entry = cache_folder() / "digests" / f"{name}.json"
    except RuntimeError:  # The user has no home.
        return compute()
    with contextlib.suppress(LookupError, OSError, TypeError, ValueError):
        return dict(json.loads(entry.read_bytes())[stamp])
    digests = compute()
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_text(json.dumps({stamp: digests}))
    return digests
