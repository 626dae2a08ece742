"""Finds the Hugging Face hub's SHA-256 digests of a checkpoint's files, without reading those."""

import contextlib
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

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
    folder: Path, files: Iterable[str], *, may_ask: bool, token: str | bool | None = None
) -> HubRecord:
    """`may_ask` says that the folder was fetched by its id, so the hub can be asked about it."""
    snapshot = _SNAPSHOT.fullmatch(str(folder.absolute()))
    if not snapshot:
        return _read_download_records(folder, files)
    repo, commit = snapshot[1].replace("--", "/"), snapshot[2]
    listed = _list_repo(repo, commit, token) if may_ask else {}
    paths = {file: str(Path(snapshot[3] or "", file)) for file in files}
    return HubRecord(repo, commit, {file: listed[it] for file, it in paths.items() if it in listed})


def _list_repo(repo: str, commit: str, token: str | bool | None) -> Digests:
    from huggingface_hub import list_repo_tree

    def ask() -> Digests:
        entries = list_repo_tree(repo, revision=commit, recursive=True, token=token)
        return {it.path: lfs.sha256 for it in entries if (lfs := getattr(it, "lfs", None))}

    try:
        return cached(f"{repo}@{commit}", commit, ask)
    except Exception as error:  # Its type depends on the hub's HTTP library.
        _log.info("the hub gave no digests for %s, so it will be hashed: %r", repo, error)
        return {}


def _read_download_records(folder: Path, files: Iterable[str]) -> HubRecord:
    """`hf download --local-dir` leaves a record of each file, which holds until that is changed."""
    digests = {}
    commits = set()
    for file in files:
        with contextlib.suppress(OSError, ValueError):
            text = (folder / ".cache/huggingface/download" / f"{file}.metadata").read_text()
            changed = (folder / file).stat().st_ctime if (folder / file).exists() else 0
            record = _DOWNLOAD_RECORD.fullmatch(text)
            if record and changed <= float(record[3]) + _CLOCK_SLACK_SECONDS:
                digests[file] = record[2]
                commits.add(record[1])
                continue
        commits.add("")
    return HubRecord("", commits.pop() if len(commits) == 1 else "", digests)
