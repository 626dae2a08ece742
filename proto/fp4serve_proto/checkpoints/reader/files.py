"""Locates a checkpoint's files, reads its JSON, and finds the file that holds each tensor."""

import functools
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any

from fp4serve_proto.checkpoints.identity import Identity
from fp4serve_proto.checkpoints.reader import hub
from fp4serve_proto.checkpoints.reader.errors import CheckpointError, as_checkpoint_error
from fp4serve_proto.checkpoints.reader.layouts import split_name
from fp4serve_proto.checkpoints.reader.safetensors_file import StoredTensor, read_header
from fp4serve_proto.checkpoints.recipes import CONFIG, SIDE_FILES
from fp4serve_proto.wire import MAX_NAME_LENGTH

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.safetensors)")
_NUMBERED_FILE = re.compile(r"-\d+-of-\d+\.safetensors$")
_MAX_BYTES = 1 << 29  # The JSON index of a million tensors takes about 100 MB.
_MAX_DEPTH = 64  # Any JSON value this shallow can be printed within the recursion limit.


class CheckpointFiles:
    """A file is fetched and opened only when one of its tensors is asked for."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        with as_checkpoint_error():
            self.repo, self.folder, self._named = _locate(model, revision)
        self._headers: dict[str, dict[str, StoredTensor] | CheckpointError] = {}
        self._stamps: dict[Path, tuple[int, int] | None] = {}
        self.weight_map: dict[str, str] = {}

    @functools.cached_property
    def identity(self) -> Identity:
        """It needs `names` to have been called."""
        with as_checkpoint_error():
            return Identity(self.folder, self.weight_map, self._fetch if self.repo else None)

    def json(self, file: str) -> dict[str, Any] | None:
        path = self.folder / file
        return _read_json(path) if os.path.lexists(path) else None

    def names(self) -> list[str]:
        """Fill `weight_map`, which `tensor` needs, and return every tensor's name."""
        self.weight_map = self._read_index()
        if not self.weight_map or self._named not in (None, *self.weight_map.values()):
            file = self._named or self._only_file()
            if _NUMBERED_FILE.search(file):
                raise CheckpointError(
                    f"{self.folder / file} is one shard of several, and {INDEX} is missing or "
                    "does not list it"
                )
            self._headers[file] = header = read_header(self._fetch(file))
            self.weight_map = dict.fromkeys(header, file)
            _check_names(header, file)
        return list(self.weight_map)

    def tensor(self, name: str) -> StoredTensor | None:
        if name not in self.weight_map:
            return None
        file = self.weight_map[name]
        if file not in self._headers:
            try:
                self._headers[file] = self._open(file)
            except CheckpointError as error:
                self._headers[file] = error
        header = self._headers[file]
        if isinstance(header, CheckpointError):
            raise CheckpointError(*header.faults)
        if name not in header:
            raise CheckpointError(f"{name} is missing from {file}, where {INDEX} puts it")
        return header[name]

    def check_unchanged(self) -> None:
        """Headers, digests and values are read in turn, and must be of the same bytes."""
        for path, stamp in self._stamps.items():
            if _stamp(path) != stamp:
                raise CheckpointError(f"{path} changed while it was being loaded: start again")

    def _fetch(self, file: str) -> Path:
        path = self.folder / file
        if path not in self._stamps:
            if self.repo:
                hub.fetch_file(self.repo, self.folder, file)
            self._stamps[path] = _stamp(path)
        return path

    def _open(self, file: str) -> dict[str, StoredTensor]:
        header = read_header(self._fetch(file))
        _check_names(header, file)
        for name in header:
            if (listed := self.weight_map.get(name)) != file and split_name(name):
                claim = f"puts it in {listed}" if listed else "does not list it"
                raise CheckpointError(f"{file} holds {name}, but {INDEX} {claim}")
        return header

    def _read_index(self) -> dict[str, str]:
        if (index := self.json(INDEX)) is None:
            return {}
        weight_map = index.get("weight_map")
        if not isinstance(weight_map, dict) or set(map(type, weight_map.values())) != {str}:
            raise CheckpointError(f"{INDEX} needs a weight_map from tensors' names to files")
        _check_names(weight_map, INDEX)
        paths = {file: PurePath(file) for file in dict.fromkeys(weight_map.values())}
        for file, path in paths.items():
            # Links are not resolved, because every file in the hub's cache is one.
            if path.is_absolute() or ".." in path.parts:
                raise CheckpointError(f"{INDEX} names {file}, which is outside {self.folder}")
        # Normalise the paths, or a header would be read once for each spelling.
        return {name: str(paths[file]) for name, file in weight_map.items()}

    def _only_file(self) -> str:
        found = sorted(path.name for path in self.folder.glob("*.safetensors"))
        if self.repo or SINGLE_FILE in found:
            return SINGLE_FILE
        if len(found) != 1:
            held = f"{len(found)} other" if found else "no"
            raise CheckpointError(
                f"{self.folder} has neither {SINGLE_FILE} nor {INDEX}, and {held} safetensors files"
            )
        return found[0]


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except (OSError, ValueError):  # Reading the file will say why.
        return None
    return status.st_size, status.st_mtime_ns


def _read_json(path: Path) -> dict[str, Any]:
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


def _check_names(names: Iterable[str], file: str) -> None:
    """Parts of these names become layer names, and go unchecked to regexes and `int`."""
    for name in names:
        if len(name) > MAX_NAME_LENGTH or not name.isprintable():
            raise CheckpointError(
                f"{file} has a tensor {name!r}: a name must be printable, and have at most "
                f"{MAX_NAME_LENGTH} characters"
            )


def _locate(model: str, revision: str | None) -> tuple[str | None, Path, str | None]:
    """Return the Hugging Face id if any, the folder, and the file if one was named."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path's raises for an unknown user)
    if model and path.exists() and revision is not None:
        raise CheckpointError(f"--revision is for a Hugging Face id, but {model} is a local path")
    if model and path.is_dir():
        return None, path, None
    if path.is_file() and path.suffix == ".safetensors":
        return None, path.parent, path.name
    if path.is_file():
        raise CheckpointError(f"{model} is not a .safetensors file: give the checkpoint's folder")
    if not _HUB_ID.fullmatch(model):
        raise CheckpointError(
            f"{model!r} does not exist: give a folder, a .safetensors file, or a Hugging Face id "
            "such as OWNER/NAME"
        )
    if path.parent.is_dir():
        raise CheckpointError(
            f"{model!r} does not exist. It is taken for a path, and not for a Hugging Face id, "
            f"because there is a folder {path.parent.absolute()}"
        )
    return model, hub.fetch_snapshot(model, revision, [CONFIG, *SIDE_FILES, INDEX]), None
