"""Fetching from the Hugging Face hub into its own cache."""

import importlib.util
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path

from fp4serve_server.checkpoints.errors import CheckpointError


def fetch_snapshot(repo: str, files: Sequence[str]) -> Path:
    """The folder of the newest revision, holding those of the files that the model has."""
    not_local = f"there is no folder {Path(repo).absolute()}"
    if importlib.util.find_spec("huggingface_hub") is None:
        raise CheckpointError(
            f"{not_local}. If {repo} is a Hugging Face id, install the `hub` extra: "
            "pip install 'fp4serve[hub]'"
        )
    from huggingface_hub import snapshot_download

    return _download(
        lambda: snapshot_download(repo, allow_patterns=list(files)),
        f"{not_local}, and Hugging Face gave no model {repo} (a private or gated one needs "
        "HF_TOKEN)",
    )


def fetch_file(repo: str, snapshot: Path, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return _download(
        lambda: hf_hub_download(repo, file, revision=snapshot.name),
        f"cannot fetch {file} of {repo} from Hugging Face",
    )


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
