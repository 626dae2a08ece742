"""PromQL that obeys the dashboard's variables."""

from typing import NamedTuple

SERVERS = 'job="fp4serve", instance=~"$instance"'
LAYERS = 'layer=~"$layer"'
COMPUTE = 'operation=~"moe|grouped_gemm"'

# This gives each expert's tokens a second, summed over its replicas.
EXPERT_TOKENS = (
    "sum by (layer, expert) (rate(fp4serve_expert_tokens_total"
    f'{{job="fp4serve-experts", instance=~"$instance", {LAYERS}}}[$__rate_interval]))'
)


class Query(NamedTuple):
    expression: str
    legend: str = ""

    @property
    def scrape_interval(self) -> str | None:
        """Override the data source's interval, since $__rate_interval must span several scrapes."""
        return "1m" if EXPERT_TOKENS in self.expression else None


def series(name: str, *matchers: str) -> str:
    return f"fp4serve_{name}{{{', '.join((SERVERS, *matchers))}}}"


def rate(name: str, *matchers: str, by: str = "") -> str:
    total = f"sum by ({by}) " if by else "sum"
    return f"{total}(rate({series(name, *matchers)}[$__rate_interval]))"


def ratio(part: str, whole: str, *matchers: str, by: str) -> str:
    return f"{rate(part, *matchers, by=by)} / {rate(whole, *matchers, by=by)}"


def mean(histogram: str, *matchers: str, by: str) -> str:
    return ratio(f"{histogram}_sum", f"{histogram}_count", *matchers, by=by)


def percentile(percent: int, histogram: str, *matchers: str, by: str) -> str:
    buckets = rate(f"{histogram}_bucket", *matchers, by=f"le, {by}")
    return f"histogram_quantile({percent / 100}, {buckets})"


def imbalance(loads: str) -> str:
    return f"max by (layer) ({loads}) / avg by (layer) ({loads})"
