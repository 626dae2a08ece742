"""A program that matches a config's regular expressions, within limits of time and memory.

It reads [patterns, each layer's module names] as JSON. For each pattern it writes a line of JSON:
the matching layers, or an error. It imports only the standard library, so that it starts quickly.
"""

import contextlib
import json
import re
import resource
import signal
import sys

# These add up to the CPU time for all patterns. Ordinary patterns take under a twentieth of it.
_SECONDS = 0.5
_SECONDS_PER_PATTERN = 5e-3
_SECONDS_PER_MATCH = 5e-5
_BYTES = 512 << 20
_BYTES_PER_INPUT_BYTE = 8


def _answer(pattern: str, modules: dict[str, list[str]]) -> list[str] | str:
    try:
        match = re.compile(pattern).match
        return [layer for layer, names in modules.items() if any(map(match, names))]
    except MemoryError:
        return "it takes too much memory to match"
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        return f"it is no pattern: {error}"


def _main() -> None:
    text = sys.stdin.read()
    patterns, modules = json.loads(text)
    with contextlib.suppress(ValueError):  # A lower limit is already in force.
        resource.setrlimit(resource.RLIMIT_AS, (_BYTES + _BYTES_PER_INPUT_BYTE * len(text),) * 2)
    each = _SECONDS_PER_PATTERN + _SECONDS_PER_MATCH * sum(map(len, modules.values()))
    # Nothing handles the timer's signal, so it ends the process.
    signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS + each * len(patterns))
    for pattern in patterns:
        answer = _answer(pattern, modules)
        print(json.dumps(answer), flush=True)
        if isinstance(answer, str):
            return


if __name__ == "__main__":
    _main()
