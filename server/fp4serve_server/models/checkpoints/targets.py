"""Which layers compressed-tensors' targets cover. A target is a module's name, or `re:PATTERN`."""

import json
import signal
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence

from fp4serve_server.models.checkpoints import matcher
from fp4serve_server.models.checkpoints.errors import CheckpointError, as_checkpoint_error

Modules = Mapping[str, Sequence[str]]  # for each layer, the names that a config may list it by

_PATTERN = "re:"


def covered_layers(targets: Collection[str], modules: Modules, file: str) -> dict[str, list[str]]:
    """By target. One that covers nothing may be left out."""
    covered = {name: [layer] for layer, names in modules.items() for name in names}
    if patterns := [it.removeprefix(_PATTERN) for it in targets if it.startswith(_PATTERN)]:
        for pattern, layers in zip(patterns, _match(patterns, modules, file), strict=True):
            covered[_PATTERN + pattern] = layers
    return covered


def _match(patterns: Sequence[str], modules: Modules, file: str) -> list[list[str]]:
    """In another process, because `re` has no limit on time or memory."""
    command = [sys.executable, "-I", "-S", matcher.__file__]
    failure = f"cannot match the targets in {file}: "
    with as_checkpoint_error(failure):
        asked = json.dumps([patterns, modules])
        done = subprocess.run(command, input=asked, capture_output=True, text=True)
    answers = [json.loads(line) for line in done.stdout.split("\n")[:-1]]  # whole lines only
    if done.returncode == -signal.SIGVTALRM:
        answers.append("it takes too long to match")
    for pattern, answer in zip(patterns, answers, strict=False):
        if isinstance(answer, str):
            raise CheckpointError(f"{file} has a target {pattern!r}, and {answer}")
    if len(answers) < len(patterns):
        raise CheckpointError(f"{failure}Python ended with status {done.returncode}. {done.stderr}")
    return answers[: len(patterns)]
