"""The dashboard's rows. Each has lines of panels, which share a line's width equally."""

from collections.abc import Iterator

from panels import Panel, bars, figure, graph, listing
from queries import (
    COMPUTE,
    EXPERT_TOKENS,
    LAYERS,
    SERVERS,
    Query,
    imbalance,
    mean,
    percentile,
    rate,
    ratio,
    series,
)

Lines = Iterator[list[Panel]]

_FAULTS = 'status=~"INTERNAL|UNAVAILABLE"'


def overview() -> Lines:
    faults, ended = rate("requests_total", _FAULTS), rate("requests_total")
    targets = f"count(up{{{SERVERS}}})"
    ready = f"(count({series('server_info')}) or 0 * {targets})"  # An empty count has no series.
    yield [
        figure("Serving", "These servers have finished starting.", "none", ready),
        figure(
            "Down or starting",
            "These servers do not answer, or have yet to load their model.",
            "none",
            f"{targets} - {ready}",
            red_from=1,
        ),
        figure(
            "Server faults",
            "This share of calls ends with INTERNAL or UNAVAILABLE. It is 0 with no calls.",
            "percentunit",
            f"{faults} / clamp_min({ended}, 1e-9)",
            red_from=0.01,
        ),
        figure(
            "Excluded kernels",
            "These kernels failed the self-test, over all servers. Slower ones serve instead.",
            "none",
            f"sum({series('kernel_excluded')})",
            red_from=1,
        ),
    ]


def calls() -> Lines:
    yield [
        graph(
            "Calls",
            "This counts calls that ended with any status. A sharded call counts on each shard.",
            "reqps",
            Query(rate("requests_total", by="operation"), "{{operation}}"),
        ),
        graph(
            "Failures",
            "INTERNAL and UNAVAILABLE are server faults. RESOURCE_EXHAUSTED means a limit was hit.",
            "reqps",
            Query(rate("requests_total", 'status!="OK"', by="status"), "{{status}}"),
        ),
        graph(
            "Payloads",
            "This counts the bytes of requests and responses, on every transport.",
            "Bps",
            Query(rate("received_bytes_total"), "received"),
            Query(rate("sent_bytes_total"), "sent"),
        ),
    ]


def latency() -> Lines:
    whole, stages = "request_duration_seconds", "stage_duration_seconds"
    yield [
        graph(
            "Latency",
            "Successful compute calls spend this long in the server. Clients also see the network.",
            "s",
            *(
                Query(percentile(p, whole, COMPUTE, by="operation"), f"{{{{operation}}}} p{p}")
                for p in (50, 90, 99)
            ),
        ),
        graph(
            "Latency by server, p99",
            "A call that spans shards waits for the slowest.",
            "s",
            Query(percentile(99, whole, COMPUTE, by="instance"), "{{instance}}"),
        ),
    ]
    yield [
        graph(
            "Stages, mean",
            "This is where a compute call's time goes. Copies and kernels count the whole batch.",
            "s",
            Query(mean(stages, by="stage"), "{{stage}}"),
            stacked=True,
        ),
        graph(
            "Stages, p99",
            "Each stage has its own percentile, so they do not add up to a call's.",
            "s",
            Query(percentile(99, stages, by="stage"), "{{stage}}"),
        ),
    ]


def batching() -> Lines:
    def sizes(histogram: str) -> list[Query]:
        # Interpolation would put batches that are all of 1 at 0.99.
        large = f"ceil({percentile(99, histogram, by='operation')})"
        return [
            Query(mean(histogram, by="operation"), "{{operation}} mean"),
            Query(large, "{{operation}} p99"),
        ]

    yield [
        graph(
            "Calls in a batch",
            "This many calls were launched together. The number rises with load.",
            "short",
            *sizes("batch_requests"),
        ),
        graph(
            "Rows in a batch",
            "This counts a GEMM's rows, or a layer's tokens. --batch-rows limits it.",
            "short",
            *sizes("batch_rows"),
        ),
    ]
    taken = f"{series('admission_used')} / {series('admission_limit')}"
    yield [
        graph(
            "Queue",
            "This many calls were waiting for the device at each scrape.",
            "short",
            Query(series("queue_depth"), "{{instance}}"),
        ),
        graph(
            "Limits taken",
            "This share of each limit is in use, on the server that is nearest to it.",
            "percentunit",
            Query(f"max by (resource) ({taken})", "{{resource}}"),
        ),
        graph(
            "Told to wait",
            "These calls met backpressure from a full limit. The Python client retries them.",
            "reqps",
            Query(rate("admission_refusals_total", by="resource"), "{{resource}}"),
        ),
    ]


