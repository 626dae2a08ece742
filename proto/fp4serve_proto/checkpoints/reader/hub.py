"""Downloads files from the Hugging Face hub into its own cache."""

import importlib.util
import logging
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path

from fp4serve_proto.checkpoints.reader.errors import CheckpointError

_log = logging.getLogger(__name__)


def fetch_snapshot(repo: str, revision: str | None, files: Sequence[str]) -> Path:
    """Download those of the files that a revision has. Return the folder, named by its commit."""
    not_local = f"there is no folder {Path(repo).absolute()}"
    at = f" at revision {revision}" if revision else ""
    if importlib.util.find_spec("huggingface_hub") is None:
        raise CheckpointError(
            f"{not_local}. If {repo} is a Hugging Face id, install the `hub` extra: "
            "pip install huggingface-hub"
        )
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    # The hub would draw three bars for a few configs. Its variable overrides both calls below.
    hides_bars = "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ
    if hides_bars:
        disable_progress_bars()
    try:
        return _download(
            lambda: snapshot_download(repo, revision=revision, allow_patterns=list(files)),
            f"{not_local}, and Hugging Face gave no model {repo}{at} (a private or gated one "
            "needs HF_TOKEN)",
        )
    finally:
        if hides_bars:
            enable_progress_bars()


def fetch_file(repo: str, snapshot: Path, file: str) -> None:
    from huggingface_hub import hf_hub_download

    if not (snapshot / file).exists():  # The hub draws its bar only on a terminal.
        _log.info("downloading %s of %s", file, repo)
    _download(
        lambda: hf_hub_download(repo, file, revision=snapshot.name),
        f"cannot fetch {file} of {repo} from Hugging Face",
    )


def _download(fetch: Callable[[], str], failure: str) -> Path:
    """Download in a daemon thread, because a signal cannot interrupt a native download."""
    outcome: Future[str] = Future()

    def run() -> None:
        try:
            outcome.set_result(fetch())
        except Exception as error:  # Its type depends on the hub's HTTP library.
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            outcome.set_exception(CheckpointError(f"{failure}: {cause}"))

    threading.Thread(target=run, daemon=True).start()
    return Path(outcome.result())
