"""The most that a server accepts."""

from dataclasses import dataclass

MAX_PROBLEMS = 1024
MAX_NAME_LENGTH = 256


@dataclass(frozen=True)
class Limits:
    max_message_bytes: int = 64 << 20  # of a request, and of its results
    max_upload_bytes: int = 16 << 30
    workspace_bytes: int = 2 << 30  # a call of a layer that would need more runs in slices
