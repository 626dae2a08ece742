"""A program that matches a config's regular expressions, which can ask for any time and memory.

It reads [patterns, each layer's module names] as JSON. For each pattern in turn, it writes a line
of JSON: the layers that have a match, or else what is wrong with the pattern. It imports only the
standard library, so that it starts at once.
"""

import contextlib
import json
import re
import resource
import signal
import sys

# Of CPU, for all patterns together. Ordinary ones take a twentieth of this, or less.
_SECONDS, _SECONDS_PER_PATTERN, _SECONDS_PER_MATCH = 0.5, 5e-3, 5e-5
_BYTES, _BYTES_PER_INPUT_BYTE = 512 << 20, 8


def _answer(pattern: str, modules: dict[str, list[str]]) -> list[str] | str:
    try:
        match = re.compile(pattern).match
        return [layer for layer, names in modules.items() if any(map(match, names))]
    except MemoryError:
        return "it takes too much memory to match"
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        return f"it is no pattern: {error}"


def _main() -> None:
    patterns, modules = json.loads(text := sys.stdin.read())
    with contextlib.suppress(ValueError):  # a lower limit is in force
        resource.setrlimit(resource.RLIMIT_AS, (_BYTES + _BYTES_PER_INPUT_BYTE * len(text),) * 2)
    each = _SECONDS_PER_PATTERN + _SECONDS_PER_MATCH * sum(map(len, modules.values()))
    signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS + each * len(patterns))  # ends the process
    for pattern in patterns:
        print(json.dumps(answer := _answer(pattern, modules)), flush=True)
        if isinstance(answer, str):
            return


if __name__ == "__main__":
    _main()
