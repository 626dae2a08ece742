"""Launches a call that recurs as soon as its header appears, if the engine has nothing else to do.

Taking a call through admission and the scheduler costs as much as a small layer's kernels. For a
lone caller on an idle engine their verdict is always the same, so it is given once, as a standing
order. csrc/host/express.cu polls and launches, and the call is counted while the next one runs.
"""

import array
import ctypes
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import cast

from fp4serve_kernels.runtime import (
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
from fp4serve_server.engine.request import Buffer, Inputs, LaunchInfo, MoeOp, RequestSpec
from fp4serve_server.observability.metrics import Metrics

_MAX_ORDERS = 512
_ORDER_BYTES = ORDER.size + SOURCE.size
_COUNTING_DELAY_SECONDS = 0.0005  # Counting a call any sooner could delay the next one.
_LAUNCH_FAILED = int(Found.LAUNCH_FAILED)

# It gets the seconds that a call took to launch and to run, and its header's third word.
OnDone = Callable[[float, float, int], None]
OnStall = Callable[[int, float], None]  # It gets the call's sequence number, and its seconds.


@dataclass(slots=True)
class Order:
    owner: object
    tokens: int
    launch: LaunchInfo  # It keeps the weights alive.
    graph: object
    on_done: OnDone
    on_stall: OnStall


class ExpressLauncher:
    """It belongs to the event loop, and launches on the same stream as the engine."""

    running: Order | None = None  # This one has been launched, and has not been counted.
    launches = 0

    def __init__(self, device: Device, runner: InPlaceRunner, metrics: Metrics) -> None:
        self._runner = runner
        self._metrics = metrics
        self._table, stream = device.new_table()
        self._table.begin_in_place()
        self._orders: list[Order] = []
        self._keys: set[tuple[int, int]] = set()
        self._packed_orders = ctypes.create_string_buffer(_MAX_ORDERS * _ORDER_BYTES)
        self._report = ctypes.create_string_buffer(REPORT.size + 4 * MAX_GROUPS)
        self._state = Express(
            orders=ctypes.addressof(self._packed_orders),
            source=self._table.sources_address,
            report=self._table.report_address,
            last_report=ctypes.addressof(self._report),
        )
        self._watch = stream.watcher(self._state)
        self._details = 0.0, 0, 0  # It has the running order's launch time, and its header's words.
        self._count_at: float | None = None

    def watch(self, headers: Sequence[tuple[int, int, int]], sequence_shift: int) -> None:
        """Each header has the three addresses of an Fp4Watched.

        A call's sequence number is shifted, and added to the value of its order's signal.
        """
        self.cancel_orders()
        self._state.sequence_shift = sequence_shift
        self._watched = array.array("Q", itertools.chain(*headers))
        self._state.watched, self._state.num_watched = self._watched.buffer_info()[0], len(headers)

    def cancel_orders(self) -> None:
        self._state.num_orders = 0
        self._orders.clear()
        self._keys.clear()

    def offer(
        self,
        key: tuple[int, int],
        spec: RequestSpec,
        inputs: Inputs,
        output: Buffer,
        owner: object,
        on_done: OnDone,
        on_stall: OnStall,
    ) -> None:
        """Offer an order for a request that was admitted. The key is a header and a shape."""
        if key in self._keys or len(spec.chunks) != 1:
            return
        op = cast("MoeOp", spec.ops[0])
        is_pipelined = self._runner.pipelines(spec, output)
        if output.pipeline.request_progress and not is_pipelined:
            return
        if not (captured := self._runner.graph_for(op, op.rows, 1, is_pipelined, self._table)):
            return
        if len(self._orders) == _MAX_ORDERS:
            self.cancel_orders()
        source = describe_source(op, inputs.payload.address, output, None, output.signal, 0)
        packed = ORDER.pack(*key, captured.handle) + source
        ctypes.memmove(self._state.orders + len(self._orders) * _ORDER_BYTES, packed, len(packed))
        launch = self._runner.describe_launch(op, op.rows, captured.kernels)
        self._orders.append(Order(owner, op.rows, launch, captured.graph, on_done, on_stall))
        self._keys.add(key)
        self._state.num_orders = len(self._orders)

    def poll(self, may_launch: bool) -> int:
        """Return a `Found`, or the index of the order that has been launched."""
        found = self._watch(may_launch)
        state = self._state
        if found >= 0:
            order = self._orders[found]
            self._count()  # This cancels every order, if the last one has stalled.
            self.running = order
            self.launches += 1
            self._details = state.launch_seconds, state.sequence, state.clipped
            state.report_bytes = order.launch.counter_bytes
        elif found == _LAUNCH_FAILED:  # The engine will launch the call, and learn the cause.
            self.cancel_orders()
        elif self.running and not state.is_running:
            self._count_at = self._count_at or perf_counter() + _COUNTING_DELAY_SECONDS
            if perf_counter() >= self._count_at:
                self._count()
        return found

    def _count(self) -> None:
        if order := self.running:
            self.running = self._count_at = None
            launch = order.launch
            report = cast("bytes", self._report[: launch.counter_bytes])
            told = InPlaceReport.read(report)
            seconds = told.nanoseconds / 1e9
            launch_seconds, sequence, clipped = self._details
            if told.has_stalled:
                order.on_stall(sequence, launch_seconds + seconds)
                return
            shape = launch.kernels, launch.count_work(report)
            self._metrics.count_batch("moe", 1, order.tokens, shape, seconds)
            order.on_done(launch_seconds, seconds, clipped)
