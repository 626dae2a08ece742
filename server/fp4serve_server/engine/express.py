"""Launches calls that recur as soon as their headers appear, if the engine has nothing else to do.

Taking a call through admission and the scheduler costs as much as a small layer's kernels. For a
lone caller, or callers that are in step, their verdict is always the same. So it is given once, as
a standing order. csrc/host/express.cu polls and launches, and a batch is counted while the next
one runs.
"""

import array
import ctypes
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from time import perf_counter
from typing import NamedTuple, cast

from fp4serve_kernels.runtime import (
    GRAPH,
    LAUNCHED,
    MAX_EXPRESS_CALLERS,
    MAX_GROUPS,
    ORDER,
    REPORT,
    SOURCE,
    Express,
    Found,
    InPlaceReport,
)
from fp4serve_server.engine.device import Device
from fp4serve_server.engine.in_place import InPlaceRunner, describe_source
from fp4serve_server.engine.lockstep import Lockstep, Pace
from fp4serve_server.engine.request import Batch, Buffer, Inputs, LaunchInfo, MoeOp, RequestSpec
from fp4serve_server.observability.metrics import Metrics

_MAX_ENTRIES = 8192  # An engine needs an order and a graph for each layer and size of batch.
_ORDER_BYTES = ORDER.size + SOURCE.size
_COUNTING_DELAY_SECONDS = 0.0005  # Counting a batch any sooner could delay the next one.
_LAUNCH_FAILED = int(Found.LAUNCH_FAILED)

# It gets the seconds that a call was held, took to launch and ran, and its header's third word.
OnDone = Callable[[float, float, float, int], None]
OnStall = Callable[[int, float], None]  # It gets the call's sequence number, and its seconds.


class Order(NamedTuple):
    owner: object
    pace: Pace
    on_done: OnDone
    on_stall: OnStall


class _Graph(NamedTuple):
    graph: object
    kernels: tuple[str, ...]


class _Running(NamedTuple):
    calls: list[tuple[Order, int, int, float]]  # Each order has the rest of its Fp4Launched.
    tokens: int
    launch: LaunchInfo  # It keeps the weights alive.
    graph: object
    launch_seconds: float


