"""Declares flags. `as_command` names each one after its parameter."""

import re
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

PREFIX = "FP4SERVE_"  # Each flag's variable starts with it.
LARGEST = 2**63 - 1  # The protocol can state nothing larger.
SIZE = "SIZE"
UNITS = {"kB": 10**3, "MB": 10**6, "GB": 10**9, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_NUMBER_AND_UNIT = re.compile(rf" *([0-9]{{1,30}}(?:\.[0-9]{{1,30}})?) *({'|'.join(UNITS)})? *")


def flag(help: str, **settings: Any) -> Any:
    return partial(typer.Option, help=help, **settings)


def size(help: str, least: int = 1 << 20, most: int = LARGEST) -> Any:
    def as_bytes(text: str | int) -> int:
        match = _NUMBER_AND_UNIT.fullmatch(str(text))
        if not match:
            raise typer.BadParameter(f"{text!r} is not a size, such as 1048576, 64MiB or 1.5GB")
        nbytes = int(Fraction(match[1]) * UNITS.get(match[2], 1))
        if not least <= nbytes <= most:
            bound = f"under {in_units(least)}" if nbytes < least else f"over {in_units(most)}"
            raise typer.BadParameter(f"{text} is {bound}")
        return nbytes

    return flag(help, metavar=SIZE, parser=as_bytes)


def in_units(nbytes: int) -> str:
    unit = next((each for each in ("GiB", "MiB") if nbytes and nbytes % UNITS[each] == 0), "")
    return f"{nbytes // UNITS.get(unit, 1)}{unit}"


def seconds(help: str, least: float) -> Any:
    return flag(help, min=least, max=1_000_000)


def nonempty_path(help: str) -> Any:
    """Declare a path that may not be empty, as a template's unset variable would leave it."""

    def as_path(text: str) -> Path:
        if not text:
            raise typer.BadParameter("it is empty")
        return Path(text)

    return flag(help, metavar="PATH", parser=as_path)


def is_on_command_line(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


Device = Annotated[str, flag("Use cpu, cuda or cuda:N. auto takes a GPU if there is one.")]
Kernel = Annotated[
    str | None, flag("Force a backend, such as sm100, or one kernel. `doctor` lists them.")
]
BatchBytes = Annotated[int, size("Limit the size of a batch's rows and results.")]
WorkspaceBytes = Annotated[int, size("Limit a layer's workspace. Larger calls run in slices.")]
