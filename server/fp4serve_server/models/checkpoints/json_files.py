"""Reads a checkpoint's JSON files, within limits of size and depth that later code relies on."""

import json
from pathlib import Path
from typing import Any

from fp4serve_server.models.checkpoints.errors import CheckpointError, as_checkpoint_error

_MAX_BYTES = 1 << 29  # An index of a million tensors takes about 100 MB.
_MAX_DEPTH = 64  # Any value this shallow can be printed within the recursion limit.


def read_object(path: Path) -> dict[str, Any]:
    with as_checkpoint_error():
        if not path.is_file():  # A pipe or a device may never end.
            raise CheckpointError(f"{path} is not a file, or a link to one")
        if (size := path.stat().st_size) > _MAX_BYTES:
            raise CheckpointError(f"{path} has {size:,} bytes, and the limit is {_MAX_BYTES:,}")
        text = path.read_bytes()  # Given bytes, json accepts a byte order mark and UTF-16.
    try:
        content = json.loads(text)
    except (RecursionError, ValueError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    if _is_too_deep(content):
        raise CheckpointError(f"{path} is nested more than {_MAX_DEPTH} deep")
    return content


def _is_too_deep(content: dict[str, Any]) -> bool:
    level: list[Any] = [content]
    for _ in range(_MAX_DEPTH):
        inside = (it.values() if isinstance(it, dict) else it for it in level)
        level = [it for values in inside for it in values if isinstance(it, (dict, list))]
    return bool(level)
