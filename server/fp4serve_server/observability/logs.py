"""The log has one line for each event, as text or JSON, and is written by a thread of its own.

A reader that stalls would otherwise stop the server. Lines are dropped instead, and counted.
"""

import contextlib
import json
import logging
import os
import queue
import re
import time
from datetime import UTC, datetime
from logging.handlers import QueueHandler, QueueListener

from fp4serve_proto.wire.text import printable

_OUR_LOGGERS = ("fp4serve_server", "fp4serve_proto", "fp4serve_kernels")
_MAX_QUEUED_LINES = 4096
_FLUSH_SECONDS = 0.5
_STDERR = 2
_NEEDS_NO_QUOTES = re.compile(r"[\w.:/\[\]-]+", re.ASCII)

_queue: queue.Queue[logging.LogRecord] = queue.Queue(_MAX_QUEUED_LINES)


def configure(as_json: bool, level_name: str) -> None:
    level = logging.getLevelNamesMapping()[level_name.upper()]
    handler = _DroppingHandler(_queue)
    handler.setFormatter(_JsonFormatter() if as_json else _TextFormatter())
    logging.basicConfig(handlers=[handler], level=max(logging.WARNING, level))
    logging.captureWarnings(True)
    for name in _OUR_LOGGERS:
        logging.getLogger(name).setLevel(level)
    _StderrWriter(_queue).start()


def are_json() -> bool:
    return any(isinstance(each.formatter, _JsonFormatter) for each in logging.root.handlers)


def fields(**values: object) -> dict[str, object]:
    """Return the `extra` that adds these fields to a logged event."""
    return {"fields": values}


def flush() -> None:
    """Wait for queued lines to be written, but not for long."""
    deadline = time.monotonic() + _FLUSH_SECONDS
    while _queue.unfinished_tasks and time.monotonic() < deadline:
        time.sleep(0.002)


class _DroppingHandler(QueueHandler):
    _dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        record.fields = getattr(record, "fields", {}) | {"dropped_lines": self._dropped or None}
        try:
            self.enqueue(self.prepare(record))
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def flush(self) -> None:
        flush()


class _StderrWriter(QueueListener):
    def handle(self, record: logging.LogRecord) -> None:
        """Bypass `sys.stderr` and handlers, whose locks Python would wait for when it exits."""
        data = f"{record.msg}\n".encode()
        with contextlib.suppress(OSError):  # The disk may be full, or the reader may have gone.
            while data:
                data = data[os.write(_STDERR, data) :]


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(_event(record))


class _TextFormatter(logging.Formatter):
    """Nothing in an event can start a line, pass for a field, or command a terminal."""

    def format(self, record: logging.LogRecord) -> str:
        event = {key: str(value) for key, value in _event(record).items()}
        words = [event.pop(key, "") for key in ("time", "level", "message")]
        traceback = [f"    {line}" for line in event.pop("traceback", "").splitlines()]
        for key, value in event.items():
            is_bare = _NEEDS_NO_QUOTES.fullmatch(value)
            words.append(f"{key}={value if is_bare else json.dumps(value, ensure_ascii=False)}")
        return "\n".join(map(printable, [" ".join(words), *traceback]))


def _event(record: logging.LogRecord) -> dict[str, object]:
    traceback = logging.Formatter().formatException(record.exc_info) if record.exc_info else None
    event = {
        "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
        "level": record.levelname,
        "message": record.getMessage(),
        "traceback": traceback,
        **getattr(record, "fields", {}),
    }
    return {key: value for key, value in event.items() if value not in (None, "")}
