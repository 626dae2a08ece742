"""The log: one line for each event, as text or JSON, written by a thread of its own.

A reader that stalls would otherwise stop the server. Lines are dropped instead, and counted.
"""

import contextlib
import json
import logging
import os
import queue
import re
import sys
import textwrap
import threading
import time
from datetime import UTC, datetime

_OURS = ("fp4serve_server", "fp4serve_kernels._dispatch")
_WAITING_LINES = 4096
_FLUSH_SECONDS = 0.5
_BARE = re.compile(r"[\w.:/\[\]-]+", re.ASCII)

_lines: queue.Queue[str] = queue.Queue(_WAITING_LINES)


def configure(as_json: bool, level: str) -> None:
    logging.basicConfig(handlers=[_Handler(as_json)], level=max(logging.WARNING, _number(level)))
    logging.captureWarnings(True)
    for package in _OURS:
        logging.getLogger(package).setLevel(_number(level))
    threading.Thread(target=_write, name="log", daemon=True).start()


def are_json() -> bool:
    return any(isinstance(each, _Handler) and each.as_json for each in logging.root.handlers)


def fields(**values: object) -> dict[str, object]:
    """For a logger's `extra`."""
    return {"fields": values}


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def flush() -> None:
    deadline = time.monotonic() + _FLUSH_SECONDS
    while _lines.unfinished_tasks and time.monotonic() < deadline:
        time.sleep(0.002)


class _Handler(logging.Handler):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self.as_json, self._dropped = as_json, 0

    def emit(self, record: logging.LogRecord) -> None:
        event: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "message": record.getMessage(),
            "traceback": _traceback(record),
            **getattr(record, "fields", {}),
            "dropped_lines": self._dropped or None,
        }
        event = {key: value for key, value in event.items() if value not in (None, "")}
        try:
            _lines.put_nowait(json.dumps(event) if self.as_json else _as_text(event))
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def flush(self) -> None:
        flush()


def _traceback(record: logging.LogRecord) -> str | None:
    return logging.Formatter().formatException(record.exc_info) if record.exc_info else None


def _as_text(event: dict[str, object]) -> str:
    """Nothing in it can start a line, pass for a field, or command a terminal."""
    words = [str(event.pop(key, "")) for key in ("time", "level", "message")]
    trace = str(event.pop("traceback", "")).splitlines()
    for key, value in event.items():
        is_bare = _BARE.fullmatch(text := str(value))
        words.append(f"{key}={text if is_bare else json.dumps(text, ensure_ascii=False)}")
    lines = [" ".join(words), *(textwrap.indent(line, "    ") for line in trace)]
    return "\n".join(map(printable, lines))


def _number(level: str) -> int:
    return logging.getLevelNamesMapping()[level.upper()]


def _write() -> None:
    """Not through `sys.stderr`, whose lock Python would wait for when it exits."""
    descriptor = sys.__stderr__.fileno() if sys.__stderr__ else -1
    while True:
        data = f"{_lines.get()}\n".encode()
        with contextlib.suppress(OSError):  # a full disk, or a reader that has gone
            while data:
                data = data[os.write(descriptor, data) :]
        _lines.task_done()
