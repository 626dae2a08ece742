"""The `fp4serve inspect` command."""

import json
from typing import Annotated

import typer

from fp4serve_server.cli.options import BatchBytes, WorkspaceBytes, flag
from fp4serve_server.cli.selection import MODEL_HELP, Selection
from fp4serve_server.limits import Limits
from fp4serve_server.observability.progress import progress_bar


def inspect(
    path: Annotated[str, typer.Argument(metavar="PATH", help=MODEL_HELP, envvar="FP4SERVE_MODEL")],
    selection: Selection,
    batch_bytes: BatchBytes = Limits.batch_bytes,
    workspace_bytes: WorkspaceBytes = Limits.workspace_bytes,
    json_: Annotated[bool, flag("Print JSON.")] = False,
) -> None:
    """Check a checkpoint as `serve` would, and say what it holds and needs. It uses no GPU."""
    options = selection.options()

    from fp4serve_kernels.runtime import Layout
    from fp4serve_proto.checkpoints.reader import loader
    from fp4serve_proto.checkpoints.reader.plan import make_plan
    from fp4serve_server.models.checkpoints import memory, report

    plan = make_plan(path, options)
    if plan.layers:
        with progress_bar() as bar:
            for layer in bar.track(plan.layers, description="Checking values"):
                with plan.faults.collect():
                    loader.check_values(layer)
    limits = Limits(batch_bytes=batch_bytes, workspace_bytes=workspace_bytes)
    need = max(memory.estimate(plan.layers, layout, limits) for layout in Layout)
    record = report.as_record(plan, need)
    print(json.dumps(record, indent=2) if json_ else report.as_text(plan, need))
    if plan.faults:
        raise typer.Exit(1)
