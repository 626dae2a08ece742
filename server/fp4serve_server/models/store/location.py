"""Finds the default store's folder, which must be the same each time that a server comes back."""

import contextlib
import os
import re
import socket
from pathlib import Path

from fp4serve_server.address import Address

_MOUNTS = Path("/proc/self/mountinfo")
_LOCAL_FILE_SYSTEMS = re.compile(r"ext\d|xfs|btrfs|zfs|f2fs|bcachefs|ecryptfs|overlay|tmpfs")
# Docker and Podman make these files. Kubernetes, our image and other runtimes set these variables.
_CONTAINER_FILES = (Path("/.dockerenv"), Path("/run/.containerenv"))
_CONTAINER_VARIABLES = ("KUBERNETES_SERVICE_HOST", "container")


def default_folder(address: Address) -> Path:
    """The result starts with a tilde if the user has no home."""
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    if not state.is_absolute():  # XDG's specification says to ignore it.
        state = Path("~/.local/state")
        with contextlib.suppress(RuntimeError):
            state = state.expanduser()
    folder = state / "fp4serve"
    # A host's name can change, and a container's does, so it counts only where it has to.
    if _may_be_shared(folder) and not _is_in_container():
        folder /= socket.gethostname()
    return folder / f"{address.canonical_host()}-{address.port}"


def _may_be_shared(folder: Path) -> bool:
    """Say whether other hosts might mount the file system that the folder is, or will be, in."""
    for each in (folder, *folder.parents):
        with contextlib.suppress(OSError):
            device = each.stat().st_dev
            mounts = _MOUNTS.read_text(errors="replace")
            line = rf"^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - (\S+)"
            kind = re.search(line, mounts, re.MULTILINE)  # A btrfs subvolume has no line.
            return bool(kind and not _LOCAL_FILE_SYSTEMS.fullmatch(kind[1]))
    return False


def _is_in_container() -> bool:
    return any(map(os.environ.get, _CONTAINER_VARIABLES)) or any(map(Path.exists, _CONTAINER_FILES))
