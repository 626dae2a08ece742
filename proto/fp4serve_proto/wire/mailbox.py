"""The layout of a mailbox: the memory through which a caller's GPU makes calls by itself.

A mailbox belongs to its caller, so that it outlives any server. It has a few slots, each of which
holds one call at a time:

1. The caller writes the request and its `Shape`, clears the slot's wake words, and then advances
   the slot's sequence number.
2. Each server that has a part of that layer writes its result in a lane of its own, then its
   answer, which is the sequence number and the part, and then the part's wake word.
3. The caller takes a result only from a lane whose answer has the current sequence number. So a
   server that answers late can spoil nothing.

A large request in host memory is pipelined: the caller's GPU advances the sequence number first, so
that a server's GPU can follow it through x by its progress words. Any other reader waits until the
header says that the request is on the host. A reply can be followed in the same way, and its
wake word is then set when it starts. csrc/common/stripes.cuh has the method.

The relay has the last lane, where it gives a whole result for any call that it has forwarded.
"""

import array
import functools
import threading
from typing import NamedTuple, Self

import torch

from fp4serve_kernels.runtime import BLOCK
from fp4serve_proto.wire import TENSOR_ALIGNMENT
from fp4serve_proto.wire.memory import tensor_from_buffer
from fp4serve_proto.wire.shared import HostMemory

LAYOUT = 2  # A server refuses a mailbox with any other.
SLOTS = 4
MAX_LANES = RELAY_LANE = 31
PAGE_BYTES = 4096
MAX_BINDINGS = 1 << 16
MAX_TOKENS = 1 << 24

PART_BITS = 8
X_DTYPES = (torch.float16, torch.bfloat16, torch.uint8)  # The last stands for packed FP4.

# The control page starts with a header for each slot. Its words are the sequence number, the shape,
# the number of x's blocks that were clipped, and the sequence number of the last request that was
# whole in host memory.
HEADER_BYTES = 32
FAILURE = SLOTS * HEADER_BYTES  # This and the rest are offsets in that page.
_WAKES, _WAKES_BYTES = 256, 128
_ANSWERS, _ANSWERS_BYTES = 1024, 256
_MESSAGE = 2048

_PROGRESS_BYTES = 32 * 128  # Each stripe's word has a cache line.
_MIN_PIPELINED_VALUES = 32 * 1024 * 8  # Each stripe must make a step.

_MAX_TOP_K = 1 << 16
BUSY_SECONDS = 0.05  # This is longer than the gap between two of an engine's steps.
_MIN_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.001, 0.004

_ALL_AWAKE = memoryview(array.array("I", [1] * MAX_LANES))
_fence = threading.Lock()


class RequestLayout(NamedTuple):
    """Says where a request's parts start. x comes first, and the routing is int32 and float32."""

    scales: int
    ids: int
    weights: int
    nbytes: int


