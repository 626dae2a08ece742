"""Flags. Each has an environment variable: --max-message-bytes is FP4SERVE_MAX_MESSAGE_BYTES."""

from enum import StrEnum
from typing import Annotated, Any

import typer


def flag(name: str, meaning: str, **settings: Any) -> Any:
    variable = "FP4SERVE_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", help=meaning, envvar=variable, **settings)


Device = Annotated[
    str, flag("device", "auto, cpu, cuda or cuda:N. Only without a GPU does auto mean cpu.")
]
Kernel = Annotated[
    str | None,
    flag("kernel", "Force a backend, such as sm100, or one kernel. `doctor` lists them."),
]


class ActivationFormat(StrEnum):
    AUTO = "auto"
    FP4 = "fp4"
    SIXTEEN_BIT = "16bit"


Activations = Annotated[
    ActivationFormat,
    flag("activations", "What layers give their GEMMs. auto is fp4 where there are input scales."),
]
