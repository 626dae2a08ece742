"""Fetching from the Hugging Face hub into its own cache."""

import contextlib
import importlib.util
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path

from fp4serve_server.models.checkpoints.errors import CheckpointError

_log = logging.getLogger(__name__)


def fetch_snapshot(repo: str, files: Sequence[str]) -> Path:
    """The folder of the newest revision, holding those of the files that the model has."""
    not_local = f"there is no folder {Path(repo).absolute()}"
    if importlib.util.find_spec("huggingface_hub") is None:
        raise CheckpointError(
            f"{not_local}. If {repo} is a Hugging Face id, install the `hub` extra: "
            "pip install huggingface-hub"
        )
    from huggingface_hub import snapshot_download

    hint = "a private or gated one needs HF_TOKEN"
    with _without_bars():
        return _download(
            lambda: snapshot_download(repo, allow_patterns=list(files)),
            f"{not_local}, and Hugging Face gave no model {repo} ({hint})",
        )


def fetch_file(repo: str, snapshot: Path, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    if not (snapshot / file).exists():  # the hub draws its bar only on a terminal
        _log.info("downloading %s of %s", file, repo)
    return _download(
        lambda: hf_hub_download(repo, file, revision=snapshot.name),
        f"cannot fetch {file} of {repo} from Hugging Face",
    )


@contextlib.contextmanager
def _without_bars() -> Iterator[None]:
    """It would draw three for a few configs."""
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    if "HF_HUB_DISABLE_PROGRESS_BARS" in os.environ:  # which overrides both
        yield
        return
    disable_progress_bars()
    try:
        yield
    finally:
        enable_progress_bars()


def _download(fetch: Callable[[], str], failure: str) -> Path:
    """In a thread that can be abandoned: a native download does not return for a signal."""
    outcome: Future[str] = Future()

    def run() -> None:
        try:
            outcome.set_result(fetch())
        except Exception as error:  # of whichever HTTP library the hub's client uses
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            outcome.set_exception(CheckpointError(f"{failure}: {cause}"))

    threading.Thread(target=run, daemon=True).start()
    return Path(outcome.result())
