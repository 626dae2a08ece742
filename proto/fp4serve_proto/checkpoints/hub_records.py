"""Finds the Hugging Face hub's SHA-256 digests of a checkpoint's files, without reading those."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fp4serve_proto.checkpoints.cache import Digests, cached
from fp4serve_proto.checkpoints.recipes import CONFIG

_SNAPSHOT = re.compile(
    r"(?P<all>.*/models--(?P<repo>[^/]+)/snapshots)/(?P<commit>[0-9a-f]{40})(?:/(?P<sub>.+))?"
)
_BLOB = re.compile(r"(?:\.\./)+blobs/([0-9a-f]{64})")
_RECORDS = ".cache/huggingface/download"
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
    """Give `hub_options` if the folder was fetched by its id, so that the hub may be asked.

    A folder whose files are from several commits raises ValueError.
    """
    folder = folder.resolve()
    snapshot = _SNAPSHOT.fullmatch(str(folder))
    if not snapshot:
        return _read_download_records(folder, files)
    repo, commit, subfolder = snapshot["repo"].replace("--", "/"), *snapshot.group("commit", "sub")
    listed = {} if hub_options is None else _list_repo(repo, commit, hub_options)
    snapshots = list(Path(snapshot["all"]).iterdir())
    digests, untouched = {}, set()
    for file in files:
        in_repo, linked = Path(subfolder or "", file), _linked_digest(folder / file)
        if digest := listed.get(str(in_repo), linked):
            digests[file] = digest
        links = (each / in_repo for each in snapshots)
        if not os.path.lexists(folder / file) or (
            linked == digest and any(_was_made_with_its_blob(link, linked) for link in links)
        ):
            untouched.add(file)
    return HubRecord(repo, commit, digests, untouched)


def _linked_digest(link: Path) -> str | None:
    """The hub's cache names each blob after its digest."""
    match = link.is_symlink() and _BLOB.fullmatch(str(link.readlink()))
    return match[1] if match else None


def _was_made_with_its_blob(link: Path, digest: str | None) -> bool:
    """Say whether the times are those of a download that nothing has changed since.

    A download links the config, then writes the blob, and links that at once. A later link would
    say nothing about edits in between. A copy makes all its links before its blobs, or all after.
    """
    try:
        configured, written, linked = link.with_name(CONFIG).lstat(), link.stat(), link.lstat()
    except OSError:
        return False
    is_in_order = configured.st_ctime < written.st_mtime <= linked.st_mtime
    is_prompt = 0 <= linked.st_ctime - written.st_ctime <= _CLOCK_SLACK_SECONDS
    return is_in_order and is_prompt and digest is not None and _linked_digest(link) == digest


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
    have been copied from elsewhere.
    """
    places = [root / _RECORDS / folder.relative_to(root) for root in (folder, *folder.parents)]
    records = next(filter(os.path.isdir, places), places[0])
    commits, digests, untouched = {}, {}, set()
    for file in files:
        path = records / f"{file}.metadata"
        try:
            record = _DOWNLOAD_RECORD.fullmatch(path.read_text())
            times = [each.lstat().st_ctime for each in (path, folder / file)]
        except (OSError, ValueError):
            continue
        if record:
            commits[record[1]], digests[file] = file, record[2]
            if all(abs(time - float(record[3])) <= _CLOCK_SLACK_SECONDS for time in times):
                untouched.add(file)
    if len(commits) > 1:
        sources = ", and ".join(f"{file} is from {commit}" for commit, file in commits.items())
        raise ValueError(
            f"{folder} mixes commits, as an interrupted update would: {sources}. Run `hf download` "
            f"again, or delete {records} if the mix is intended"
        )
    return HubRecord("", next(iter(commits), ""), digests, untouched)
