"""What the dashboard shows. Each row is lines of panels, which share a line's width equally."""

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
    ready = f"(count({series('server_info')}) or 0 * {targets})"  # a count of none is no series
    yield [
        figure("Serving", "Servers that have finished starting.", "none", ready),
        figure(
            "Down or starting",
            "Servers that do not answer, or have yet to load their model.",
            "none",
            f"{targets} - {ready}",
            red_from=1,
        ),
        figure(
            "Server faults",
            "The share of calls that end with INTERNAL or UNAVAILABLE. 0 with no calls.",
            "percentunit",
            f"{faults} / clamp_min({ended}, 1e-9)",
            red_from=0.01,
        ),
        figure(
            "Excluded kernels",
            "Those that failed their trials, over all servers. Slower ones serve in their place.",
            "none",
            f"sum({series('kernel_excluded')})",
            red_from=1,
        ),
    ]


def calls() -> Lines:
    yield [
        graph(
            "Calls",
            "Calls that ended, with any status. A call that spans shards counts on each.",
            "reqps",
            Query(rate("requests_total", by="operation"), "{{operation}}"),
        ),
        graph(
            "Failures",
            "INTERNAL and UNAVAILABLE are the server's faults. RESOURCE_EXHAUSTED is want of room.",
            "reqps",
            Query(rate("requests_total", 'status!="OK"', by="status"), "{{status}}"),
        ),
        graph(
            "Payloads",
            "Bytes of requests and replies, on every transport.",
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
            "Compute calls that succeeded, inside the server. Clients see the network too.",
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
            "Where a compute call's time goes. The copies and the kernel are its whole batch's.",
            "s",
            Query(mean(stages, by="stage"), "{{stage}}"),
            stacked=True,
        ),
        graph(
            "Stages, p99",
            "Each stage by itself, so these do not add up to a call's.",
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
            "Calls that were launched together. It rises with load.",
            "short",
            *sizes("batch_requests"),
        ),
        graph(
            "Rows in a batch",
            "Rows of a GEMM, or tokens of a layer. --batch-rows bounds it.",
            "short",
            *sizes("batch_rows"),
        ),
    ]
    taken = f"{series('admission_used')} / {series('admission_limit')}"
    yield [
        graph(
            "Queue",
            "Calls that were waiting for the device at each scrape.",
            "short",
            Query(series("queue_depth"), "{{instance}}"),
        ),
        graph(
            "Limits taken",
            "The share of each limit that is in use, on the server that is nearest to it.",
            "percentunit",
            Query(f"max by (resource) ({taken})", "{{resource}}"),
        ),
        graph(
            "Told to wait",
            "Calls that found a limit full. Our client sends them again.",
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
            "While kernels run. Small batches are bound by bandwidth, and stay far below the peak.",
            "flops",
            in_kernels("flops_total"),
        ),
        graph(
            "Achieved bandwidth",
            "While kernels run, counting each activation, result and expert that had rows once.",
            "Bps",
            in_kernels("kernel_bytes_total"),
        ),
        graph(
            "Time in kernels",
            "The share of the time in which the device runs kernels.",
            "percentunit",
            Query(rate("kernel_seconds_total", by="instance"), "{{instance}}"),
        ),
    ]
    yield [
        graph(
            "GPU memory",
            "What torch has allocated and reserved, which is 0 on a CPU, and what weights take.",
            "bytes",
            Query(series("gpu_memory_bytes"), "{{instance}} {{state}}"),
            Query(series("resident_bytes"), "{{instance}} weights"),
        ),
        graph(
            "Slow launches",
            "Batches that took far longer than usual for their shape: a throttled or shared GPU.",
            "ops",
            Query(rate("slow_launches_total", by="instance"), "{{instance}}"),
        ),
    ]


def experts() -> Lines:
    yield [
        graph(
            "Slots by layer",
            "Slots a second. A token has one for each expert that it goes to.",
            "cps",
            Query(rate("layer_slots_total", LAYERS, by="layer"), "{{layer}}"),
        ),
        bars(
            "Busiest experts",
            "The ten with the most tokens a second of late, with replicas added up.",
            "cps",
            Query(f"sort_desc(topk(10, {EXPERT_TOKENS}))", "{{layer}} #{{expert}}"),
        ),
    ]
    yield [
        graph(
            "Imbalance of all experts",
            "A layer's busiest expert over its mean, across shards, so 1 is even.",
            "none",
            Query(imbalance(EXPERT_TOKENS), "{{layer}}"),
        ),
        graph(
            "Imbalance within a server",
            "The busiest expert over the mean of those beside it, on the worst server.",
            "none",
            Query(f"max by (layer) ({series('expert_imbalance', LAYERS)})", "{{layer}}"),
        ),
        graph(
            "Imbalance between servers",
            "The busiest server's tokens over the mean of the shards and replicas of that layer.",
            "none",
            Query(imbalance(rate("layer_slots_total", LAYERS, by="layer, instance")), "{{layer}}"),
        ),
    ]
    clipped = ratio("clipped_blocks_total", "quantized_blocks_total", LAYERS, by="layer")
    yield [
        graph(
            "Idle experts",
            "Those that got no token in the last few minutes, on any replica.",
            "none",
            Query(f"sum by (layer) ({EXPERT_TOKENS} == bool 0)", "{{layer}}"),
        ),
        graph(
            "Clipped activations",
            "The share of FP4 blocks beyond the layer's input scale. Empty with 16-bit ones.",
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
            "GEMM launches. The server chooses a kernel for each batch's shape.",
            "ops",
            Query(f"{rate('kernel_launches_total', by='kernel')} > 0", "{{kernel}}"),
            stacked=True,
        ),
        listing(
            "Servers",
            "Each one's device and version, and how many kernels failed their trials on it.",
            f"{excluded} * {about}",
            value="excluded kernels",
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
