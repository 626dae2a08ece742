"""Finds the Hugging Face hub's SHA-256 digests of a checkpoint's files, without reading those."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fp4serve_proto.checkpoints.cache import Digests, cached

_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/([0-9a-f]{40})(?:/(.+))?")
_DOWNLOAD_RECORD = re.compile(r"([0-9a-f]{40})\n([0-9a-f]{64})\n([0-9]+\.?[0-9]*)\n?")
_CLOCK_SLACK_SECONDS = 1

_log = logging.getLogger(__name__)


class HubRecord(NamedTuple):
    """Whatever is not known is empty."""

    repo: str
    commit: str
    digests: Digests  # by file


def find_hub_record(
    folder: Path, files: Sequence[str], hub_options: Mapping[str, Any] | None
) -> HubRecord:
    """Give `hub_options` if the folder was fetched by its id, so that the hub may be asked."""
    snapshot = _SNAPSHOT.fullmatch(str(folder.absolute()))
    if not snapshot:
        return _read_download_records(folder, files)
    repo, commit = snapshot[1].replace("--", "/"), snapshot[2]
    listed = {} if hub_options is None else _list_repo(repo, commit, hub_options)
    paths = {file: str(Path(snapshot[3] or "", file)) for file in files}
    return HubRecord(repo, commit, {file: listed[it] for file, it in paths.items() if it in listed})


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
        _log.info("the hub gave no digests for %s, so it will be hashed: %r", repo, error)
        return {}


def _read_download_records(folder: Path, files: Sequence[str]) -> HubRecord:
    records = {file: it for file in files if (it := _read_download_record(folder, file))}
    commits = {records[file][1] if file in records else "" for file in files}
    digests = {file: record[2] for file, record in records.items()}
    return HubRecord("", commits.pop() if len(commits) == 1 else "", digests)


def _read_download_record(folder: Path, file: str) -> re.Match[str] | None:
    """`hf download --local-dir` writes a record just after each file.

    It counts only while both were last changed at the time that it gives, since either could have
    been copied from elsewhere. A file that has been deleted still has its record.
    """
    paths = [folder / ".cache/huggingface/download" / f"{file}.metadata", folder / file]
    try:
        record = _DOWNLOAD_RECORD.fullmatch(paths[0].read_text())
        times = [each.lstat().st_ctime for each in paths if os.path.lexists(each)]
    except (OSError, ValueError):
        return None
    if record and all(abs(time - float(record[3])) <= _CLOCK_SLACK_SECONDS for time in times):
        return record
    return None