def device() -> Lines:
    def in_kernels(name: str) -> Query:
        return Query(ratio(name, "kernel_seconds_total", by="instance"), "{{instance}}")

    yield [
        graph(
            "Achieved FLOP/s",
            "This is the rate while kernels run. Small batches are memory-bound, so it stays low.",
            "flops",
            in_kernels("flops_total"),
        ),
        graph(
            "Achieved bandwidth",
            "This is the rate while kernels run. Each input, result and active expert counts once.",
            "Bps",
            in_kernels("kernel_bytes_total"),
        ),
        graph(
            "Time in kernels",
            "The device runs kernels for this share of the time.",
            "percentunit",
            Query(rate("kernel_seconds_total", by="instance"), "{{instance}}"),
        ),
    ]
    yield [
        graph(
            "GPU memory",
            "This shows what torch has allocated and reserved (0 on a CPU), and what weights take.",
            "bytes",
            Query(series("gpu_memory_bytes"), "{{instance}} {{state}}"),
            Query(series("resident_bytes"), "{{instance}} weights"),
        ),
        graph(
            "Slow launches",
            "These batches were far slower than usual, which suggests a throttled or shared GPU.",
            "ops",
            Query(rate("slow_launches_total", by="instance"), "{{instance}}"),
        ),
    ]


def experts() -> Lines:
    yield [
        graph(
            "Slots by layer",
            "This counts slots a second. A token has one slot for each expert that it goes to.",
            "cps",
            Query(rate("layer_slots_total", LAYERS, by="layer"), "{{layer}}"),
        ),
        bars(
            "Busiest experts",
            "These ten experts recently had the most tokens a second, summed over replicas.",
            "cps",
            Query(f"sort_desc(topk(10, {EXPERT_TOKENS}))", "{{layer}} #{{expert}}"),
        ),
    ]
    yield [
        graph(
            "Imbalance of all experts",
            "This divides a layer's busiest expert by its mean, across shards, so 1 is even.",
            "none",
            Query(imbalance(EXPERT_TOKENS), "{{layer}}"),
        ),
        graph(
            "Imbalance within a server",
            "This divides a server's busiest expert by its mean, and shows the worst server.",
            "none",
            Query(f"max by (layer) ({series('expert_imbalance', LAYERS)})", "{{layer}}"),
        ),
        graph(
            "Imbalance between servers",
            "This divides the busiest server's tokens by the mean of all servers of that layer.",
            "none",
            Query(imbalance(rate("layer_slots_total", LAYERS, by="layer, instance")), "{{layer}}"),
        ),
    ]
    clipped = ratio("clipped_blocks_total", "quantized_blocks_total", LAYERS, by="layer")
    yield [
        graph(
            "Idle experts",
            "These experts got no token on any replica in the last few minutes.",
            "none",
            Query(f"sum by (layer) ({EXPERT_TOKENS} == bool 0)", "{{layer}}"),
        ),
        graph(
            "Clipped activations",
            "This share of FP4 blocks exceeds the input scale. It is empty for 16-bit activations.",
            "percentunit",
            Query(clipped, "{{layer}}"),
        ),
    ]


def kernels() -> Lines:
    excluded = f"sum by (instance) ({series('kernel_excluded')})"
    about = f"on (instance) group_left (device_name, version) {series('server_info')}"
    yield [
        graph(
            "Kernels in use",
            "This counts GEMM launches. The server chooses a kernel for each batch's shape.",
            "ops",
            Query(f"{rate('kernel_launches_total', by='kernel')} > 0", "{{kernel}}"),
            stacked=True,
        ),
        listing(
            "Servers",
            "A row gives a server's device, version and count of failed kernel self-tests.",
            f"{excluded} * {about}",
            value="excluded kernels",
        ),
    ]
    models = f"{series('model_info')} or on (instance) {series('server_info')}"
    yield [
        listing(
            "Models",
            "A row counts the servers of one checkpoint, or of none. Shards should share a row.",
            f"count by (model, revision, digest) ({models})",
            value="servers",
        ),
    ]


ROWS = {
    "Overview": overview,
    "Calls": calls,
    "Latency": latency,
    "Batching and queue": batching,
    "Device": device,
    "Experts": experts,
    "Kernels": kernels,
}
