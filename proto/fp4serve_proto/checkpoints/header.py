"""Reads and checks the header of a safetensors file."""

import json
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

_LENGTH_BYTES = 8  # A file starts with its header's length.
_MAX_HEADER_BYTES = 100_000_000  # This is the format's own limit.
_LFS_POINTER = b"version "
_MALFORMED = (AttributeError, LookupError, RecursionError, TypeError, ValueError)


class Entry(NamedTuple):
    name: str
    dtype: str  # "BF16", for example
    shape: tuple[int, ...]
    offset: int  # from the start of the file
    nbytes: int


def read_entries(path: Path) -> list[Entry]:
    """A file that cannot be used raises ValueError or OSError, which names it."""
    if not path.is_file():
        raise ValueError(f"{path} is missing: download or copy it again")
    size = path.stat().st_size
    with path.open("rb") as file:
        first = file.read(_LENGTH_BYTES)
        if first == _LFS_POINTER:
            raise ValueError(f"{path} is only a Git LFS pointer: run `git lfs pull`")
        length = int.from_bytes(first, "little")
        if length > _MAX_HEADER_BYTES:
            raise ValueError(f"{path} is not a safetensors file")
        start = _LENGTH_BYTES + length
        _check_size(path, size, start)
        text = file.read(length)
    try:
        header = json.loads(text)
        header.pop("__metadata__", None)
        end = start + max((each["data_offsets"][1] for each in header.values()), default=0)
        if end <= size:
            with safe_open(path, "numpy"):  # This checks the tensors' sizes, and that none overlap.
                pass
    except (*_MALFORMED, OSError, SafetensorError) as error:
        raise ValueError(f"{path} has a damaged header: {error}") from None
    _check_size(path, size, end)
    entries = []
    for name, each in header.items():
        dtype = each["dtype"]
        if not isinstance(dtype, str):  # safetensors also accepts {"U8": null}.
            raise ValueError(f"{path} has a damaged header: the dtype of {name} is not text")
        begin, stop = each["data_offsets"]
        entries.append(Entry(name, dtype, tuple(each["shape"]), start + begin, stop - begin))
    return entries


def _check_size(path: Path, size: int, needed: int) -> None:
    if size < needed:
        raise ValueError(
            f"{path} is cut off: it has {size:,} bytes, and needs at least {needed:,}. "
            "Download or copy it again"
        )
