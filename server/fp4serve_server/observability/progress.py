"""Progress bars go to stderr, so that stdout holds only results."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from fp4serve_server.observability import logs


def progress_bar() -> Progress:
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    # It is seldom redrawn, because drawing holds the GIL while a benchmark is being timed.
    console = Console(stderr=True, quiet=logs.are_json())
    return Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False)
