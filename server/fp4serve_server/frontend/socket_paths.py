"""Claims the paths of the unix sockets."""

import contextlib
import socket
import stat
from collections.abc import Iterator
from pathlib import Path

import filelock

from fp4serve_server.errors import StartupError

_MAILBOX_SUFFIX = ".mb"  # A socket's path can have only 107 bytes.


@contextlib.contextmanager
def bind_sockets(path: Path) -> Iterator[list[socket.socket]]:
    """Yield the socket for regions, and the one for mailboxes. Neither is listening yet."""
    path = path.absolute()
    with contextlib.ExitStack() as stack:
        try:
            _make_folder(path.parent)
            # Binding cannot tell a live server's socket from one that a killed server left.
            stack.enter_context(filelock.FileLock(f"{path}.lock", timeout=0, mode=0o600))
            listeners = [_bind(Path(f"{path}{it}"), stack) for it in ("", _MAILBOX_SUFFIX)]
        except filelock.Timeout:
            raise StartupError(f"cannot listen on {path}: another server has it") from None
        except OSError as error:
            raise StartupError(f"cannot listen on {path}: {error.strerror or error}") from None
        yield listeners


def _bind(path: Path, stack: contextlib.ExitStack) -> socket.socket:
    """Bind a socket for this user alone."""
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISSOCK(path.lstat().st_mode):
            raise OSError(f"{path.name} exists, and is not a socket")
        path.unlink()
    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(str(path))
    stack.callback(path.unlink, missing_ok=True)
    path.chmod(0o600)
    return listener


def _make_folder(folder: Path) -> None:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    mode = folder.stat().st_mode
    if mode & stat.S_IWOTH and not mode & stat.S_ISVTX:
        raise OSError(f"anyone could replace it there: run `chmod o-w {folder}`")
