"""Finds the Hugging Face hub's SHA-256 digests of a checkpoint's files, without reading those."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fp4serve_proto.checkpoints.cache import Digests, cached

_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/([0-9a-f]{40})(?:/(.+))?")
_BLOB = re.compile(r"(?:\.\./)+blobs/([0-9a-f]{64})")
_DOWNLOAD_RECORD = re.compile(r"([0-9a-f]{40})\n([0-9a-f]{64})\n([0-9]+\.?[0-9]*)\n?")
_CLOCK_SLACK_SECONDS = 1

_log = logging.getLogger(__name__)


class HubRecord(NamedTuple):
    """Whatever is not known is empty."""

    repo: str
    commit: str
    digests: Digests  # by file, as it was published
    untouched: set[str]  # These files show no sign of a change since they were downloaded.


def find_hub_record(
    folder: Path, files: Sequence[str], hub_options: Mapping[str, Any] | None
) -> HubRecord:
    """Give `hub_options` if the folder was fetched by its id, so that the hub may be asked."""
    snapshot = _SNAPSHOT.fullmatch(str(folder.absolute()))
    if not snapshot:
        return _read_download_records(folder, files)
    repo, commit = snapshot[1].replace("--", "/"), snapshot[2]
    digests, untouched = _read_links(folder, files)
    if hub_options is not None and len(digests) < len(files):
        listed = _list_repo(repo, commit, hub_options)
        paths = {file: str(Path(snapshot[3] or "", file)) for file in files}
        digests |= {file: listed[path] for file, path in paths.items() if path in listed}
    return HubRecord(repo, commit, digests, untouched)


def _read_links(snapshot: Path, files: Sequence[str]) -> tuple[Digests, set[str]]:
    """The hub's cache names a blob after its digest, and links to it once it has been written."""
    digests, untouched = {}, {file for file in files if not os.path.lexists(snapshot / file)}
    for file in files:
        path = snapshot / file
        try:
            blob, written, linked = path.readlink(), path.stat(), path.lstat()
        except (OSError, ValueError):
            continue
        if match := _BLOB.fullmatch(str(blob)):
            digests[file] = match[1]
            if written.st_mtime <= linked.st_mtime and written.st_ctime <= linked.st_ctime:
                untouched.add(file)
    return digests, untouched


def _list_repo(repo: str, commit: str, options: Mapping[str, Any]) -> Digests:
    from huggingface_hub import list_repo_tree

    def ask() -> Digests:
        if options.get("local_files_only"):
            raise LookupError("local_files_only is set")
        entries = list_repo_tree(repo, revision=commit, recursive=True, token=options.get("token"))
        return {it.path: lfs.sha256 for it in entries if (lfs := getattr(it, "lfs", None))}

    try:
        return cached(f"{repo}@{commit}", commit, ask)
    except Exception as error:  # Its type depends on the hub's HTTP library.
        _log.info("the hub did not list the digests of %s: %r", repo, error)
        return {}


def _read_download_records(folder: Path, files: Sequence[str]) -> HubRecord:
    """`hf download --local-dir` writes a record just after each file.

    It is believed only while both were last changed at the time that it gives, since either could
    have been copied from elsewhere. A file that has been deleted still has its record.
    """
    commits, digests, untouched = set(), {}, set()
    for file in files:
        paths = [folder / ".cache/huggingface/download" / f"{file}.metadata", folder / file]
        try:
            record = _DOWNLOAD_RECORD.fullmatch(paths[0].read_text())
            times = [each.lstat().st_ctime for each in paths if os.path.lexists(each)]
        except (OSError, ValueError):
            continue
        if record:
            commits.add(record[1])
            digests[file] = record[2]
            if all(abs(time - float(record[3])) <= _CLOCK_SLACK_SECONDS for time in times):
                untouched.add(file)
    return HubRecord("", commits.pop() if len(commits) == 1 else "", digests, untouched)