class Shape(NamedTuple):
    """Describes a call in one word."""

    binding: int
    tokens: int
    top_k: int
    x_dtype: torch.dtype

    def pack(self) -> int:
        rest = X_DTYPES.index(self.x_dtype) * _MAX_TOP_K + self.top_k
        return (rest * MAX_TOKENS + self.tokens) * MAX_BINDINGS + self.binding

    @classmethod
    def unpack(cls, word: int) -> Self:
        rest, binding = divmod(word, MAX_BINDINGS)
        rest, tokens = divmod(rest, MAX_TOKENS)
        dtype, top_k = divmod(rest, _MAX_TOP_K)
        if dtype >= len(X_DTYPES):
            raise ValueError(f"the call's header is {word:#x}, which names no dtype")
        return cls(binding, tokens, top_k, X_DTYPES[dtype])

    @property
    def is_packed(self) -> bool:
        return self.x_dtype is torch.uint8

    @property
    def result_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.is_packed else self.x_dtype

    @functools.lru_cache(1024)  # noqa: B019
    def layout(self, hidden: int) -> RequestLayout:
        values = self.tokens * hidden
        scales, scale_bytes = (values // 2, values // BLOCK) if self.is_packed else (2 * values, 0)
        ids, routing_bytes = _aligned(scales + scale_bytes), _aligned(4 * self.tokens * self.top_k)
        return RequestLayout(scales, ids, ids + routing_bytes, ids + 2 * routing_bytes)


class Areas(NamedTuple):
    """Divides memory between the slots.

    Each starts with what only GPUs read: a copy of its answers, and the progress words of its
    request and of its reply. Then come the request, and a reply for each lane.
    """

    request_bytes: int
    reply_bytes: int
    lanes: int

    @property
    def nbytes(self) -> int:
        return self.answer(SLOTS)

    def answer(self, slot: int, lane: int = 0) -> int:
        payload_bytes = self.request_bytes + self.lanes * self.reply_bytes
        return slot * (_ANSWERS_BYTES + 2 * _PROGRESS_BYTES + payload_bytes) + 8 * lane

    def request_progress(self, slot: int) -> int:
        return self.answer(slot) + _ANSWERS_BYTES

    def reply_progress(self, slot: int) -> int:
        return self.request_progress(slot) + _PROGRESS_BYTES

    def request(self, slot: int) -> int:
        return self.reply_progress(slot) + _PROGRESS_BYTES

    def reply(self, slot: int, lane: int) -> int:
        return self.request(slot) + self.request_bytes + lane * self.reply_bytes


def is_large(tokens: int, hidden: int) -> bool:
    """Say whether a call is pipelined, if its payloads lie in host memory."""
    return tokens * hidden >= _MIN_PIPELINED_VALUES


def request_tensors(memory: memoryview, shape: Shape, hidden: int) -> list[torch.Tensor]:
    """View a request as x, then its scales if it is packed, then the ids and the router weights."""
    layout = shape.layout(hidden)
    parts = [(shape.x_dtype, hidden, 0)]
    if shape.is_packed:
        parts = [
            (torch.uint8, hidden // 2, 0),
            (torch.float8_e4m3fn, hidden // BLOCK, layout.scales),
        ]
    parts += (torch.int32, shape.top_k, layout.ids), (torch.float32, shape.top_k, layout.weights)
    return [tensor_from_buffer(memory, dtype, (shape.tokens, n), at) for dtype, n, at in parts]


def wake_offset(slot: int, part: int = 0) -> int:
    return _WAKES + _WAKES_BYTES * slot + 4 * part


def answer_offset(slot: int, lane: int = 0) -> int:
    return _ANSWERS + _ANSWERS_BYTES * slot + 8 * lane


class ControlPage:
    """Reads and writes the page that has the slots' headers. Nothing in it can be trusted."""

    def __init__(self, memory: HostMemory) -> None:
        self.address = memory.address
        self._bytes = memory.view
        words = memory.view.cast("Q")
        self.sequences, self.shapes, self.clipped, self.on_host = (
            words[word : FAILURE // 8 : HEADER_BYTES // 8] for word in range(HEADER_BYTES // 8)
        )
        self.answers = [
            words[answer_offset(slot) // 8 :][: RELAY_LANE + 1] for slot in range(SLOTS)
        ]
        self._failure = memory.view[FAILURE:].cast("I")
        self._wakes = [memory.view[wake_offset(slot) :].cast("I") for slot in range(SLOTS)]

    def lanes_with_result(self, slot: int, sequence: int, parts: int) -> list[int] | None:
        """Return the lanes whose replies add up to a call's result, once it is whole."""
        answers, first = self.answers[slot].tolist(), sequence << PART_BITS
        if answers[RELAY_LANE] == first:
            return [RELAY_LANE]
        if all(first + part in answers for part in range(parts)):
            return [answers.index(first + part) for part in range(parts)]
        return None

    def answer(self, slot: int, lane: int, value: int) -> None:
        fence()
        self.answers[slot][lane] = value
        fence()
        if lane == RELAY_LANE:
            self.wake(slot)
        else:
            self._wakes[slot][value % (1 << PART_BITS)] = 1

    def wake(self, slot: int) -> None:
        """End the sleep of the caller's stream. If that is too soon, a kernel goes on waiting."""
        self._wakes[slot][:MAX_LANES] = _ALL_AWAKE

    def fail(self, code: int, message: str) -> None:
        """End every call, now and later, with NaN. The first failure is the one that is kept."""
        if not self._failure[0]:
            text = message.encode(errors="replace")[: PAGE_BYTES - _MESSAGE - 1] + b"\0"
            self._bytes[_MESSAGE : _MESSAGE + len(text)] = text
            fence()
            self._failure[0] = code
        fence()
        for slot in range(SLOTS):
            self.wake(slot)

    def failure(self) -> tuple[int, str] | None:
        """Return a gRPC status code and its message. A kernel that fails gives no message."""
        if not (code := self._failure[0]):
            return None
        fence()
        return code, bytes(self._bytes[_MESSAGE:]).partition(b"\0")[0].decode(errors="replace")


def fence() -> None:
    """Keep this thread's accesses in order, as a release followed by an acquire does on any CPU."""
    for _ in range(2):
        with _fence:
            pass


def pause_when_idle(idle_seconds: float) -> float:
    """Return how long a poller may sleep. A GPU cannot wake a process, so it has to look again."""
    if idle_seconds < BUSY_SECONDS:
        return 0
    return min(_MIN_PAUSE_SECONDS * (1 + idle_seconds), _MAX_PAUSE_SECONDS)


def _aligned(size: int) -> int:
    return size + -size % TENSOR_ALIGNMENT