class ExpressLauncher:
    """It belongs to the event loop, and launches on the same stream as the engine."""

    running: _Running | None = None  # This batch has been launched, and has not been counted.
    launches = 0

    def __init__(
        self, device: Device, runner: InPlaceRunner, lockstep: Lockstep, metrics: Metrics
    ) -> None:
        self._runner = runner
        self._lockstep = lockstep
        self._metrics = metrics
        self._table, stream = device.new_table()
        self._table.begin_in_place()
        self._orders: list[tuple[Order, MoeOp]] = []
        self._graphs: list[_Graph] = []
        self._offered: set[Hashable] = set()  # It has the keys of the orders and the graphs.
        self._kinds: dict[Hashable, int] = {}
        self._packed_orders = ctypes.create_string_buffer(_MAX_ENTRIES * _ORDER_BYTES)
        self._packed_graphs = ctypes.create_string_buffer(_MAX_ENTRIES * GRAPH.size)
        self._callers = (ctypes.c_uint64 * MAX_EXPRESS_CALLERS)()
        self._launched = ctypes.create_string_buffer(MAX_EXPRESS_CALLERS * LAUNCHED.size)
        self._report = ctypes.create_string_buffer(REPORT.size + 4 * MAX_GROUPS)
        self._state = Express(
            orders=ctypes.addressof(self._packed_orders),
            graphs=ctypes.addressof(self._packed_graphs),
            callers=ctypes.addressof(self._callers),
            sources=self._table.sources_address,
            report=self._table.report_address,
            last_report=ctypes.addressof(self._report),
            launched=ctypes.addressof(self._launched),
        )
        self._watch = stream.watcher(self._state)
        self._count_at: float | None = None

    def watch(self, headers: Sequence[tuple[int, int, int]], sequence_shift: int) -> None:
        """Each header has the three addresses of an Fp4Watched.

        A call's sequence number is shifted, and added to the value of its order's signal.
        """
        self.cancel_orders()
        self._state.sequence_shift = sequence_shift
        self._watched = array.array("Q", itertools.chain(*((*it, 0, 0, 0) for it in headers)))
        self._state.watched, self._state.num_watched = self._watched.buffer_info()[0], len(headers)

    def cancel_orders(self) -> None:
        self._state.num_orders = self._state.num_graphs = 0
        for entries in (self._orders, self._graphs, self._offered, self._kinds):
            entries.clear()

    def has_order(self, key: tuple[int, int]) -> bool:
        return key in self._offered

    def is_running_for(self, owner: object) -> bool:
        return bool(self.running and any(call[0].owner is owner for call in self.running.calls))

    def offer(
        self, key: tuple[int, int], spec: RequestSpec, inputs: Inputs, output: Buffer, order: Order
    ) -> None:
        """Offer an order for a request that was admitted. The key is a header and a shape."""
        is_pipelined = self._runner.pipelines(spec, output)
        if len(spec.chunks) != 1 or (output.pipeline.request_progress and not is_pipelined):
            return
        self._make_room()
        op = cast("MoeOp", spec.ops[0])
        source = describe_source(op, inputs.payload.address, output, None, output.signal, 0)
        packed = ORDER.pack(*key, id(order.pace), self._kind_of(op, is_pipelined)) + source
        ctypes.memmove(self._state.orders + len(self._orders) * _ORDER_BYTES, packed, len(packed))
        self._orders.append((order, op))
        self._offered.add(key)
        self._state.num_orders = len(self._orders)

    def follow(self, batch: Batch) -> None:
        """Expect more batches like one that has been launched, if it has every busy caller."""
        state, (request, chunk) = self._state, batch[0]
        paces = {request.pace for request, _ in batch if request.pace}
        is_whole = len(paces) == len(batch) <= MAX_EXPRESS_CALLERS
        if not (is_whole and self._lockstep.are_alone(paces, perf_counter())):
            state.num_callers = 0
            return
        self._callers[: len(paces)] = [*map(id, paces)]
        state.num_callers = len(paces)
        state.max_hold_seconds = max(pace.max_hold for pace in paces)

        op, tokens = cast("MoeOp", chunk.ops[0]), sum(chunk.rows for _, chunk in batch)
        are_pipelined = [self._runner.pipelines(it.spec, it.output) for it, _ in batch]
        if len(batch) > 1 and any(are_pipelined):  # Their orders are for launches of their own.
            state.num_callers = 0
            return
        self._make_room()
        key = self._kind_of(op, are_pipelined[0]), len(batch), tokens
        if key in self._offered:
            return
        captured = self._runner.graph_for(op, tokens, len(batch), are_pipelined[0], self._table)
        if captured:
            most = min(self._runner.padded_tokens(op, tokens), request.spec.limits.batch_rows)
            offset = len(self._graphs) * GRAPH.size
            GRAPH.pack_into(self._packed_graphs, offset, captured.handle, *key, most)
            self._graphs.append(_Graph(captured.graph, captured.kernels))
            self._offered.add(key)
            state.num_graphs = len(self._graphs)

    def poll(self, may_launch: bool) -> int:
        """Return a `Found`, or the index of the graph that has been launched."""
        found = self._watch(may_launch)
        state = self._state
        if found >= 0:
            launched = self._describe_launch(self._graphs[found])
            self._count()  # This cancels every order, if the last batch has stalled.
            self.running = launched
            self.launches += 1
            state.report_bytes = launched.launch.counter_bytes
        elif found == _LAUNCH_FAILED:  # The engine will launch the calls, and learn the cause.
            self.cancel_orders()
        elif self.running and not state.is_running:
            self._count_at = self._count_at or perf_counter() + _COUNTING_DELAY_SECONDS
            if perf_counter() >= self._count_at:
                self._count()
        return found

    def _make_room(self) -> None:
        if max(len(self._orders), len(self._graphs), len(self._kinds)) >= _MAX_ENTRIES:
            self.cancel_orders()

    def _kind_of(self, op: MoeOp, is_pipelined: bool) -> int:
        """A batch may be launched after its weights were deleted, so this must not keep them."""
        kind = weakref.ref(op.weights), op.format, op.top_k, is_pipelined
        return self._kinds.setdefault(kind, len(self._kinds))

    def _describe_launch(self, graph: _Graph) -> _Running:
        state, now = self._state, perf_counter()
        listed = cast("bytes", self._launched[: state.num_callers * LAUNCHED.size])
        calls, tokens = [], 0
        for index, sequence, clipped, held_seconds in LAUNCHED.iter_unpack(listed):
            order, op = self._orders[index]
            order.pace.skip_to(op.lockstep_key, now)
            calls.append((order, sequence, clipped, held_seconds))
            tokens += op.rows
        launch = self._runner.describe_launch(op, tokens, graph.kernels)
        return _Running(calls, tokens, launch, graph.graph, state.launch_seconds)

    def _count(self) -> None:
        if not self.running:
            return
        calls, tokens, launch, _, launch_seconds = self.running
        self.running = self._count_at = None
        report = cast("bytes", self._report[: launch.counter_bytes])
        told = InPlaceReport.read(report)
        seconds = told.nanoseconds / 1e9
        if told.has_stalled:
            ((order, sequence, _, _),) = calls
            order.on_stall(sequence, launch_seconds + seconds)
            return
        shape = launch.kernels, launch.count_work(report)
        self._metrics.count_batch("moe", len(calls), tokens, shape, seconds)
        for order, _, clipped, held_seconds in calls:
            order.pace.launch_seconds = launch_seconds + seconds
            order.on_done(held_seconds, launch_seconds, seconds, clipped)
        self._state.max_hold_seconds = order.pace.max_hold
