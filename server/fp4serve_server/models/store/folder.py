"""The store's folder. A change is one rename or one unlink, and is synced before it returns."""

import contextlib
import errno
import fcntl
import hashlib
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from grpc import StatusCode

from fp4serve_server.errors import StartupError
from fp4serve_server.models.loader import HostWeights
from fp4serve_server.models.store import format
from fp4serve_server.status import RequestError

_SUFFIX = ".safetensors"
_UNFINISHED = "upload.partial"
_LOCK = "lock"
_HINT_LENGTH = 80
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def file_name(name: str) -> str:
    """Name a file. The hash alone tells names apart, and the rest is for people."""
    hint = re.sub(r"[^A-Za-z0-9_]+", "-", name)[:_HINT_LENGTH].strip("-") or "weights"
    return f"{hint}-{hashlib.sha256(name.encode()).hexdigest()[:32]}{_SUFFIX}"


class Store:
    """Its methods block, and take one caller at a time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.skipped: set[str] = set()  # These files are there, but are not served.

    def files(self) -> list[Path]:
        return sorted(path for path in self._folder.iterdir() if path.suffix == _SUFFIX)

    def read(self, path: Path) -> tuple[str, HostWeights]:
        name, weights = format.read(path)
        if path.name != file_name(name):  # It would outlive the name's deletion.
            raise format.UnreadableError(f"it holds {name!r}, whose file is {file_name(name)}")
        return name, weights

    def put(self, name: str, weights: HostWeights) -> None:
        unfinished = self._folder / _UNFINISHED
        with _as_refusal():
            try:
                with open(unfinished, "wb", opener=partial(os.open, mode=0o600)) as file:
                    format.write(file, name, weights)
                    file.flush()
                    os.fsync(file.fileno())
                unfinished.replace(self._folder / file_name(name))
            finally:
                unfinished.unlink(missing_ok=True)
            _sync(self._folder)
        self.skipped.discard(file_name(name))

    def delete(self, name: str) -> None:
        with _as_refusal():
            (self._folder / file_name(name)).unlink(missing_ok=True)
            _sync(self._folder)
        self.skipped.discard(file_name(name))


@contextlib.contextmanager
def open_store(folder: Path) -> Iterator[Store]:
    """Make the folder if it is missing, and lock it for this process until the block ends."""
    folder = folder.absolute()
    with contextlib.ExitStack() as stack:
        try:
            missing = [each for each in (folder, *folder.parents) if not each.exists()]
            folder.mkdir(0o700, parents=True, exist_ok=True)
            for each in missing:
                _sync(each.parent)
            # A lock file can be tidied away, and NFS does not share the lock of a folder.
            for path, flags in ((folder, os.O_RDONLY), (folder / _LOCK, os.O_RDWR | os.O_CREAT)):
                descriptor = os.open(path, flags, 0o600)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (folder / _UNFINISHED).unlink(missing_ok=True)
            _sync(folder)  # A server that was killed may have left a rename unsynced.
        except BlockingIOError:
            raise StartupError(f"cannot use the store {folder}: another server has it") from None
        except OSError as error:
            raise StartupError(f"cannot use the store {folder}: {error.strerror}") from None
        yield Store(folder)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_full = error.errno in _NO_ROOM
        code = StatusCode.RESOURCE_EXHAUSTED if is_full else StatusCode.FAILED_PRECONDITION
        raise RequestError(f"the store cannot be written: {error.strerror}", code) from None
