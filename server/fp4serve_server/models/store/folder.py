"""The store's folder. A change is one rename or one unlink, and is synced before it returns."""

import contextlib
import errno
import fcntl
import hashlib
import logging
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from grpc import StatusCode

from fp4serve_server.errors import StartupError
from fp4serve_server.models.loader import HostWeights
from fp4serve_server.models.store import format
from fp4serve_server.observability.logs import fields
from fp4serve_server.status import RequestError

OTHER_STORES = "give --store another folder, or --no-store to keep uploads only in memory"

_SUFFIX = ".safetensors"
_UNFINISHED = "upload.partial"
_LOCK = "lock"
_HINT_LENGTH = 80
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_log = logging.getLogger(__name__)


def file_name(name: str) -> str:
    """Name a file. The hash alone tells names apart, and the rest is for people."""
    hint = re.sub(r"[^A-Za-z0-9_]+", "-", name)[:_HINT_LENGTH].strip("-") or "weights"
    return f"{hint}-{hashlib.sha256(name.encode()).hexdigest()[:32]}{_SUFFIX}"


class Store:
    """Its methods block, and it takes one change at a time.

    Each change first tries to claim the folder, which may have been missing or unwritable before.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder  # It is relative only if it is under a home that does not exist.
        self.found: list[Path] = []  # These files were there at the start.
        self.skipped: set[str] = set()  # These files are there, but are not served.
        self._locks: contextlib.ExitStack | None = None
        self._claiming = threading.Lock()

    def open(self, is_lazy: bool) -> None:
        try:
            if not is_lazy or not self.folder.is_absolute() or self.folder.exists():
                self._locks = self._lock()
        except BlockingIOError:
            # Starting anyway would leave out uploads, perhaps of a server that is just stopping.
            raise StartupError(
                f"cannot use the store {self.folder}: another server has it. "
                f"Stop that one, or {OTHER_STORES}"
            ) from None
        except OSError as error:
            _log.warning("uploads will be refused", extra=fields(error=str(self._refusal(error))))
        with contextlib.suppress(OSError):  # It is missing, or could not be locked either.
            self.found = self.files() if self.folder.is_absolute() else []

    def close(self) -> None:
        if self._locks:
            self._locks.close()

    def files(self) -> list[Path]:
        return sorted(path for path in self.folder.iterdir() if path.suffix == _SUFFIX)

    def read(self, path: Path) -> tuple[str, HostWeights]:
        name, weights = format.read(path)
        if path.name != file_name(name):  # It would outlive the name's deletion.
            raise format.UnreadableError(f"it holds {name!r}, whose file is {file_name(name)}")
        return name, weights

    def check_writable(self, nbytes: int = 0) -> None:
        """Unlike a change, this may run at any time."""
        with self._changing():
            tempfile.TemporaryFile(dir=self.folder).close()
            if shutil.disk_usage(self.folder).free < nbytes:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def put(self, name: str, weights: HostWeights) -> None:
        unfinished = self.folder / _UNFINISHED
        with self._changing():
            try:
                with open(unfinished, "wb", opener=partial(os.open, mode=0o600)) as file:
                    format.write(file, name, weights)
                    file.flush()
                    os.fsync(file.fileno())
                unfinished.replace(self.folder / file_name(name))
            finally:
                unfinished.unlink(missing_ok=True)
            _sync(self.folder)
        self.skipped.discard(file_name(name))

    def delete(self, name: str) -> None:
        with self._changing():
            (self.folder / file_name(name)).unlink(missing_ok=True)
            _sync(self.folder)
        self.skipped.discard(file_name(name))

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        try:
            with self._claiming:
                self._locks = self._locks or self._lock_late()
            yield
        except OSError as error:
            raise self._refusal(error) from None

    def _lock_late(self) -> contextlib.ExitStack:
        with self._lock() as locks:
            if self.files() != self.found:  # An upload could replace one that nobody knew of.
                raise OSError(errno.ESTALE, "its files are not those that this server started with")
            return locks.pop_all()

    def _lock(self) -> contextlib.ExitStack:
        """Make the folder if it is missing, and lock it for this process."""
        if not self.folder.is_absolute():
            raise OSError(errno.ENOENT, "the user has no home")
        for each in reversed((self.folder, *self.folder.parents)):
            if not each.exists():
                each.mkdir(0o700, exist_ok=True)
                _sync(each.parent)
        # A lock file can be tidied away, and NFS does not share the lock of a folder.
        locked = {self.folder: os.O_RDONLY, self.folder / _LOCK: os.O_RDWR | os.O_CREAT}
        with contextlib.ExitStack() as locks:
            for path, flags in locked.items():
                descriptor = os.open(path, flags, 0o600)
                locks.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (self.folder / _UNFINISHED).unlink(missing_ok=True)
            _sync(self.folder)  # A server that was killed may have left a rename unsynced.
            return locks.pop_all()

    def _refusal(self, error: OSError) -> RequestError:
        code, cause = StatusCode.FAILED_PRECONDITION, error.strerror
        remedy = f"Make {self.folder} writable (in a container, mount a volume there)"
        if error.errno in _NO_ROOM:
            code, remedy = StatusCode.RESOURCE_EXHAUSTED, f"Make room for {self.folder}"
        elif not self.folder.is_absolute():
            remedy = "Set XDG_STATE_HOME"
        elif isinstance(error, BlockingIOError):
            cause, remedy = "another server has it", f"Leave {self.folder} to one server"
        elif error.errno == errno.ESTALE:
            remedy = f"Restart the server to load {self.folder}"
        message = f"the store cannot be written: {cause}. {remedy}, or {OTHER_STORES}"
        return RequestError(message, code)


@contextlib.contextmanager
def open_store(folder: Path, is_lazy: bool = False) -> Iterator[Store]:
    """Hold the store until the block ends. A lazy one's folder is made by the first upload."""
    with contextlib.closing(Store(folder)) as store:
        store.open(is_lazy)
        yield store


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
