"""The `fp4serve` command. Each command imports torch only when it runs, so --help is quick."""

import logging
import os
import sys
from typing import Annotated

import typer

# Set this before gRPC is imported, or its core logs every failed handshake to stderr.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

from fp4serve_server import __version__
from fp4serve_server.cli import bench, build, demo, doctor, inspect, serve
from fp4serve_server.cli.command import as_command
from fp4serve_server.cli.signals import unwinding_on_signals
from fp4serve_server.cli.strict import StrictCommand
from fp4serve_server.observability import logs

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
# `serve` refuses extra arguments itself, with a hint about what was probably meant.
app.command(cls=StrictCommand, context_settings={"allow_extra_args": True})(as_command(serve.serve))
for command in (demo.demo, bench.bench, doctor.doctor, inspect.inspect, build.build):
    app.command(cls=StrictCommand)(as_command(command))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fp4serve {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version)
    ] = False,
) -> None:
    """Serve NVFP4 grouped GEMMs and MoE layers over gRPC."""


def main(args: list[str] | None = None, bench_runner: type | None = None) -> None:
    try:
        with unwinding_on_signals():
            app(args, prog_name="fp4serve", obj=bench_runner)
    except Exception as error:
        is_explained = isinstance(error, _explained_errors())
        if logs.are_json():
            logging.critical("%s", error, exc_info=not is_explained)
            sys.exit(1)
        logs.flush()
        if not is_explained:
            raise
        sys.exit(f"fp4serve: {error}")


def _explained_errors() -> tuple[type[Exception], ...]:
    """Return the errors whose message is enough without a traceback."""
    from torch import AcceleratorError, OutOfMemoryError

    from fp4serve_client import Error
    from fp4serve_kernels import DeviceError
    from fp4serve_kernels.runtime import WrongResultError
    from fp4serve_proto.checkpoints.reader.errors import CheckpointError
    from fp4serve_server.errors import StartupError

    ours = CheckpointError, DeviceError, Error, StartupError, WrongResultError
    return AcceleratorError, OutOfMemoryError, *ours
